"""Read-only tables whose rows are worked out only when they are shown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from PySide6.QtCore import (
    QAbstractTableModel,
    QEvent,
    QModelIndex,
    QPersistentModelIndex,
    Qt,
    Signal,
)
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QHeaderView, QTableView

from ..state.wording import plain_tip

Index = QModelIndex | QPersistentModelIndex
ROOT = QModelIndex()
ROW_HEIGHT = 24
# Views ask for every role of every cell, and looking up a Qt enum is slow.
DISPLAY = Qt.ItemDataRole.DisplayRole.value
TOOLTIP = Qt.ItemDataRole.ToolTipRole.value
BACKGROUND = Qt.ItemDataRole.BackgroundRole.value
FOREGROUND = Qt.ItemDataRole.ForegroundRole.value


class Rows(QAbstractTableModel):
    def __init__(self, parent: Table, headings: Sequence[str]) -> None:
        super().__init__(parent)
        self._table, self.headings = parent, headings
        self.count = 0
        self.cells: Callable[[int], Sequence[str]] = lambda _: ()

    def rowCount(self, parent: Index = ROOT) -> int:
        return 0 if parent.isValid() else self.count

    def columnCount(self, parent: Index = ROOT) -> int:
        return 0 if parent.isValid() else len(self.headings)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = DISPLAY) -> Any:
        is_heading = role == DISPLAY and orientation == Qt.Orientation.Horizontal
        return self.headings[section] if is_heading else None

    def data(self, index: Index, role: int = DISPLAY) -> Any:
        if not index.isValid():
            return None
        if role in (DISPLAY, TOOLTIP):
            text = self.cells(index.row())[index.column()]
            return plain_tip(text) if role == TOOLTIP else text
        if role == BACKGROUND and (colour := self._table.shade(index.row())):
            return QColor(colour)
        if role == FOREGROUND and (colour := self._table.ink(index.row(), index.column())):
            return QColor(colour)
        return None


class Table(QTableView):
    """Columns have a width in pixels, or 0 to share what is left. `pointed` is -1 on leaving."""

    pointed = Signal(int)
    picked = Signal(int)

    def __init__(self, name: str, columns: dict[str, int]) -> None:
        super().__init__()
        self.shade: Callable[[int], str | None] = lambda _: None
        self.ink: Callable[[int, int], str | None] = lambda *_: None
        self.rows = Rows(self, list(columns))
        self.setModel(self.rows)
        self.setAccessibleName(name)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setMouseTracking(True)
        self.setTabKeyNavigation(False)
        self.setTextElideMode(Qt.TextElideMode.ElideLeft)
        self.setSelectionMode(QTableView.SelectionMode.NoSelection)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft)
        header.setSectionsClickable(False)
        for position, width in enumerate(columns.values()):
            if width:
                header.resizeSection(position, width)
            else:
                header.setSectionResizeMode(position, QHeaderView.ResizeMode.Stretch)
        self.entered.connect(lambda index: self.pointed.emit(index.row()))
        self.viewportEntered.connect(lambda: self.pointed.emit(-1))
        self.pressed.connect(self._pick)
        self.selectionModel().currentRowChanged.connect(self._pick)

    def show_rows(
        self, count: int, cells: Callable[[int], Sequence[str]], *, is_same: bool = False
    ) -> None:
        """`is_same` says that only the rows' texts have changed."""
        if not is_same:
            self.rows.beginResetModel()
        self.rows.count, self.rows.cells = count, lru_cache(maxsize=256)(cells)
        if not is_same:
            self.rows.endResetModel()
        self.viewport().update()

    def scroll_to_row(self, position: int | None) -> None:
        if position is not None:
            self.scrollTo(self.rows.index(position, 0), QTableView.ScrollHint.PositionAtTop)

    def leaveEvent(self, event: QEvent) -> None:
        self.pointed.emit(-1)

    def _pick(self, index: QModelIndex) -> None:
        if index.isValid():
            self.picked.emit(index.row())
