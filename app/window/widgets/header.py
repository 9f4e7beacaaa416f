"""The top of the window: its name, the menus and the device that a job would run on."""

from __future__ import annotations

from PySide6.QtWidgets import QFrame, QLabel, QWidget

from ..link import Link
from ..state.session import Topic
from ..theme import logo
from .parts import STRETCH, Label, column, row


class Header(QFrame):
    def __init__(self, link: Link, menus: QWidget, *buttons: QWidget) -> None:
        super().__init__()
        self._devices = link.session.devices
        mark = QLabel()
        mark.setPixmap(logo().pixmap(22, 22))
        self.device = Label(role="small")
        self.device.setToolTip("Choose the device under Options")
        left = mark, 4, Label("Tensorweld", "title"), 12, column(STRETCH, menus, STRETCH, spacing=0)
        # The device takes its room from the stretch, so nothing moves when it appears.
        right = self.device, 12, *buttons
        self.setLayout(row(*left, STRETCH, *right, spacing=4, margins=(2, 0, 0, 0)))
        link.watch(self._show_device, Topic.DEVICES)

    def _show_device(self) -> None:
        name = self._devices.chosen
        self.device.setText(f"Runs on {name.upper()}" if name else "")
