"""What the desktop adds to the window: About, the device in use, and jobs in the log."""

from __future__ import annotations

import sys
from typing import Any

from PySide6.QtCore import QObject
from PySide6.QtGui import QAction

from ...core.engine.report import Report
from ..window.main_window import MainWindow
from ..window.state.requests import Request
from ..window.state.session import Topic
from ..window.state.wording import Message
from ..window.widgets.parts import button
from .identity import TITLE
from .log import log


class Additions(QObject):
    def __init__(self, window: MainWindow) -> None:
        super().__init__(window)
        self._window, self._session = window, window.session
        self._logged: object = None
        about = QAction(f"About {TITLE}", self, menuRole=QAction.MenuRole.AboutRole)
        about.setShortcut("F1")
        about.triggered.connect(self.show_about)
        window.menus.help.addAction(about)
        if sys.platform == "darwin":  # moves to the application's menu
            window.menuBar().addMenu("Help").addAction(about)

        self.device = button("", self.show_about, "quiet", tip="Choose the device under Options")
        content: Any = window.centralWidget()
        content.layout().itemAt(0).widget().layout().addWidget(self.device)  # the header
        self._show_device(None)
        window.link.watch(self._find_device, Topic.PREVIEW)
        window.link.watch(self._advise, Topic.DEVICES)
        window.link.watch(self._log_job, Topic.JOB)

    def show_about(self) -> None:
        from .dialogs import AboutBox

        AboutBox(self._window).open()

    def _find_device(self) -> None:
        plan = self._session.preview.plan

        def work(request: Request) -> None:
            from ...core.engine.devices import choose_device

            request.reply(self._show_device, plan and choose_device(plan).name)

        if plan or self.device.text():
            self._session.requests.submit("device", work, lambda _: self._show_device(None))

    def _show_device(self, name: str | None) -> None:
        self.device.setText(f"Runs on {name.upper()}" if name else "")
        self.device.setVisible(bool(name))

    def _advise(self) -> None:
        """Someone who lists the devices is looking for their card."""

        def work(request: Request) -> None:
            from ...core.engine.gpu_advice import gpu_advice

            if advice := gpu_advice():
                request.reply(self._session.notify, Message("warning", advice))

        if self._session.devices is not None:
            self._session.requests.submit("gpu advice", work, self._session.complain)

    def _log_job(self) -> None:
        outcome = self._session.job.outcome if self._session.job else None
        if outcome is None or outcome is self._logged:
            return
        self._logged = outcome
        if isinstance(outcome, Report):
            log.info(
                "Wrote %d bytes in %.1f s on %s", outcome.size, outcome.seconds, outcome.device
            )
        elif isinstance(outcome, Exception):
            log.warning("A job ended with %s: %s", type(outcome).__name__, outcome)
