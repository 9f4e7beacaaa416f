"""Speed and memory over a job's time."""

from __future__ import annotations

from collections.abc import Sequence
from math import floor, log10

import pyqtgraph
from PySide6.QtWidgets import QWidget

from ....core.units import format_size
from ..state.jobs import Sample
from ..theme import colours, translucent
from .parts import Label, column, row
from .plot import Plot

_MOST_POINTS = 300


class Chart(Plot):
    """Lines of bytes against seconds."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.lines: dict[str, pyqtgraph.PlotCurveItem] = {}
        self._limits = 0.0, 0.0
        self.caption = Label(name, "small")
        for side in ("left", "bottom"):
            self.getAxis(side).setStyle(hideOverlappingLabels=False)
        self.getAxis("left").setWidth(54)

    def show_lines(self, seconds: list[float], lines: dict[str, list[float]]) -> None:
        theme = colours()
        for name in self.lines.keys() - lines.keys():
            self.removeItem(self.lines.pop(name))
        for position, (name, values) in enumerate(lines.items()):
            if name not in self.lines:
                self.lines[name] = pyqtgraph.PlotCurveItem(fillLevel=0, antialias=True)
                self.addItem(self.lines[name])
            colour = (theme.accent, *theme.series)[position % (len(theme.series) + 1)]
            self.lines[name].setPen(colour)
            self.lines[name].setBrush(translucent(colour, 0.14))
            self.lines[name].setData(seconds, values)
        top = _round_up(max((value for each in lines.values() for value in each), default=0) or 1e6)
        end = _round_up(max([*seconds, 0.1]))
        # Axes cost far more to redraw than lines, so they grow in steps.
        if (end, top) != self._limits:
            self._limits = end, top
            self.getViewBox().setRange(xRange=(0, 1.08 * end), yRange=(0, 1.15 * top), padding=0)
            self.getAxis("left").setTicks([[(top, format_size(top)), (0, "0")]])
            self.getAxis("bottom").setTicks([[(end, f"{end:g} s")]])


def _round_up(value: float) -> float:
    unit = 10.0 ** floor(log10(value))
    return next(step * unit for step in (1, 2, 5, 10) if step * unit >= value)


class JobPlot(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.speed, self.memory = Chart("Written per second"), Chart("Buffers")
        charts = (column(each.caption, each, spacing=4) for each in (self.speed, self.memory))
        layout = row(*charts, spacing=14)
        layout.setStretch(0, 1)
        layout.setStretch(1, 1)
        self.setLayout(layout)

    def show_samples(self, samples: Sequence[Sample]) -> None:
        samples = samples[:: len(samples) // _MOST_POINTS + 1]
        seconds = [sample.seconds for sample in samples]
        places = dict.fromkeys(place for sample in samples for place in sample.memory)
        self.speed.show_lines(seconds, {"speed": [sample.speed for sample in samples]})
        self.memory.show_lines(seconds, {p: [s.memory.get(p, 0) for s in samples] for p in places})
        self.memory.caption.setText(f"Buffers: {', '.join(places)}" if places else "Buffers")
