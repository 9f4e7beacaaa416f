"""The Help menu's About command."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from PySide6.QtGui import QAction

from .identity import TITLE

if TYPE_CHECKING:
    from ..window.main_window import MainWindow


def add_about(window: MainWindow) -> None:
    def show() -> None:
        from .dialogs import AboutBox

        AboutBox(window, window.session.requests).open()

    about = QAction(f"About {TITLE}", window, menuRole=QAction.MenuRole.AboutRole)
    about.setShortcut("F1")
    about.triggered.connect(show)
    window.menus.help.addAction(about)
    if sys.platform == "darwin":  # moves to the application's menu
        window.menuBar().addMenu("Help").addAction(about)
