"""A strength's slider and box."""

from __future__ import annotations

from PySide6.QtCore import (
    QPointF,
    QSignalBlocker,
    QSize,
    Qt,
    Signal,
)
from PySide6.QtGui import (
    QColor,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPen,
    QWheelEvent,
)
from PySide6.QtWidgets import (
    QAbstractSlider,
    QWidget,
)

from ..theme import DARK, colours
from .controls import NumberBox
from .parts import row

_STEPS = 100
_KNOB = 7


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
            painter.setBrush(QColor(theme.text if theme is DARK else self.colour))
            painter.drawEllipse(knob, _KNOB, _KNOB)

    def _x(self, value: int) -> float:
        return self.width() / 2 + value / self.maximum() * (self.width() / 2 - _KNOB - 1)


class Strength(QWidget):
    """A slider, and a box that takes any number. The slider never writes back what it shows."""

    edited = Signal(float)

    def __init__(self, name: str) -> None:
        super().__init__()
        self.slider, self.box = StrengthSlider(name), NumberBox(name)
        self.setLayout(row(self.slider, self.box))
        self.slider.valueChanged.connect(lambda steps: self.edited.emit(steps / _STEPS))
        self.box.edited.connect(self.edited.emit)

    def show_value(self, value: float, colour: str) -> None:
        self.slider.colour = colour
        with QSignalBlocker(self.slider):
            self.slider.setValue(round(max(-2, min(2, value)) * _STEPS))
        self.slider.update()
        self.box.show_value(value)
