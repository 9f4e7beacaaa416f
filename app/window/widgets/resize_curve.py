"""A LoRA's size against its error, at every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyqtgraph
from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from ....core.plan.tool_jobs import Resize
from ....core.tools import CurvePoint, resize_curve
from ....core.units import format_size
from ..state.requests import Request
from ..state.session import Session
from ..state.tools import Values
from ..state.wording import joined, percent_text
from ..theme import colours, translucent
from .parts import Label, column
from .plot import Plot

_TOPIC = "resize curve"
_TITLE = "Error against file size"


class ResizeCurve(QWidget):
    picked = Signal(int)

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._requests = session.requests
        self._job: Resize | None = None
        self._rank = ""
        self.points: Sequence[CurvePoint] = ()
        self.caption, self.plot = Label(_TITLE, "small"), Plot(_TITLE)
        self.plot.setFixedHeight(170)
        self.plot.getAxis("left").setWidth(42)
        self.plot.scene().sigMouseClicked.connect(self._pick)  # pyright: ignore[reportAttributeAccessIssue]
        self.setLayout(column(self.caption, self.plot, spacing=4))

    def follow(self, values: Values) -> None:
        job = Resize(lora=values["lora"], dtype=values["dtype"]) if values["lora"] else None
        self._rank = "" if values["share"] else values["rank"]
        if job != self._job:
            self.stop()
            self._job, self.points = job, ()
            if job:
                self._requests.submit(
                    _TOPIC, lambda request: self._measure(job, request), lambda _: self._show(())
                )
        self._show(self.points)

    def stop(self) -> None:
        self._requests.cancel(_TOPIC)

    def _measure(self, job: Resize, request: Request) -> None:
        request.reply(self.caption.setText, "Measuring…")
        points = resize_curve(job, cancel=request.superseded)
        request.reply(self._show, [point for point in points if point.rank])

    def _show(self, points: Sequence[CurvePoint]) -> None:
        self.points, theme, text = points, colours(), _TITLE
        self.plot.clear()
        sizes, errors = [each.size for each in points], [each.error for each in points]
        self.plot.addItem(
            pyqtgraph.PlotCurveItem(
                sizes,
                errors,
                pen=pyqtgraph.mkPen(theme.accent, width=2),
                brush=translucent(theme.accent, 0.14),
                fillLevel=0,
                antialias=True,
            )
        )
        marks = points[len(points) // 4 - 1 :: len(points) // 4] if len(points) > 3 else points
        self.plot.getAxis("bottom").setTicks(
            [[(p.size, f"{format_size(p.size)} · r{p.rank}") for p in marks]]
        )
        self.plot.getAxis("left").setTicks(
            [[(each, f"{each:.0%}") for each in (0, 0.25, 0.5, 0.75, 1)]]
        )
        self.plot.getViewBox().setRange(
            xRange=(0, 1.12 * max(sizes, default=1)), yRange=(-0.04, 1.06), padding=0
        )
        for point in (each for each in points if str(each.rank) == self._rank):
            dot = pyqtgraph.ScatterPlotItem(
                [point.size], [point.error], size=10, brush=theme.text, pen=None
            )
            self.plot.addItem(dot)
            text = joined(
                f"Rank {point.rank}", format_size(point.size), f"error {percent_text(point.error)}"
            )
        self.caption.setText(text)

    def _pick(self, event: Any) -> None:
        size = self.plot.getViewBox().mapSceneToView(event.scenePos()).x()
        if self.points:
            self.picked.emit(min(self.points, key=lambda point: abs(point.size - size)).rank)
