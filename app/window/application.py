"""Starting Qt."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication

from ..signals import on_stop
from .main_window import MainWindow
from .theme import apply_theme, logo

# Painting calls into Python hundreds of times, and each call waits this long for a busy worker.
_SWITCH_SECONDS = 0.0002


def prepare(application: QApplication) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    application.setApplicationName("Tensorweld")
    application.setWindowIcon(logo())
    apply_theme(application)


def run_application(files: Sequence[Path], shown: Callable[[MainWindow], object]) -> int:
    """`shown` gets the window as soon as the event loop runs."""
    application = QApplication(["tensorweld"])
    prepare(application)
    window = MainWindow()
    window.show()
    window.session.open(files)
    QTimer.singleShot(0, window, lambda: shown(window))

    def stop(*_: object) -> None:
        window.remember_layout()
        application.exit(130)

    signal.signal(signal.SIGINT, stop)
    on_stop(stop)
    # Python handles signals only while Python code runs.
    heartbeat = QTimer(application, interval=200)
    heartbeat.timeout.connect(lambda: None)
    heartbeat.start()
    try:
        return application.exec()
    finally:
        window.session.close()
