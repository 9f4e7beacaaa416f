"""Numbers as colours: a labelled grid of cells, and its legend."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from math import ceil

import numpy as np
from PySide6.QtCore import QEvent, QPointF, QRectF, QSize, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QFontMetrics,
    QImage,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPen,
    QPixmap,
)
from PySide6.QtWidgets import QSizePolicy, QWidget

from ..theme import colours, small_font
from .parts import ARROWS, Label, row

Cell = tuple[int, int]
_FOOT, _THINNEST, _TALLEST, _WIDEST = 34, 13, 34, 120
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter


@cache
def _table(stops: tuple[str, ...]) -> np.ndarray:
    known = np.array(
        [[QColor(stop).rgb() >> shift & 255 for stop in stops] for shift in (16, 8, 0)]
    )
    places = np.linspace(0, len(stops) - 1, 255)
    red, green, blue = (np.interp(places, range(len(stops)), c).astype(np.uint32) for c in known)
    return np.uint32(0xFF000000) | red << 16 | green << 8 | blue


def coloured(shares: np.ndarray, *, is_signed: bool = False) -> np.ndarray:
    """ARGB for values from 0, or from -1, to 1. NaN is clear."""
    places = np.nan_to_num(shares).clip(-1 if is_signed else 0, 1)
    places = (places + 1) / 2 if is_signed else places
    table = _table(colours().diverging if is_signed else colours().heat)
    return np.where(np.isnan(shares), np.uint32(0), table[(places * 254).round().astype(int)])


def image_of(pixels: np.ndarray) -> QImage:
    height, width = pixels.shape
    data = np.ascontiguousarray(pixels, np.uint32).tobytes()
    return QImage(data, width, height, 4 * width, QImage.Format.Format_ARGB32).copy()


class _Ramp(QWidget):
    def __init__(self, is_signed: bool) -> None:
        super().__init__()
        self._is_signed = is_signed
        self.setFixedSize(96, 8)

    def paintEvent(self, event: QPaintEvent) -> None:
        shares = np.linspace(-1 if self._is_signed else 0, 1, 96)[None]
        with QPainter(self) as painter:
            painter.drawImage(self.rect(), image_of(coloured(shares, is_signed=self._is_signed)))


class Legend(QWidget):
    def __init__(self, low: str, high: str = "", *, is_signed: bool = False) -> None:
        super().__init__()
        self.low, self.high = Label(low, "small"), Label(high, "small")
        self.setLayout(row(self.low, _Ramp(is_signed), self.high, spacing=6))
        self.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)


def draw_block_names(
    painter: QPainter, names: Sequence[str], left: float, step: float, top: float
) -> None:
    """Each block's number, and under a run of them the name of their list."""
    theme, metrics, start = colours(), painter.fontMetrics(), 0
    parts = [name.partition(" · ")[0].rpartition(".") for name in names]
    split = [(stem, n) if n.isdecimal() else (stem + dot + n, "") for stem, dot, n in parts]
    for stem, run in groupby(split, lambda part: part[0]):
        numbers, free = [number for _, number in run], 0.0
        x, width = left + start * step, len(numbers) * step
        painter.setPen(theme.muted)
        for place, number in enumerate(numbers):
            centre = x + (place + 0.5) * step
            has_room = not place or x + width - centre > 9
            if centre >= free and has_room and (not place or number != numbers[place - 1]):
                area = QRectF(centre - 15, top + 1, 30, 14)
                painter.drawText(area, Qt.AlignmentFlag.AlignCenter, number)
                free = centre + step * ceil(19 / step) - 0.5
        painter.fillRect(QRectF(x + 1, top + 16, width - 3, 1), theme.strong_border)
        title = metrics.elidedText(stem, Qt.TextElideMode.ElideRight, round(width - 2))
        painter.drawText(QRectF(x, top + 18, width, 15), Qt.AlignmentFlag.AlignCenter, title)
        start += len(numbers)


class HeatGrid(QWidget):
    """Columns are blocks. `pointed` gives a cell or None."""

    pointed = Signal(object)
    picked = Signal(object)

    def __init__(self, name: str, *, is_signed: bool = False) -> None:
        super().__init__()
        self._is_signed = is_signed
        self.rows: Sequence[str] = ()
        self.columns: Sequence[str] = ()
        self.shares = np.zeros((0, 0))
        self.marked: Sequence[Cell] = ()
        self.gutter = 0
        self._hover: Cell | None = None
        self._frame: tuple[object, QPixmap] = None, QPixmap()
        self.setAccessibleName(name)
        self.setMouseTracking(True)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def show_cells(self, rows: Sequence[str], columns: Sequence[str], shares: np.ndarray) -> None:
        if (rows, columns) != (self.rows, self.columns):
            self.rows, self.columns, self._hover, self.marked = rows, columns, None, ()
            metrics = QFontMetrics(small_font())
            self.gutter = min(230, max(map(metrics.horizontalAdvance, rows), default=0) + 12)
            self.setMinimumHeight(_THINNEST * len(rows) + _FOOT)
            self.setMaximumHeight(_TALLEST * len(rows) + _FOOT)
        self.shares = shares
        self.update()

    def sizeHint(self) -> QSize:
        return QSize(300, self.minimumHeight())

    def area_of(self, cell: Cell) -> QRectF:
        gutter = min(self.gutter, self.width() * 2 // 3)
        width = min(_WIDEST, max(1, self.width() - gutter - 2) / max(1, len(self.columns)))
        height = (self.height() - _FOOT) / max(1, len(self.rows))
        return QRectF(gutter + cell[1] * width, 1 + cell[0] * height, width, height)

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.shares.size:
            return
        theme, pixels = colours(), coloured(self.shares, is_signed=self._is_signed)
        whole = self.area_of((0, 0)) | self.area_of((len(self.rows) - 1, len(self.columns) - 1))
        with QPainter(self) as painter:
            painter.fillRect(whole, theme.field)
            painter.drawImage(whole, image_of(pixels))
            painter.drawPixmap(0, 0, self._labels(whole))
            painter.setPen(QPen(QColor(theme.accent if self.hasFocus() else theme.text), 2))
            for cell in self.marked:
                painter.drawRect(self.area_of(cell).adjusted(0, 0, -0.5, -0.5))
            if self._hover:
                painter.setPen(theme.text)
                painter.drawRect(self.area_of(self._hover).adjusted(0, 0, -1, -1))

    def _labels(self, whole: QRectF) -> QPixmap:
        """The names and the gaps between cells, which a slider never changes."""
        theme, ratio, first = colours(), self.devicePixelRatioF(), self.area_of((0, 0))
        if (key := (self.size(), ratio, theme, self.rows, self.columns)) == self._frame[0]:
            return self._frame[1]
        picture = QPixmap(self.size() * ratio)
        picture.setDevicePixelRatio(ratio)
        picture.fill(Qt.GlobalColor.transparent)
        with QPainter(picture) as painter:
            painter.setFont(small_font())
            painter.setPen(theme.muted)
            for place, name in enumerate(self.rows):
                area = self.area_of((place, 0))
                text = painter.fontMetrics().elidedText(
                    name, Qt.TextElideMode.ElideMiddle, round(first.x()) - 8
                )
                painter.drawText(
                    QRectF(0, area.y() - 2, first.x() - 8, area.height() + 3), _RIGHT, text
                )
                painter.fillRect(
                    QRectF(whole.x(), area.bottom() - 1, whole.width(), 1), theme.panel
                )
            if first.width() > 4:
                for place in range(len(self.columns)):
                    edge = self.area_of((0, place)).right() - 1
                    painter.fillRect(QRectF(edge, whole.y(), 1, whole.height()), theme.panel)
            draw_block_names(painter, self.columns, first.x(), first.width(), whole.bottom())
        self._frame = key, picture
        return picture

    def _cell_at(self, point: QPointF) -> Cell | None:
        first = self.area_of((0, 0))
        down = (point.y() - first.y()) // first.height()
        across = (point.x() - first.x()) // first.width()
        is_inside = 0 <= down < len(self.rows) and 0 <= across < len(self.columns)
        return (int(down), int(across)) if is_inside else None

    def _point_at(self, cell: Cell | None) -> None:
        if cell != self._hover:
            self._hover = cell
            self.pointed.emit(cell)
            self.update()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._point_at(self._cell_at(event.position()))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if cell := self._cell_at(event.position()):
            self.picked.emit(cell)

    def leaveEvent(self, event: QEvent) -> None:
        self._point_at(None)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if not ((step := ARROWS.get(event.key())) and self.shares.size):
            super().keyPressEvent(event)
            return
        start = self._hover or next(iter(self.marked), None)
        down, across = np.clip(
            np.add(start, step) if start else 0, 0, np.subtract(self.shares.shape, 1)
        )
        self._point_at(cell := (int(down), int(across)))
        self.picked.emit(cell)


def ink_on(pixel: int) -> QColor:
    colour = QColor.fromRgb(pixel)
    is_light = 0.3 * colour.red() + 0.59 * colour.green() + 0.11 * colour.blue() > 135
    return QColor(Qt.GlobalColor.black if is_light else Qt.GlobalColor.white)
