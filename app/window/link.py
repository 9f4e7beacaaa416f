"""Joins the session to Qt's event loop."""

from __future__ import annotations

from collections.abc import Callable

# Both pyqtgraph and numba import this, on different threads, and Python can fail if they meet.
import colorama  # noqa: F401
from PySide6.QtCore import QObject, Qt, Signal

from .state.requests import Requests
from .state.session import Session, Topic


class Link(QObject):
    _posted = Signal(object)
    changed = Signal(Topic)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._posted.connect(self._run, Qt.ConnectionType.QueuedConnection)
        self.session = Session(Requests(self._posted.emit), self.changed.emit)

    def watch(self, refresh: Callable[[], object], *topics: Topic) -> None:
        """Call `refresh` now, and whenever one of these parts of the session changes."""
        self.changed.connect(lambda topic: refresh() if topic in topics else None)
        refresh()

    def _run(self, function: Callable[[], None]) -> None:
        function()
