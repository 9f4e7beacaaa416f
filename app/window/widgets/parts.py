"""Small pieces that the panels are made of. All text in them is plain."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from PySide6.QtCore import QObject, QSize, Qt, QTimer
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import (
    QBoxLayout,
    QFrame,
    QHBoxLayout,
    QLabel,
    QLayout,
    QMenu,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QSplitter,
    QVBoxLayout,
    QWidget,
)

from ..theme import icon

STRETCH = None
ARROWS: dict[int, tuple[int, int]] = {
    Qt.Key.Key_Up: (-1, 0),
    Qt.Key.Key_Down: (1, 0),
    Qt.Key.Key_Left: (0, -1),
    Qt.Key.Key_Right: (0, 1),
}
_LONG_WORD = re.compile(r"\S{28,}")
_Widget = TypeVar("_Widget", bound=QWidget)
_Layout = TypeVar("_Layout", bound=QBoxLayout)
Item = QWidget | QLayout | int | None
"""A number is a gap, and `STRETCH` takes up the spare room."""
Margins = int | tuple[int, int, int, int]


def styled(widget: _Widget, **properties: object) -> _Widget:
    """Set properties that the style sheet selects by."""
    for name, value in properties.items():
        if widget.property(name) != value:
            widget.setProperty(name, value)
            if widget.testAttribute(Qt.WidgetAttribute.WA_WState_Polished):
                widget.style().unpolish(widget)
                widget.style().polish(widget)
                widget.update()
    return widget


class Label(QLabel):
    """One line that is cut short with an ellipsis where it does not fit."""

    def __init__(self, text: str = "", role: str = "", tone: str = "") -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setText(text)
        self.elide = Qt.TextElideMode.ElideMiddle
        styled(self, role=role, tone=tone)

    def minimumSizeHint(self) -> QSize:
        return QSize(16, super().minimumSizeHint().height())

    def paintEvent(self, event: QPaintEvent) -> None:
        area = self.contentsRect()
        if self.sizeHint().width() <= self.width():
            super().paintEvent(event)
            return
        text = self.fontMetrics().elidedText(self.text(), self.elide, area.width())
        with QPainter(self) as painter:
            painter.drawText(area, self.alignment(), text)


class Paragraph(QLabel):
    """Text that wraps, also inside long keys."""

    def __init__(self, text: str = "", role: str = "", tone: str = "") -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        policy = self.sizePolicy()
        policy.setHorizontalPolicy(QSizePolicy.Policy.Ignored)
        self.setSizePolicy(policy)
        self.setText(text)
        styled(self, role=role, tone=tone)

    def setText(self, text: str) -> None:
        super().setText(_LONG_WORD.sub(lambda word: re.sub("[._]", "\\g<0>\u200b", word[0]), text))

    def show_text(self, text: str) -> None:
        self.setText(text)
        self.setVisible(bool(text))


class Hint(Paragraph):
    """What an empty view says, in its middle."""

    def __init__(self, text: str = "") -> None:
        super().__init__(text, tone="muted")
        self.setAlignment(Qt.AlignmentFlag.AlignCenter)


class Dot(QWidget):
    def __init__(self, colour: str) -> None:
        super().__init__()
        self._colour = colour
        self.setFixedSize(8, 8)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(self._colour))
            painter.drawEllipse(self.rect())


class Button(QPushButton):
    def __init__(self, title: str, glyph: str) -> None:
        super().__init__(title)
        self._glyph = glyph
        self.retint()

    def retint(self) -> None:
        if self._glyph:
            self.setIcon(icon(self._glyph))


def button(
    title: str, action: Callable[[], object] | None, role: str = "", glyph: str = "", tip: str = ""
) -> QPushButton:
    made = styled(Button(title, glyph), role=role)
    made.setCursor(Qt.CursorShape.PointingHandCursor)
    made.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    made.setToolTip(tip)
    made.setAccessibleName(title or tip)
    if action:
        made.clicked.connect(lambda: action())
    return made


def menu_button(
    title: str, glyph: str, entries: Callable[[], Iterable[tuple[str, Callable[[], object]]]]
) -> QPushButton:
    """`entries` is asked each time the menu opens."""
    made = button(title, None, "quiet", glyph)
    menu = QMenu(made)

    def fill() -> None:
        menu.clear()
        for text, action in entries():
            menu.addAction(text.replace("&", "&&"), action)

    menu.aboutToShow.connect(fill)
    made.setMenu(menu)
    return made


def row(*items: Item, spacing: int = 8, margins: Margins = 0) -> QHBoxLayout:
    return _filled(QHBoxLayout(), items, spacing, margins)


def column(*items: Item, spacing: int = 8, margins: Margins = 0) -> QVBoxLayout:
    return _filled(QVBoxLayout(), items, spacing, margins)


def framed(layout: QLayout, role: str = "") -> QFrame:
    frame = styled(QFrame(), role=role)
    frame.setLayout(layout)
    return frame


def scrolled(layout: QLayout) -> QScrollArea:
    area = QScrollArea(widgetResizable=True)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    area.setWidget(framed(layout))
    return area


def splitter(orientation: Qt.Orientation, sizes: dict[QWidget, int]) -> QSplitter:
    made = QSplitter(orientation, handleWidth=10, childrenCollapsible=False)
    for widget in sizes:
        made.addWidget(widget)
    made.setSizes(list(sizes.values()))
    return made


def replace_widgets(layout: QLayout, widgets: Iterable[QWidget]) -> None:
    while item := layout.takeAt(0):
        if old := item.widget():
            old.hide()
            old.deleteLater()
    for widget in widgets:
        layout.addWidget(widget)


def tab_through(previous: QWidget, containers: Iterable[QWidget]) -> None:
    """Qt puts a widget that is made late at the end of the Tab key's round, and this moves it."""
    for widget in (each for parent in containers for each in parent.findChildren(QWidget)):
        if widget.focusPolicy() & Qt.FocusPolicy.TabFocus and widget.window() is previous.window():
            QWidget.setTabOrder(previous, previous := widget)


def delay(owner: QObject, milliseconds: int, action: Callable[[], object]) -> QTimer:
    """Once started, it calls `action` after this long. Starting it again begins the wait anew."""
    timer = QTimer(owner, singleShot=True, interval=milliseconds)
    timer.timeout.connect(action)
    return timer


def _filled(layout: _Layout, items: Iterable[Item], spacing: int, margins: Margins) -> _Layout:
    layout.setSpacing(spacing)
    layout.setContentsMargins(*((margins,) * 4 if isinstance(margins, int) else margins))
    for item in items:
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, int):
            layout.addSpacing(item)
        elif isinstance(item, QLayout):
            layout.addLayout(item)
        else:
            layout.addWidget(item)
    return layout
