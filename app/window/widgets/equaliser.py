"""A bar for each block, to draw weights over."""

from __future__ import annotations

from collections.abc import Mapping

from PySide6.QtCore import QEvent, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QKeyEvent, QMouseEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from ..theme import colours, small_font, translucent
from .heat import draw_block_names
from .parts import ARROWS

_GUTTER, _HEAD, _FOOT = 28, 8, 34
_STEPS = 20
_PULL = 0.08
"""A drawn weight this near to 0 or 1 becomes it."""


class Equaliser(QWidget):
    """`drawn` gives new weights by block."""

    drawn = Signal(object)
    pointed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.curve: Mapping[str, float] = {}
        self._colour = colours().accent
        self._low, self._high = 0.0, 1.5
        self._last: QPointF | None = None
        self._current = 0
        self.setAccessibleName("Block weights")
        self.setMouseTracking(True)
        self.setMinimumHeight(90)
        self.setCursor(Qt.CursorShape.CrossCursor)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def show_curve(self, curve: Mapping[str, float], colour: str) -> None:
        self.curve, self._colour = curve, colour
        self._current = min(self._current, max(0, len(curve) - 1))
        if self._last is None:  # the scale holds still under the pointer
            self._low, self._high = min([0.0, *curve.values()]), max([1.5, *curve.values()])
        self.update()

    @property
    def _step(self) -> float:
        return (self.width() - _GUTTER) / max(1, len(self.curve))

    def point_of(self, place: int, weight: float) -> QPointF:
        share = (self._high - weight) / (self._high - self._low)
        y = _HEAD + share * (self.height() - _HEAD - _FOOT)
        return QPointF(_GUTTER + (place + 0.5) * self._step, y)

    def paintEvent(self, event: QPaintEvent) -> None:
        theme, step, zero = colours(), self._step, self.point_of(0, 0).y()
        with QPainter(self) as painter:
            painter.setFont(small_font())
            gap = min(3, step / 5)
            for place, weight in enumerate(self.curve.values()):
                top = self.point_of(place, weight)
                left, width = top.x() - step / 2, step - gap
                is_current = self.hasFocus() and place == self._current
                slot = QRectF(left, _HEAD, width, self.height() - _HEAD - _FOOT)
                painter.fillRect(slot, theme.selected if is_current else theme.field)
                bar = QRectF(left, top.y(), width, zero - top.y()).normalized()
                painter.fillRect(bar, translucent(self._colour, 0.55))
                painter.fillRect(QRectF(left, top.y() - 1, width, 2), QColor(self._colour))
            for level in (0, 0.5, 1):
                y = self.point_of(0, level).y()
                painter.fillRect(QRectF(_GUTTER, y, self.width(), 1), translucent(theme.text, 0.12))
                painter.setPen(theme.muted)
                painter.drawText(
                    QRectF(0, y - 8, _GUTTER - 6, 16), Qt.AlignmentFlag.AlignRight, f"{level:g}"
                )
            draw_block_names(painter, list(self.curve), _GUTTER, step, self.height() - _FOOT)

    def _place_at(self, x: float) -> int:
        return max(0, min(len(self.curve) - 1, int((x - _GUTTER) // self._step)))

    def _weight_at(self, y: float) -> float:
        zero, one = self.point_of(0, 0).y(), self.point_of(0, 1).y()
        weight = max(self._low, min(self._high, (zero - y) / (zero - one)))
        return next(
            (n for n in (0.0, 1.0) if abs(weight - n) < _PULL), round(weight * _STEPS) / _STEPS
        )

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            self._last = event.position()
            self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if not self.curve:
            return
        now, names = event.position(), list(self.curve)
        place = self._place_at(now.x())
        if (last := self._last) is not None:
            # A quick stroke skips bars, so those between get the line's height.
            first, changes = self._place_at(last.x()), {}
            for each in range(min(first, place), max(first, place) + 1):
                share = (each - first) / (place - first) if place != first else 1
                changes[names[each]] = self._weight_at(last.y() + share * (now.y() - last.y()))
            self._last, self._current = now, place
            self.drawn.emit(changes)
        self._name(place)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        self._last = None

    def leaveEvent(self, event: QEvent) -> None:
        self.pointed.emit("")

    def keyPressEvent(self, event: QKeyEvent) -> None:
        step, digit = ARROWS.get(event.key()), event.text() in ("0", "1")
        if not (self.curve and (step or digit)):
            super().keyPressEvent(event)
            return
        name = list(self.curve)[self._current]
        if step is None:
            self.drawn.emit({name: float(event.text())})
        elif step[0]:
            self.drawn.emit({name: round(self.curve[name] - step[0] / _STEPS, 6)})
        else:
            self._current = max(0, min(len(self.curve) - 1, self._current + step[1]))
        self._name(self._current)
        self.update()

    def _name(self, place: int) -> None:
        name = list(self.curve)[place]
        self.pointed.emit(f"{name} × {self.curve[name]:g}")
