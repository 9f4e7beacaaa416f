"""Every source and output of the plan as rectangles joined by ribbons."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import accumulate

from PySide6.QtCore import QBuffer, QEvent, QPoint, QPointF, QRect, QRectF, QSize, Qt
from PySide6.QtGui import (
    QHelpEvent,
    QImage,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
)
from PySide6.QtSvg import QSvgGenerator
from PySide6.QtWidgets import QAbstractScrollArea, QFrame, QToolTip

from ..state.diagram import MARGIN, Figure, cluster_height, lay_out
from ..state.session import Session
from ..state.slices import Focus, SliceMap
from ..state.wording import plain_tip
from ..theme import colours, translucent
from .drawing import draw_figure, ribbon_path

_EXPORT_WIDTH = 1100
_MOST_EXPORTED = 8000


class DiagramView(QAbstractScrollArea):
    """Only the clusters in view are laid out. `is_stale` dims the last diagram that was valid."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.slices: SliceMap | None = None
        self.is_stale = False
        self._tops = [0]
        self._figures: dict[tuple[int, int], Figure] = {}
        self.setAccessibleName("Mapping diagram")
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.viewport().setMouseTracking(True)
        self.verticalScrollBar().setSingleStep(24)

    def show_slices(self, slices: SliceMap | None) -> None:
        self.is_stale = slices is None
        if slices and slices is not self.slices:
            anchor = self._anchor()
            self.slices, self._figures = slices, {}
            self._tops = [0, *accumulate(map(cluster_height, slices.clusters))]
            self._fit_scroll_bar()
            # The tensor at the top stays there when the clusters above it change.
            if anchor and (position := slices.first_cluster(anchor[0])) is not None:
                self.verticalScrollBar().setValue(self._tops[position] + anchor[1])
        self.viewport().update()

    def reveal(self, focus: Focus) -> None:
        position = self.slices.first_cluster(focus) if self.slices else None
        if position is not None:
            top, bottom = self._tops[position : position + 2]
            if top < self._offset or bottom > self._offset + self.viewport().height():
                self.verticalScrollBar().setValue(top)

    def figure(self, position: int, width: int | None = None) -> Figure:
        assert self.slices
        key = position, width or self.viewport().width()
        if key not in self._figures:
            self._figures[key] = lay_out(self.slices, self.slices.clusters[position], key[1])
        return self._figures[key]

    def picture(self, suffix: str) -> bytes:
        """The selected clusters, or else those in view, as ".svg" or ".png"."""
        assert self.slices
        selection, positions, height = self._session.selection, [], 0
        selected = [n for n, each in enumerate(self.slices.clusters) if selection.meets(each)]
        for position in selected or self._in_view():
            if height < _MOST_EXPORTED:
                positions.append(position)
                height += cluster_height(self.slices.clusters[position])
        size, buffer = QSize(_EXPORT_WIDTH, min(height, 2 * _MOST_EXPORTED)), QBuffer()
        if suffix == ".svg":
            canvas = QSvgGenerator()
            canvas.setOutputDevice(buffer)
            canvas.setSize(size)
            canvas.setViewBox(QRect(QPoint(), size))
            canvas.setTitle("Tensor mapping")
        else:
            canvas = QImage(size * 2, QImage.Format.Format_RGB32)
            canvas.setDevicePixelRatio(2)
        with QPainter(canvas) as painter:
            painter.setFont(self.font())
            self._draw(painter, positions, 0, size, Focus(), Focus())
        if isinstance(canvas, QImage):
            canvas.save(buffer, "PNG")  # pyright: ignore[reportCallIssue, reportArgumentType]
        return bytes(buffer.data().data())

    def paintEvent(self, event: QPaintEvent) -> None:
        positions, session = self._in_view(), self._session
        top = self._tops[positions.start] - self._offset
        with QPainter(self.viewport()) as painter:
            size = self.viewport().size()
            self._draw(painter, list(positions), top, size, session.selection, session.hover)
            if self.is_stale:
                painter.resetTransform()
                painter.fillRect(event.rect(), translucent(colours().panel, 0.65))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._figures = {}
        self._fit_scroll_bar()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._session.point_at(self._under(event.position())[0])

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._session.select(self._under(event.position())[0])

    def keyPressEvent(self, event: QKeyEvent) -> None:
        step = {Qt.Key.Key_Up: -1, Qt.Key.Key_Down: 1}.get(Qt.Key(event.key()))
        if not (step and self.slices and self.slices.clusters):
            super().keyPressEvent(event)
            return
        now = self.slices.first_cluster(self._session.selection)
        position = self._in_view().start if now is None else now + step
        sources, outputs = self.slices.clusters[position % len(self.slices.clusters)]
        self._session.select(Focus(frozenset(sources), frozenset(outputs)))

    def viewportEvent(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            QToolTip.showText(
                event.globalPos(), plain_tip(self._under(QPointF(event.pos()))[1]), self
            )
            return True
        if event.type() == QEvent.Type.Leave:
            self._session.point_at(Focus())
        return super().viewportEvent(event)

    @property
    def _offset(self) -> int:
        return self.verticalScrollBar().value()

    def _in_view(self) -> range:
        last = len(self._tops) - 1
        stop = bisect_left(self._tops, self._offset + self.viewport().height())
        return range(min(last, bisect_right(self._tops, self._offset) - 1), min(last, stop))

    def _anchor(self) -> tuple[Focus, int] | None:
        if not (self.slices and (positions := self._in_view())):
            return None
        sources = frozenset(self.slices.clusters[positions.start].sources)
        return Focus(sources), self._offset - self._tops[positions.start]

    def _fit_scroll_bar(self) -> None:
        height = self.viewport().height()
        self.verticalScrollBar().setRange(0, max(0, self._tops[-1] - height))
        self.verticalScrollBar().setPageStep(height)

    def _draw(
        self,
        painter: QPainter,
        positions: list[int],
        top: int,
        size: QSize,
        selection: Focus,
        hover: Focus,
    ) -> None:
        area = QRectF(QRect(QPoint(), size))
        painter.fillRect(area, colours().panel)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.translate(0, top)
        for position in positions:
            figure, visible = self.figure(position, size.width()), area.translated(0, -top)
            draw_figure(painter, figure, visible, selection, hover)
            height = self._tops[position + 1] - self._tops[position]
            painter.fillRect(MARGIN, height - 1, size.width() - 2 * MARGIN, 1, colours().border)
            painter.translate(0, height)
            top += height

    def _under(self, point: QPointF) -> tuple[Focus, str]:
        """What is at this point of the viewport, and its tooltip."""
        position = bisect_right(self._tops, point.y() + self._offset) - 1
        if not (self.slices and 0 <= position < len(self.slices.clusters)):
            return Focus(), ""
        point = point + QPointF(0, self._offset - self._tops[position])
        figure = self.figure(position)
        for block in figure.blocks:
            if QRectF(*block.label).united(QRectF(*block.rect)).contains(point):
                around = (
                    self.slices.around_outputs if block.is_output else self.slices.around_sources
                )
                patches = dict.fromkeys(overlay.text for overlay in block.overlays[:12])
                return around([block.key], self), "\n".join((block.key, block.caption, *patches))
        for ribbon in figure.ribbons:
            if ribbon_path(ribbon).contains(point):
                ends = frozenset([ribbon.slice.source]), frozenset([ribbon.slice.destination])
                return Focus(*ends, self), str(ribbon.slice)
        return Focus(), ""
