"""The model's tensors, with the LoRAs that touch each."""

from __future__ import annotations

from typing import Any

from PySide6.QtCore import (
    QAbstractItemModel,
    QEvent,
    QModelIndex,
    QObject,
    QPoint,
    QPointF,
    QRect,
    QSize,
    Qt,
)
from PySide6.QtGui import QAction, QColor, QKeySequence, QPainter, QResizeEvent
from PySide6.QtWidgets import (
    QApplication,
    QFrame,
    QHeaderView,
    QSizePolicy,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTreeView,
)

from ....core.units import counted, format_size
from ..link import Link
from ..state.inputs import OpenModel
from ..state.key_rows import KeyRow, KeyRows
from ..state.keys import Node
from ..state.outputs import toggled_wide
from ..state.session import Session, Topic
from ..state.slices import Focus
from ..state.wording import joined, plain_tip
from ..theme import colours, icon
from .controls import SearchBox
from .parts import Label, button, column, row, styled
from .tables import DISPLAY, ROOT, ROW_HEIGHT, TOOLTIP, Index

_COLUMNS = {"Tensor": 0, "Shape": 130, "Type": 112, "Size": 72, "LoRAs": 72}
_DOTS = len(_COLUMNS) - 1
_NAME_WIDTH = 200
_GIVING_WAY = ("Size", "Type", "Shape")
_PAGE = 400
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter


class KeyModel(QAbstractItemModel):
    """Long lists arrive a page at a time, as the view asks about every row it is told of."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.root = Node("", [])
        self.rows: KeyRows | None = None
        self._listed: dict[Node, int] = {}

    def show_tree(self, root: Node) -> None:
        self.beginResetModel()
        self.root, self._listed = root, {}
        self.endResetModel()

    def node(self, index: Index) -> Node:
        return index.internalPointer() or self.root

    def row_of(self, index: Index) -> KeyRow:
        assert self.rows
        return self.rows.describe(self.node(index))

    def find(self, key: str) -> QModelIndex:
        index, node = ROOT, self.root
        while not node.is_tensor:
            if (node := node.child_holding(key)) is None:
                return ROOT
            while self.rowCount(index) <= node.row:
                self.fetchMore(index)
            index = self.index(node.row, 0, index)
        return index

    def index(self, row: int, column: int, parent: Index = ROOT) -> QModelIndex:
        if not (0 <= row < self.rowCount(parent) and 0 <= column < len(_COLUMNS)):
            return ROOT
        return self.createIndex(row, column, self.node(parent).child(row))

    def parent(self, index: Index) -> QModelIndex:  # pyright: ignore[reportIncompatibleMethodOverride]
        above = self.node(index).parent
        return self.createIndex(above.row, 0, above) if above and above.parent else ROOT

    def hasChildren(self, parent: Index = ROOT) -> bool:
        node = self.node(parent)
        return parent.column() <= 0 and bool(node.keys) and not node.is_tensor

    def rowCount(self, parent: Index = ROOT) -> int:
        if not self.hasChildren(parent):
            return 0
        node = self.node(parent)
        return min(len(node.entries), self._listed.get(node, _PAGE))

    def columnCount(self, parent: Index = ROOT) -> int:
        return len(_COLUMNS)

    def canFetchMore(self, parent: Index) -> bool:
        return self.hasChildren(parent) and self.rowCount(parent) < len(self.node(parent).entries)

    def fetchMore(self, parent: Index) -> None:
        if self.canFetchMore(parent):
            node, first = self.node(parent), self.rowCount(parent)
            self.beginInsertRows(parent, first, min(first + _PAGE, len(node.entries)) - 1)
            self._listed[node] = first + _PAGE
            self.endInsertRows()

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = DISPLAY) -> Any:
        is_heading = role == DISPLAY and orientation == Qt.Orientation.Horizontal
        return list(_COLUMNS)[section] if is_heading else None

    def data(self, index: Index, role: int = DISPLAY) -> Any:
        if not index.isValid():
            return None
        if role == TOOLTIP:
            key = self.node(index).path.rstrip(".")
            return plain_tip(self.data(index) if index.column() else key)
        return self.row_of(index).cells[index.column()] if role == DISPLAY else None


class _Cells(QStyledItemDelegate):
    def __init__(self, view: KeyView) -> None:
        super().__init__(view)
        self._model = view.keys

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(80, ROW_HEIGHT)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        theme, described, place = colours(), self._model.row_of(index), index.column()
        area: QRect = option.rect.adjusted(4, 0, -4, 0)  # pyright: ignore[reportAttributeAccessIssue]
        if place == _DOTS:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            step = min(13, (area.width() - 8) / max(1, max(described.loras, default=0)))
            for position in described.loras:
                painter.setBrush(QColor(theme.lora(position)))
                centre = QPointF(area.x() + 4 + position * step, area.center().y() + 1)
                painter.drawEllipse(centre, 4, 4)
            return
        is_marked = described.is_kept_wide and place == 2
        painter.setPen(theme.accent if is_marked else theme.muted if place else theme.text)
        elide = Qt.TextElideMode.ElideMiddle
        text = painter.fontMetrics().elidedText(described.cells[place], elide, area.width())
        painter.drawText(area, _LEFT, text)


class KeyView(QTreeView):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._following = False
        self.keys = KeyModel(self)
        self.setModel(self.keys)
        self.setItemDelegate(_Cells(self))
        self.setAccessibleName("Tensors")
        self.setUniformRowHeights(True)
        self.setMouseTracking(True)
        self.setIndentation(18)
        self.setSelectionMode(QTreeView.SelectionMode.ExtendedSelection)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        header = self.header()
        header.setStretchLastSection(False)
        header.setSectionsMovable(False)
        for position, width in enumerate(_COLUMNS.values()):
            header.resizeSection(position, width)
        header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.entered.connect(lambda index: session.point_at(self._focus([self.keys.node(index)])))
        self.viewportEntered.connect(lambda: session.point_at(Focus()))
        self.selectionModel().selectionChanged.connect(self._selected)

    @property
    def selected_nodes(self) -> list[Node]:
        return [self.keys.node(index) for index in self.selectionModel().selectedRows()]

    def follow_selection(self) -> None:
        selection, model = self._session.selection, self._session.inputs.model
        if selection.origin is not self and model:
            self._following = True
            known = filter(model.keys.order.__contains__, selection.sources)
            first = min(known, key=model.keys.order.__getitem__, default=None)
            index = ROOT if first is None else self.keys.find(first)
            self.setCurrentIndex(index)
            self.scrollTo(index)
            self._following = False
        self.viewport().update()

    def drawRow(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        node, session = self.keys.node(index), self._session
        area: QRect = option.rect  # pyright: ignore[reportAttributeAccessIssue]
        if self.selectionModel().isSelected(index) or node.path in session.selection.sources:
            painter.fillRect(area, colours().selected)
        elif not self.isExpanded(index) and not session.hover.sources.isdisjoint(node.keys):
            painter.fillRect(area, colours().raised)
        super().drawRow(painter, option, index)

    def drawBranches(self, painter: QPainter, rect: QRect, index: Index) -> None:
        if not self.keys.node(index).is_tensor:
            place = QRect(QPoint(rect.right() - 12, rect.center().y() - 5), QSize(12, 12))
            icon("caret-down" if self.isExpanded(index) else "caret-right").paint(painter, place)

    def resizeEvent(self, event: QResizeEvent) -> None:
        room = self.viewport().width() - sum(_COLUMNS.values())
        for title in _GIVING_WAY:
            self.setColumnHidden(list(_COLUMNS).index(title), room < _NAME_WIDTH)
            room += _COLUMNS[title]
        super().resizeEvent(event)

    def leaveEvent(self, event: QEvent) -> None:
        self._session.point_at(Focus())

    def _selected(self) -> None:
        if not self._following:
            self._session.select(self._focus(self.selected_nodes))

    def _focus(self, nodes: list[Node]) -> Focus:
        keys, slices = (key for node in nodes for key in node.keys), self._session.preview.slices
        return slices.around_sources(keys, self) if slices else Focus(frozenset(keys), origin=self)


class KeyTree(QFrame):
    def __init__(self, link: Link) -> None:
        super().__init__()
        styled(self, role="panel")
        session = self._session = link.session
        self._shown: OpenModel | None = None
        self.title, self.facts = Label(role="title"), Label(tone="muted")
        self.filter = SearchBox("Filter tensors", "Filter tensors")
        self.filter.setFixedWidth(170)
        self.view = KeyView(session)
        tip = "Leave the selected tensors in their own type when the model is narrowed (Ctrl+K)"
        self.keep_wide = button("Keep wide", self._toggle_wide, "quiet", "lock-simple", tip)
        self.clear_wide = button("", lambda: session.edit(keep_wide=()), "link")
        for title, keys, action in (
            ("Keep wide, or stop keeping", "Ctrl+K", self._toggle_wide),
            ("Copy key", "Ctrl+C", self._copy),
        ):
            entry = QAction(title, self.view, shortcut=QKeySequence(keys))
            entry.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
            entry.triggered.connect(action)
            self.view.addAction(entry)
        tools = self.clear_wide, self.keep_wide, self.filter
        heading = row(self.title, 2, self.facts, *tools, margins=(6, 2, 2, 0))
        heading.setStretchFactor(self.facts, 1)
        self.facts.elide = Qt.TextElideMode.ElideRight
        self.facts.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.setLayout(column(heading, self.view, spacing=4, margins=8))
        self.filter.textChanged.connect(self._list_keys)
        self.filter.returnPressed.connect(self.view.setFocus)
        link.watch(self._refresh, Topic.INPUTS, Topic.PREVIEW)
        link.watch(self.view.follow_selection, Topic.SELECTION)
        link.watch(self._refresh_tools, Topic.SELECTION, Topic.RECIPE, Topic.PREVIEW)
        link.watch(self.view.viewport().update, Topic.HOVER)

    def _refresh(self) -> None:
        session, model = self._session, self._session.inputs.model
        if model:
            self.view.keys.rows = KeyRows(session.recipe, session.inputs, session.preview.slices)
            self.title.setText(model.checkpoint.name)
            self.title.setToolTip(plain_tip(str(model.checkpoint.path)))
        if model is not self._shown:
            self._shown = model
            self._list_keys()
        self.view.viewport().update()

    def _list_keys(self) -> None:
        model = self._shown
        root = model.keys.filtered(self.filter.text()) if model else Node("", [])
        self.view.scrollToTop()
        self.view.keys.show_tree(root)
        if model:
            count = counted(len(model.keys.keys), "tensor")
            if root is not model.keys.root:
                count = f"{len(root.keys):,} of {count}"
            types, size = " + ".join(model.keys.dtypes[:2]), format_size(model.keys.size)
            self.facts.setText(joined(model.family, types, size, count))

    def _refresh_tools(self) -> None:
        patterns = self._session.recipe.keep_wide
        self.keep_wide.setEnabled(bool(self._session.selection.sources))
        self.clear_wide.setVisible(bool(patterns))
        self.clear_wide.setText(f"Clear {len(patterns):,} kept wide")
        self.clear_wide.setToolTip(plain_tip("\n".join(patterns[:20])))

    def _toggle_wide(self) -> None:
        session, nodes = self._session, self.view.selected_nodes
        if nodes and session.preview.slices:
            session.edit(keep_wide=toggled_wide(nodes, session.recipe, session.preview.slices))

    def _copy(self) -> None:
        keys = (key for node in self.view.selected_nodes for key in node.keys)
        QApplication.clipboard().setText("\n".join(keys))
