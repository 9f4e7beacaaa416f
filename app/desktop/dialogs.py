"""The About box and the crash dialog. They show plain text, and send nothing anywhere."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import version

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices, QFontDatabase, QGuiApplication
from PySide6.QtWidgets import (
    QDialog,
    QHBoxLayout,
    QLabel,
    QListWidget,
    QPlainTextEdit,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from ...core.errors import RefusalError
from ..window.state.requests import Request, Requests
from .diagnostics import diagnostics
from .hardware import describe_devices
from .identity import NAME, SUMMARY, TITLE
from .licences import components
from .log import log_file


class _Sheet(QDialog):
    """A heading, a sentence, a text to read and the buttons that help with a bug report."""

    def __init__(
        self, parent: QWidget | None, heading: str, words: str, report: Callable[[], str]
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle(TITLE)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.resize(860, 560)
        self.words = _label(words, "tone", "muted")
        self.text = QPlainTextEdit(readOnly=True)
        self.text.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self.body = QHBoxLayout()
        self.body.addWidget(self.text, 1)

        self.copy, folder, close = map(QPushButton, ("Copy diagnostics", "Show the log", "Close"))
        self.copy.clicked.connect(lambda: self._copy(report()))
        folder.clicked.connect(
            lambda: QDesktopServices.openUrl(QUrl.fromLocalFile(log_file().parent))
        )
        close.clicked.connect(self.close)
        close.setDefault(True)
        buttons = QHBoxLayout()
        buttons.addWidget(self.copy)
        buttons.addWidget(folder)
        buttons.addStretch()
        buttons.addWidget(close)

        layout = QVBoxLayout(self)
        layout.setContentsMargins(18, 16, 18, 16)
        layout.setSpacing(10)
        layout.addWidget(_label(heading, "role", "figure"))
        layout.addWidget(self.words)
        layout.addLayout(self.body, 1)
        layout.addLayout(buttons)

    def _copy(self, text: str) -> None:
        QGuiApplication.clipboard().setText(text)
        self.copy.setText("Copied")


class AboutBox(_Sheet):
    def __init__(self, parent: QWidget, requests: Requests) -> None:
        self.devices = "Looking for devices…"
        heading = f"{TITLE} {version(NAME)}"
        super().__init__(parent, heading, "", lambda: diagnostics(self.devices))
        self.setWindowTitle(f"About {TITLE}")
        listed = components()
        self.components = QListWidget()
        self.components.setAccessibleName("Licences")
        self.components.setFixedWidth(210)
        self.components.addItems([each.title for each in listed])
        self.components.currentRowChanged.connect(
            lambda row: self.text.setPlainText(listed[row].text())
        )
        self.components.setCurrentRow(0)
        self.body.insertWidget(0, self.components)
        self._show_devices(self.devices)
        requests.submit("about", self._find_devices, self._show_failure)
        self.finished.connect(lambda: requests.cancel("about"))

    def _find_devices(self, request: Request) -> None:
        request.reply(self._show_devices, describe_devices())

    def _show_failure(self, refusal: RefusalError) -> None:
        self._show_devices(f"Devices: CPU. Looking for others failed: {refusal.problem}.")

    def _show_devices(self, devices: str) -> None:
        self.devices = devices
        self.words.setText(f"{SUMMARY}. Built with Qt, under the LGPL version 3.\n{devices}")


class CrashDialog(_Sheet):
    def __init__(self, heading: str, crash: str) -> None:
        report = diagnostics(crash)
        words = (
            "Nothing has been sent anywhere. To report this, copy the text below. "
            "Folders and your user name have been taken out of it."
        )
        super().__init__(None, heading, words, lambda: report)
        self.text.setPlainText(report)


def _label(text: str, style: str, value: str) -> QLabel:
    label = QLabel(textFormat=Qt.TextFormat.PlainText, wordWrap=True)
    label.setText(text)
    label.setProperty(style, value)
    return label
