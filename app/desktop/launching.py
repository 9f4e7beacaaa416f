"""What happens when someone starts the app."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QApplication

from ...core.errors import RefusalError
from .crashes import reporting_crashes
from .identity import NAME
from .instance import Instance
from .log import log, start_log

if TYPE_CHECKING:
    from ..window.main_window import MainWindow

PATIENCE_SECONDS = 10.0
_SCREEN_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")


def launch(files: Sequence[Path]) -> int:
    """Give the files to the running window, or else open one. Gives the exit status."""
    if sys.platform == "linux" and not any(map(os.environ.get, _SCREEN_VARIABLES)):
        # Qt would abort the process.
        remedy = "The other commands need none: see `tensorweld --help`."
        raise RefusalError("there is no display to open the window on", remedy=remedy)
    with closing(Instance()) as instance:
        if instance.hand_over(files, PATIENCE_SECONDS):
            return 0
        start_log()
        log.info("Started. Files given: %d", len(files))
        with reporting_crashes():
            from ..window.application import run_application

            QApplication.setDesktopFileName(NAME)
            return run_application(files, partial(_attach, instance))


def _attach(instance: Instance, window: MainWindow) -> None:
    from .about import add_about

    instance.serve(window, window.session.open)
    add_about(window)
