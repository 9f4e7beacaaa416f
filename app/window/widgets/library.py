"""The models and LoRAs in a person's folders, to search and to drag from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import (
    QAbstractListModel,
    QFileSystemWatcher,
    QMimeData,
    QModelIndex,
    QRect,
    QSize,
    Qt,
    QTimer,
    QUrl,
)
from PySide6.QtGui import QColor, QKeyEvent, QPainter, QPainterPath
from PySide6.QtWidgets import (
    QFileDialog,
    QFrame,
    QListView,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
)

from ....core.library import Item, fits, search
from ..link import Link
from ..state.session import Session, Topic
from ..state.shelf import item_facts, item_tip
from ..state.wording import plain_tip
from ..theme import colours, icon, small_font
from .controls import SearchBox
from .messages import MessageList
from .parts import STRETCH, Hint, Label, button, column, delay, framed, menu_button, row, styled
from .tables import DISPLAY, ROOT, TOOLTIP, Index
from .thumbnails import Thumbnails

_ROW, _SIDE = 58, 46
_MOST_WATCHED = 2000
_RESCAN_MS, _RECHECK_MS = 700, 5000
_FLAGS = Qt.ItemFlag.ItemIsEnabled | Qt.ItemFlag.ItemIsSelectable | Qt.ItemFlag.ItemIsDragEnabled
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter


class _Items(QAbstractListModel):
    def __init__(self, view: ItemView) -> None:
        super().__init__(view)
        self._view = view
        self.items: Sequence[Item] = ()

    def rowCount(self, parent: Index = ROOT) -> int:
        return 0 if parent.isValid() else len(self.items)

    def flags(self, index: Index) -> Qt.ItemFlag:
        return _FLAGS if index.isValid() else Qt.ItemFlag.NoItemFlags

    def data(self, index: Index, role: int = DISPLAY) -> Any:
        if not index.isValid():
            return None
        item = self.items[index.row()]
        if role == TOOLTIP:
            return plain_tip(item_tip(item, self._view.fit_of(item)))
        return item.name if role == DISPLAY else None

    def mimeData(self, indexes: Sequence[QModelIndex]) -> QMimeData:
        data = QMimeData()
        data.setUrls([QUrl.fromLocalFile(self.items[index.row()].location) for index in indexes])
        return data

    def supportedDragActions(self) -> Qt.DropAction:
        return Qt.DropAction.CopyAction


class _Rows(QStyledItemDelegate):
    def __init__(self, view: ItemView) -> None:
        super().__init__(view)
        self._view = view

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(100, _ROW)

    def paint(self, painter: QPainter, option: Any, index: Index) -> None:
        theme, item, area = colours(), self._view.rows.items[index.row()], option.rect
        painter.save()
        painter.setRenderHints(
            QPainter.RenderHint.Antialiasing | QPainter.RenderHint.SmoothPixmapTransform
        )
        is_selected = option.state & QStyle.StateFlag.State_Selected
        if is_selected or option.state & QStyle.StateFlag.State_MouseOver:
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(theme.selected if is_selected else theme.raised))
            painter.drawRoundedRect(area.adjusted(0, 1, 0, -1), 7, 7)
        painter.setOpacity(0.4 if self._view.fit_of(item) is False else 1)
        left, width = area.x() + _SIDE + 16, area.width() - _SIDE - 20
        lines = [(item.name, theme.text), (item_facts(item), theme.muted)]
        if item.trigger_words:
            lines.append((", ".join(item.trigger_words), theme.faint))
        for place, (text, colour) in enumerate(lines):
            painter.setFont(small_font() if place else option.font)
            painter.setPen(colour)
            elide = Qt.TextElideMode.ElideRight if place else Qt.TextElideMode.ElideMiddle
            top = area.center().y() + 16 * place - 8 * len(lines) + 1
            text = painter.fontMetrics().elidedText(text[:300], elide, width)
            painter.drawText(QRect(left, top, width, 16), _LEFT, text)
        square, outline = QRect(area.x() + 6, area.y() + 6, _SIDE, _SIDE), QPainterPath()
        outline.addRoundedRect(square, 6, 6)
        painter.fillPath(outline, QColor(theme.border))
        image = item.preview and self._view.thumbnails.get(item.preview)
        if image and not image.isNull():
            painter.setClipPath(outline, Qt.ClipOperation.IntersectClip)
            painter.drawImage(square, image)
        else:
            glyph = icon("cube" if item.kind == "model" else "layers")
            glyph.paint(painter, square.adjusted(13, 13, -13, -13))
        painter.restore()


class ItemView(QListView):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.rows = _Items(self)
        self.thumbnails = Thumbnails(self, session.requests, self.viewport().update)
        self.setModel(self.rows)
        self.setItemDelegate(_Rows(self))
        self.setAccessibleName("Library")
        self.setUniformItemSizes(True)
        self.setLayoutMode(QListView.LayoutMode.Batched)
        self.setDragDropMode(QListView.DragDropMode.DragOnly)
        self.setSelectionMode(QListView.SelectionMode.ExtendedSelection)
        self.setVerticalScrollMode(QListView.ScrollMode.ScrollPerPixel)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.viewport().setAttribute(Qt.WidgetAttribute.WA_Hover)
        self.doubleClicked.connect(self.open_selected)

    def fit_of(self, item: Item) -> bool | None:
        return fits(item, opened.model) if (opened := self._session.inputs.model) else None

    def show_items(self, items: Sequence[Item]) -> None:
        if [each.location for each in items] == [each.location for each in self.rows.items]:
            self.rows.items = items  # the selection and the scrolling stay
        else:
            self.rows.beginResetModel()
            self.rows.items = items
            self.rows.endResetModel()
        self.viewport().update()

    def open_selected(self) -> None:
        rows = [index.row() for index in self.selectedIndexes()] or range(len(self.rows.items))[:1]
        self._session.open(self.rows.items[each].path for each in rows)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.open_selected()
        else:
            super().keyPressEvent(event)


class LibraryPanel(QFrame):
    def __init__(self, link: Link) -> None:
        super().__init__()
        styled(self, role="panel")
        shelf = self._shelf = link.session.shelf
        self._watched: set[str] = set()
        self.count, self.problems = Label(tone="muted"), MessageList()
        self.search = SearchBox("Search the library", "Name, family or trigger")
        self.view = ItemView(link.session)
        self.hint = Hint()
        self.add = button("Add a folder…", self._ask_folder)
        self._empty = framed(
            column(STRETCH, self.hint, row(STRETCH, self.add, STRETCH), STRETCH, margins=8)
        )
        folders = menu_button("Folders", "folder-open", self._folder_entries)
        heading = row(Label("Library", "title"), self.count, STRETCH, folders, margins=(6, 3, 0, 2))
        self.setLayout(
            column(heading, self.search, self.problems, self.view, self._empty, margins=8)
        )
        self._watcher = QFileSystemWatcher(self)
        self._rescan = delay(self, _RESCAN_MS, self._scan_again)
        self._watcher.directoryChanged.connect(lambda: self._rescan.start())
        self._recheck = QTimer(self, interval=_RECHECK_MS)
        self._recheck.timeout.connect(self._scan_again)
        self.search.textChanged.connect(self._list)
        self.search.returnPressed.connect(self.view.open_selected)
        shelf.scan()
        link.watch(self._refresh, Topic.LIBRARY)
        link.watch(self.view.viewport().update, Topic.INPUTS)

    def _scan_again(self) -> None:
        if self._shelf.is_scanning:
            self._rescan.start()
        else:
            self._shelf.scan()

    def _refresh(self) -> None:
        shelf = self._shelf
        self.view.thumbnails.check_again()
        self._list()
        self.problems.show_messages(shelf.messages)
        self._watch({str(folder) for folder in shelf.watched[:_MOST_WATCHED]})
        # A file that is still being copied is unreadable, and its folder says nothing when it ends.
        if shelf.has_file_on_its_way:
            self._recheck.start()
        else:
            self._recheck.stop()

    def _watch(self, folders: set[str]) -> None:
        # Qt forgets a folder that is removed, even if another then takes its name.
        watched = set(self._watcher.directories())
        if gone := watched - folders:
            self._watcher.removePaths(list(gone))
        if new := folders - watched:
            self._watcher.addPaths(list(new))
        if folders - self._watched:
            self._rescan.start()  # for what arrived between listing a folder and watching it
        self._watched = folders

    def _list(self) -> None:
        shelf, found = self._shelf, search(self._shelf.items, self.search.text())
        self.view.show_items(found)
        self.count.setText(f"{len(found):,}" if shelf.items else "")
        self.view.setVisible(bool(found))
        self._empty.setVisible(not found)
        self.search.setVisible(bool(shelf.items))
        self.add.setVisible(not (shelf.items or shelf.is_scanning))
        if shelf.items or shelf.is_scanning:
            self.hint.setText("Nothing matches." if shelf.items else "Looking…")
        elif shelf.folders:
            self.hint.setText("These folders hold no models or LoRAs.")
        else:
            self.hint.setText(
                "Add the folder of ComfyUI, Forge or your downloads to browse its models and LoRAs."
            )

    def _ask_folder(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Add a folder to the library"):
            self._shelf.change_folders(add=[Path(name)])

    def _folder_entries(self) -> Iterator[tuple[str, Callable[[], object]]]:
        yield "Add a folder…", self._ask_folder
        yield "Look again", self._shelf.scan
        for folder in self._shelf.folders or ():
            yield f"Stop listing {folder}", partial(self._shelf.change_folders, remove=[folder])
