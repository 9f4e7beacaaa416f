"""What happens when someone starts the app."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from PySide6.QtCore import QObject, QTimer
from PySide6.QtWidgets import QApplication

from .crashes import reporting_crashes
from .identity import NAME
from .instance import Instance
from .log import log, start_log

PATIENCE_SECONDS = 10.0


def launch(files: Sequence[Path]) -> int:
    """Give the files to the running window, or else open one. Gives the exit status."""
    with closing(Instance()) as instance:
        if instance.hand_over(files, PATIENCE_SECONDS):
            return 0
        start_log()
        log.info("Started. Files given: %d", len(files))
        with reporting_crashes():
            from ..window.application import run_application

            QApplication.setDesktopFileName(NAME)
            # This is the first thing that the event loop does, so the window exists by then.
            first_event = QObject()
            QTimer.singleShot(0, first_event, lambda: _attach(instance))
            return run_application(files)


def _attach(instance: Instance) -> None:
    from ..window.main_window import MainWindow
    from .additions import Additions

    window = next(each for each in QApplication.topLevelWidgets() if isinstance(each, MainWindow))
    instance.serve(window, window.session.open)
    Additions(window)
