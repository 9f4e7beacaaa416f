"""Which LoRAs agree or cancel, and how much of its rank each one uses."""

from __future__ import annotations

import numpy as np
import pyqtgraph

from ..link import Link
from ..state.inputs import OpenLora
from ..state.maps import PairMap, pair_map, used_rank_text
from ..state.session import Topic
from ..state.wording import joined
from ..theme import colours
from .heat import Cell, HeatGrid, Legend
from .lazy import Page
from .parts import STRETCH, Dot, Hint, Label, column, framed, replace_widgets, row, scrolled
from .plot import Plot


class OverlapPanel(Page):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.map = PairMap("")
        self._drawn: object = None
        self.readout, self.hint = Label(tone="muted"), Hint()
        self.grid = HeatGrid("Agreement of each pair of LoRAs, by block", is_signed=True)
        self.grid.pointed.connect(self._point)
        legend = Legend("cancel", "agree", is_signed=True)
        cells = column(self.grid, row(STRETCH, legend), spacing=6)
        cells.setStretch(0, 1)
        cells.addStretch()
        self._pairs = framed(column(self.readout, scrolled(cells), spacing=10))
        self.plot, self._ranks = Plot("Singular values of each LoRA"), column(spacing=2)
        self.plot.getViewBox().setYRange(0, 1.05, padding=0)
        self.plot.getAxis("left").setTicks([[(0, "0"), (1, "1")]])
        caption = Label("Singular values by rank", "small")
        caption.setToolTip(
            "As a share of the largest. The rank that a LoRA uses holds 99% of its change"
        )
        spectra = column(caption, self.plot, self._ranks, spacing=4)
        layout = row(column(self._pairs, self.hint), spectra, spacing=20, margins=(14, 12, 12, 10))
        layout.setStretch(0, 2)
        layout.setStretch(1, 1)
        self.setLayout(layout)
        self.watch(self._show_pairs, Topic.RECIPE, Topic.SURVEY)
        self.watch(self.session.analysis.find_spectra, Topic.PREVIEW)
        self.watch(self.retint, Topic.SPECTRA, Topic.PREVIEW)

    def _show_pairs(self) -> None:
        shown = self.map = pair_map(self.session.analysis, self.session.recipe)
        self._pairs.setVisible(shown.cosines is not None)
        self.hint.setVisible(shown.cosines is None)
        self.hint.setText(shown.text)
        self.readout.setText(shown.text)
        if shown.cosines is not None:
            self.grid.show_cells(shown.pairs, shown.blocks, shown.cosines)

    def _point(self, cell: Cell | None) -> None:
        text = self.map.text
        if cell and np.isfinite(cosine := self.grid.shares[cell]):
            text = joined(self.grid.columns[cell[1]], f"{cosine:+.2f}")
        self.readout.setText(text)

    def retint(self) -> None:
        spectra, loras = self.session.analysis.spectra, self.session.inputs.loras.values()
        lines = [
            (colours().lora(position), lora.adapter.name, spectrum)
            for position, lora in enumerate(loras)
            if isinstance(lora, OpenLora) and (spectrum := spectra.get(lora))
        ]
        if lines == self._drawn:
            return
        self._drawn, labels = lines, []
        self.plot.clear()
        most = max([2, *(len(spectrum.values) for *_, spectrum in lines)])
        self.plot.getViewBox().setXRange(1, most, padding=0.06)
        self.plot.getAxis("bottom").setTicks([[(n, str(n)) for n in {1, most // 2, most}]])
        for colour, name, spectrum in lines:
            values = spectrum.values / (spectrum.values.max(initial=0) or 1)
            ranks, pen = np.arange(len(values)) + 1, pyqtgraph.mkPen(colour, width=2)
            self.plot.addItem(pyqtgraph.PlotCurveItem(ranks, values, pen=pen, antialias=True))
            text = Label(f"{name} {used_rank_text(spectrum)}", "small", "plain")
            labels.append(framed(row(Dot(colour), text, STRETCH, spacing=6)))
        replace_widgets(self._ranks, labels)
