"""Inputs that change a value only when a person means to: never on scrolling or losing focus."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from PySide6.QtCore import (
    QEvent,
    QPointF,
    QRect,
    QRectF,
    Qt,
    Signal,
)
from PySide6.QtGui import (
    QColor,
    QDragEnterEvent,
    QDropEvent,
    QKeyEvent,
    QKeySequence,
    QPainter,
    QPaintEvent,
    QPen,
    QWheelEvent,
)
from PySide6.QtWidgets import (
    QAbstractButton,
    QCheckBox,
    QComboBox,
    QFileDialog,
    QLineEdit,
    QStyledItemDelegate,
    QWidget,
)

from ..state.wording import parse_path, parse_strength, strength_text
from ..theme import colours, icon
from .drops import accept_as_copy, local_files
from .parts import button, row, styled

_UNDOING = QKeySequence.StandardKey.Undo, QKeySequence.StandardKey.Redo


def line_edit(name: str, placeholder: str = "") -> QLineEdit:
    return _Line(name, placeholder)


class _Line(QLineEdit):
    def __init__(self, name: str, placeholder: str = "") -> None:
        super().__init__(placeholderText=placeholder)
        self.setAccessibleName(name)
        self.setAcceptDrops(False)  # so that files dropped on it reach the window

    def take_focus(self) -> None:
        self.setFocus()
        self.selectAll()


class SearchBox(_Line):
    def __init__(self, name: str, placeholder: str) -> None:
        super().__init__(name, placeholder)
        self._glass = self.addAction(
            icon("magnifying-glass"), QLineEdit.ActionPosition.LeadingPosition
        )

    def retint(self) -> None:
        self._glass.setIcon(icon("magnifying-glass"))


class RecipeLine(_Line):
    """Text for a part of the recipe, which may word it differently or not take it at all."""

    typed = Signal(str)

    def __init__(self, name: str, placeholder: str) -> None:
        super().__init__(name, placeholder)
        self._value = ""
        self._is_typing = False
        self.textEdited.connect(self._typed)

    def show_value(self, value: str) -> bool:
        """Whether it is shown. What is being typed stays until something else changes the value."""
        is_same, self._value = value == self._value, value
        if self._is_typing or (is_same and self.isModified() and self.hasFocus()):
            return False
        if value != self.text():
            self.setText(value)
        self.setModified(False)
        return True

    def _typed(self, text: str) -> None:
        self.setModified(True)
        self._is_typing = True
        self.typed.emit(text)
        self._is_typing = False


class NumberBox(_Line):
    """Takes any number. With a placeholder it may be left empty, which is None."""

    edited = Signal(object)

    def __init__(self, name: str, width: int = 68, placeholder: str = "") -> None:
        super().__init__(name, placeholder)
        self._value: float | None = None
        self.setFixedWidth(width)
        self.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.textEdited.connect(self._typed)
        self.editingFinished.connect(self._write_value)

    def show_value(self, value: float | None) -> None:
        is_new, self._value = value != self._value, value
        if not self.isModified() or (is_new and parse_strength(self.text()) != value):
            self._write_value()

    def event(self, event: QEvent) -> bool:
        # The number is part of the recipe, so the window's undo serves it.
        is_asking = event.type() == QEvent.Type.ShortcutOverride
        if is_asking and isinstance(event, QKeyEvent) and any(map(event.matches, _UNDOING)):
            return False
        return super().event(event)

    def _typed(self, text: str) -> None:
        value = parse_strength(text)
        is_valid = value is not None or bool(self.placeholderText() and not text.strip())
        styled(self, tone="" if is_valid else "error")
        self.setModified(True)
        if is_valid:
            self.edited.emit(value)

    def _write_value(self) -> None:
        styled(self, tone="")
        if (text := "" if self._value is None else strength_text(self._value)) != self.text():
            self.setText(text)
        self.setModified(False)


class FileBox(QWidget):
    """A path that is typed, dropped or chosen. An empty one is None.

    `changed` comes with each key, and `chosen` when the typing ends."""

    changed = Signal(object)
    chosen = Signal(object)

    def __init__(self, name: str, placeholder: str = "", *, is_output: bool = False) -> None:
        super().__init__()
        self._is_output = is_output
        self.edit = line_edit(name, placeholder)
        browse = button("", self._browse, "quiet", "file-plus", f"Choose a file: {name}")
        tip = f"Choose a folder: {name}"
        self.folder = button("", self._browse_folders, "quiet", "folder-open", tip)
        for each in (browse, self.folder):
            each.setAutoDefault(False)
        self.setLayout(row(self.edit, browse, self.folder, spacing=4))
        self.folder.setVisible(not is_output)
        self.setAcceptDrops(True)
        self.edit.textEdited.connect(self._typed)
        self.edit.editingFinished.connect(lambda: self.chosen.emit(self._path()))

    def show_path(self, path: Path | None) -> None:
        if path != self._path():
            self.edit.setText(str(path or ""))

    def _path(self) -> Path | None:
        path = parse_path(self.edit.text())
        return path.absolute() if path and not self._is_output else path

    def _typed(self) -> None:
        self.changed.emit(self._path())

    def _take(self, path: Path) -> None:
        self.show_path(path)
        self.changed.emit(path)
        self.chosen.emit(path)

    def _browse(self) -> None:
        ask = QFileDialog.getSaveFileName if self._is_output else QFileDialog.getOpenFileName
        option = QFileDialog.Option.DontConfirmOverwrite
        if name := ask(self, self.edit.accessibleName(), self.edit.text(), options=option)[0]:
            self._take(Path(name))

    def _browse_folders(self) -> None:
        title = self.edit.accessibleName()
        if name := QFileDialog.getExistingDirectory(self, title, self.edit.text()):
            self._take(Path(name))

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if local_files(event.mimeData()):
            accept_as_copy(event)

    def dropEvent(self, event: QDropEvent) -> None:
        if accept_as_copy(event):
            self._take(local_files(event.mimeData())[0])


class Choice(QComboBox):
    chosen = Signal(object)
    opening = Signal()

    def __init__(self, name: str, tip: str = "") -> None:
        super().__init__()
        self._values: list[object] = []
        self._titles: list[str] = []
        self.setAccessibleName(name)
        self.setToolTip(tip)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMaxVisibleItems(20)
        self.setItemDelegate(QStyledItemDelegate(self))
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.activated.connect(lambda index: self.chosen.emit(self._values[index]))

    def offer(self, options: Iterable[tuple[object, str]], current: object) -> None:
        titles = dict(options)
        titles.setdefault(current, str(current))
        if (list(titles), list(titles.values())) != (self._values, self._titles):
            self._values, self._titles = list(titles), list(titles.values())
            self.clear()
            self.addItems(self._titles)
            if self.view().isVisible():
                super().showPopup()
        self.setCurrentIndex(self._values.index(current))

    def showPopup(self) -> None:
        self.opening.emit()
        super().showPopup()

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        with QPainter(self) as painter:
            icon("caret-down").paint(
                painter, QRect(self.width() - 21, self.height() // 2 - 6, 12, 12)
            )


class Tick(QCheckBox):
    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if self.isChecked():
            with QPainter(self) as painter:
                place = QRect(0, (self.height() - 16) // 2, 16, 16)
                icon("check", colours().on_accent).paint(painter, place)


class Switch(QAbstractButton):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.colour = colours().accent
        self.setCheckable(True)
        self.setAccessibleName(name)
        self.setToolTip(name)
        self.setFixedSize(32, 20)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)

    def paintEvent(self, event: QPaintEvent) -> None:
        theme, is_on = colours(), self.isChecked()
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(QColor(theme.text), 1.5) if self.hasFocus() else Qt.PenStyle.NoPen)
            painter.setBrush(QColor(self.colour if is_on else theme.strong_border))
            painter.drawRoundedRect(QRectF(1, 2, 29, 16), 8, 8)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(theme.panel if is_on else theme.muted))
            painter.drawEllipse(QPointF(22 if is_on else 9, 10), 5.5, 5.5)
