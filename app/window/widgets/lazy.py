"""A page that is built when it is first seen, and does no work while it is hidden."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from ..link import Link
from ..state.session import Topic
from .parts import column, tab_through


class LazyPage(QWidget):
    def __init__(self, link: Link, build: Callable[[Link], QWidget]) -> None:
        super().__init__()
        self._link, self._build = link, build

    @cached_property
    def panel(self) -> Any:
        made = self._build(self._link)
        self.setLayout(column(made))
        before = self.previousInFocusChain()
        while before and before is not self and not before.focusPolicy() & Qt.FocusPolicy.TabFocus:
            before = before.previousInFocusChain()
        tab_through(before or self, [made])
        return made

    def showEvent(self, event: QShowEvent) -> None:
        self.panel.setGeometry(self.rect())
        self.panel.show()


class Page(QWidget):
    """`watch` is the link's, but puts a refresh off until the page is shown."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.session, self._link = link.session, link
        self._due: dict[Callable[[], object], None] = {}

    def watch(self, refresh: Callable[[], object], *topics: Topic) -> None:
        self._link.watch(lambda: refresh() if self.isVisible() else self._put_off(refresh), *topics)

    def showEvent(self, event: QShowEvent) -> None:
        due, self._due = self._due, {}
        for refresh in due:
            refresh()

    def _put_off(self, refresh: Callable[[], object]) -> None:
        self._due.pop(refresh, None)  # they run in the order they last fell due
        self._due[refresh] = None
