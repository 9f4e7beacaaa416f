"""Inputs that change a value only when a person means to: never on scrolling or losing focus."""

from __future__ import annotations

from collections.abc import Iterable

from PySide6.QtCore import QPointF, QRect, QRectF, QSignalBlocker, QSize, Qt, Signal
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QWheelEvent
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractSlider,
    QComboBox,
    QLineEdit,
    QStyledItemDelegate,
    QWidget,
)

from ..state.wording import parse_strength, strength_text
from ..theme import colours, icon
from .parts import row, styled

_STEPS = 100
_KNOB = 7


def line_edit(name: str, placeholder: str = "") -> QLineEdit:
    edit = QLineEdit(placeholderText=placeholder)
    edit.setAccessibleName(name)
    edit.setAcceptDrops(False)  # so that files dropped on it reach the window
    return edit


class Choice(QComboBox):
    chosen = Signal(object)
    opening = Signal()

    def __init__(self, name: str, tip: str = "") -> None:
        super().__init__()
        self._values: list[object] = []
        self._titles: list[str] = []
        self._arrow = icon("caret-down")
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
            self._arrow.paint(painter, QRect(self.width() - 21, self.height() // 2 - 6, 12, 12))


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


class StrengthSlider(QAbstractSlider):
    """From -2 to 2, filled from zero."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.colour = colours().accent
        self.setAccessibleName(name)
        self.setOrientation(Qt.Orientation.Horizontal)
        self.setRange(-2 * _STEPS, 2 * _STEPS)
        self.setSingleStep(5)
        self.setPageStep(25)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def sizeHint(self) -> QSize:
        return QSize(400, 24)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        # Taking hold of the knob is not yet an edit, and would lose a typed value.
        if abs(event.position().x() - self._x(self.value())) > _KNOB + 1:
            self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons() & Qt.MouseButton.LeftButton:
            share = (event.position().x() - self._x(0)) / (self._x(_STEPS) - self._x(0))
            self.setValue(self.singleStep() * round(share * _STEPS / self.singleStep()))

    def paintEvent(self, event: QPaintEvent) -> None:
        theme, y = colours(), self.height() / 2
        knob = QPointF(self._x(self.value()), y)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(QColor(theme.strong_border), 1))
            for tick in (self._x(-_STEPS), self._x(0), self._x(_STEPS)):
                painter.drawLine(QPointF(tick, y - 6), QPointF(tick, y + 6))
            for colour, start, stop in (
                (theme.strong_border, self.minimum(), self.maximum()),
                (self.colour, 0, self.value()),
            ):
                painter.setPen(QPen(QColor(colour), 4, c=Qt.PenCapStyle.RoundCap))
                painter.drawLine(QPointF(self._x(start), y), QPointF(self._x(stop), y))
            painter.setPen(QPen(QColor(theme.accent if self.hasFocus() else theme.raised), 2))
            painter.setBrush(QColor(theme.text))
            painter.drawEllipse(knob, _KNOB, _KNOB)

    def _x(self, value: int) -> float:
        return self.width() / 2 + value / self.maximum() * (self.width() / 2 - _KNOB - 1)


class Strength(QWidget):
    """A slider, and a box that takes any number. The slider never writes back what it shows."""

    edited = Signal(float)

    def __init__(self, name: str) -> None:
        super().__init__()
        self._value = 1.0
        self.slider = StrengthSlider(name)
        self.box = line_edit(name)
        self.box.setFixedWidth(68)
        self.box.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.setLayout(row(self.slider, self.box))
        self.slider.valueChanged.connect(lambda steps: self.edited.emit(steps / _STEPS))
        self.box.textEdited.connect(self._typed)
        self.box.editingFinished.connect(self._write_value)

    def show_value(self, value: float, colour: str) -> None:
        is_new, self._value = value != self._value, value
        self.slider.colour = colour
        with QSignalBlocker(self.slider):
            self.slider.setValue(round(max(-2, min(2, value)) * _STEPS))
        self.slider.update()
        if not self.box.isModified() or (is_new and parse_strength(self.box.text()) != value):
            self._write_value()

    def _typed(self, text: str) -> None:
        value = parse_strength(text)
        styled(self.box, tone="error" if value is None else "")
        self.box.setModified(True)
        if value is not None:
            self.edited.emit(value)

    def _write_value(self) -> None:
        styled(self.box, tone="")
        if (text := strength_text(self._value)) != self.box.text():
            self.box.setText(text)
        self.box.setModified(False)
