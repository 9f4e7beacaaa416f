"""A matrix as colours, to zoom and move in."""

from __future__ import annotations

import numpy as np
from PySide6.QtCore import QEvent, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QWheelEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from ....core.analysis import TensorView
from ..state.tensors import Window
from ..theme import colours, small_font
from .heat import coloured, image_of, ink_on
from .parts import ARROWS

_ZOOMS = {Qt.Key.Key_Plus: 2, Qt.Key.Key_Equal: 2, Qt.Key.Key_Minus: 0.5, Qt.Key.Key_0: 1e-12}


class Picture(QWidget):
    """Until the values of `part` arrive, the last ones are drawn where they belong in it."""

    moved = Signal()
    pointed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.part = self._drawn = self._grabbed = Window.whole((1, 1))
        self._grip = QPointF()
        self.view: TensorView | None = None
        self.values = self._pixels = np.zeros((0, 0))
        self.setAccessibleName("Values of the tensor")
        self.setToolTip(
            "Scroll or press + and − to zoom, drag to move, and double-click to see all"
        )
        self.setMouseTracking(True)
        self.setCursor(Qt.CursorShape.CrossCursor)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def show_values(self, view: TensorView, quantity: str, part: Window, top: float) -> None:
        self.view, self.values, self._drawn = view, view.values[quantity], part
        pixels = coloured(self.values.astype(np.float64) / top, is_signed=True)
        fault = np.uint32(QColor(colours().fault).rgb())
        self._pixels = np.where(np.isfinite(self.values) & ~view.beyond, pixels, fault)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.values.size:
            return
        drawn, part = self._drawn, self.part
        across, down = self.width() / len(part.columns), self.height() / len(part.rows)
        left, top = drawn.columns.start - part.columns.start, drawn.rows.start - part.rows.start
        area = QRectF(
            left * across, top * down, len(drawn.columns) * across, len(drawn.rows) * down
        )
        with QPainter(self) as painter:
            painter.drawImage(area, image_of(self._pixels))
            painter.setFont(small_font())
            if across > 60 and down > 13 and drawn == part:
                self._write_values(painter, across, down)
            if self.hasFocus():
                painter.setPen(colours().accent)
                painter.drawRect(self.rect().adjusted(0, 0, -1, -1))

    def _write_values(self, painter: QPainter, across: float, down: float) -> None:
        for i, j in np.ndindex(self.values.shape):
            painter.setPen(ink_on(int(self._pixels[i, j])))
            cell = QRectF(j * across, i * down, across, down)
            painter.drawText(cell, Qt.AlignmentFlag.AlignCenter, f"{self.values[i, j]:.3g}")

    def _go(self, part: Window) -> None:
        if part != self.part:
            self.part = part
            self.moved.emit()
            self.update()

    def _shares(self, point: QPointF) -> tuple[float, float]:
        return point.y() / self.height(), point.x() / self.width()

    def wheelEvent(self, event: QWheelEvent) -> None:
        factor = 1.5 ** (event.angleDelta().y() / 120)
        self._go(self.part.zoomed(factor, *self._shares(event.position())))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._grip, self._grabbed = event.position(), self.part

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self._go(Window.whole(self.part.shape))
        self.mousePressEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons() & Qt.MouseButton.LeftButton:
            self._go(self._grabbed.moved(*self._shares(self._grip - event.position())))
        elif self.view and self.values.size and self._drawn == self.part:
            shares = np.clip(self._shares(event.position()), 0, 0.999999)
            i, j = (shares * self.values.shape).astype(int)
            self.pointed.emit(
                f"[{self.view.rows[i]}, {self.view.columns[j]}] = {self.values[i, j]:.7g}"
            )

    def leaveEvent(self, event: QEvent) -> None:
        self.pointed.emit("")

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if step := ARROWS.get(event.key()):
            self._go(self.part.moved(step[0] / 4, step[1] / 4))
        elif factor := _ZOOMS.get(Qt.Key(event.key())):
            self._go(self.part.zoomed(factor))
        else:
            super().keyPressEvent(event)
