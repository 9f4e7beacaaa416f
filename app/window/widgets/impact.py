"""The impact map: how much each layer of each block changes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import isnan
from typing import Literal

import numpy as np
from PySide6.QtWidgets import QWidget

from ....core.analysis import Section
from ....core.plan.model_edits import Merge
from ..link import Link
from ..state.analysis import Difference
from ..state.maps import ImpactMap, difference_map, impact_map, merge_map
from ..state.session import Topic
from ..state.slices import Focus
from ..state.uses import Use, title_of, uses_of
from ..state.wording import joined, percent_text
from .controls import Choice
from .heat import Cell, HeatGrid, Legend
from .lazy import Page
from .parts import STRETCH, Hint, Label, column, framed, replace_widgets, row, scrolled, tab_through

_MOST_MARKED = 200
_MERGE = "merge"
Subject = Use | Difference | Literal["merge"] | None
"""None is the whole stack."""


class ImpactPanel(Page):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._subject: Subject = None
        self._merge: Merge | None = None
        self._difference: Difference | None = None
        self._files: object = None
        self._sections: Sequence[Section] = ()
        self._pointed: int | None = None
        self.map = ImpactMap("")
        self.grids: list[HeatGrid] = []
        self.subject = Choice("Show the impact of")
        self.subject.setMaximumWidth(260)
        self.readout, self.hint, self.legend = Label(tone="muted"), Hint(), Legend("0")
        self.legend.setToolTip("The size of the change as a share of the weights: ‖ΔW‖ ÷ ‖W‖")
        self._list = column(spacing=4)
        self._scroll = scrolled(self._list)
        self._heading = framed(row(self.subject, 4, self.readout, STRETCH, self.legend))
        self.setLayout(column(self._heading, self._scroll, self.hint, margins=(12, 8, 12, 4)))
        self.subject.chosen.connect(self._choose)
        self.watch(self._refresh, Topic.RECIPE, Topic.SURVEY, Topic.COMPARISON)
        self.watch(self._measure_merge, Topic.PREVIEW)
        self.watch(self._mark, Topic.SELECTION)
        self.watch(self._settle, Topic.PREVIEW, Topic.SURVEY)

    def _choose(self, subject: Subject) -> None:
        self._subject = subject
        self._refresh()
        self._settle()

    def _settle(self) -> None:
        if self.map.is_approximate and self.session.analysis.share == 1:
            only = self._subject if isinstance(self._subject, Use) else None
            self.session.analysis.settle(self.session.recipe, only)

    def _measure_merge(self) -> None:
        if self._subject == _MERGE:
            self.session.merge_survey.measure()

    def _subjects(self) -> dict[Subject, str]:
        recipe, difference = self.session.recipe, self.session.analysis.difference
        subjects: dict[Subject, str] = {_MERGE: "Merge"} if recipe.merge else {}
        if recipe.loras or not recipe.merge:
            subjects[None] = "Whole stack"
        subjects |= {use: title_of(use) for use in uses_of(recipe)}
        if difference:
            subjects[difference] = "Comparison"
        return subjects

    def _follow_news(self) -> None:
        """New files, a changed merge or a new comparison is what a person has come to see."""
        merge, difference = self.session.recipe.merge, self.session.analysis.difference
        files = self.session.recipe.model, set(uses_of(self.session.recipe))
        if files != self._files and isinstance(self._subject, Difference):
            self._subject = None
        self._files = files
        if merge != self._merge:
            self._merge, self._subject = merge, _MERGE
        if difference is not self._difference:
            self._subject = self._difference = difference

    def _map_of(self, subject: Subject) -> ImpactMap:
        session = self.session
        if isinstance(subject, Difference):
            return difference_map(subject)
        if isinstance(subject, str):
            self._measure_merge()
            return merge_map(session.merge_survey.found)
        return impact_map(session.analysis, session.recipe, subject)

    def _refresh(self) -> None:
        self._follow_news()
        subjects = self._subjects()
        if self._subject not in subjects:
            self._subject = next(iter(subjects))
        self.subject.offer(subjects.items(), self._subject)
        shown = self._map_of(self._subject)
        self.map, is_new = shown, shown.sections is not self._sections
        if is_new:
            self._lay_out(shown.sections)
        for grid, section in zip(self.grids, shown.sections, strict=True):
            grid.show_cells(section.columns, section.rows, shown.grid(section) / shown.top)
        if is_new:
            for grid in self.grids:
                grid.gutter = max(each.gutter for each in self.grids)
            self._mark()
        self.legend.high.setText(percent_text(shown.top))
        self.hint.setText("" if shown.sections else shown.text)
        self.hint.setVisible(not shown.sections)
        self._heading.setVisible(list(subjects) != [None])
        for part in (self._scroll, self.legend, self.readout):
            part.setVisible(bool(shown.sections))
        self._read_out()

    def _lay_out(self, sections: Sequence[Section]) -> None:
        self._sections, self._pointed = sections, None
        self.grids = [HeatGrid(f"Impact on {section.title}") for section in sections]
        parts: list[QWidget] = []
        for grid, section in zip(self.grids, sections, strict=True):
            grid.pointed.connect(partial(self._point, section))
            grid.picked.connect(partial(self._pick, section))
            parts += [Label(section.title, "small", "plain"), grid] if len(sections) > 1 else [grid]
        replace_widgets(self._list, parts)
        for grid, section in zip(self.grids, sections, strict=True):
            self._list.setStretchFactor(grid, len(section.columns))
        self._list.addStretch()
        tab_through(self.subject, [self._scroll])

    def _read_out(self) -> None:
        text = self.map.text
        if self._pointed is not None:
            ratio = self.map.ratios[self._pointed]
            change = "not measured" if isnan(ratio) else percent_text(ratio)
            text = joined(self.map.keys[self._pointed], change)
        self.readout.setText(text)

    def _point(self, section: Section, cell: Cell | None) -> None:
        index = int(section.cells.T[cell]) if cell else -1
        self._pointed = index if index >= 0 else None
        self._read_out()

    def _pick(self, section: Section, cell: Cell) -> None:
        if (index := int(section.cells.T[cell])) >= 0:
            keys, slices = [self.map.keys[index]], self.session.preview.slices
            focus = slices.around_sources(keys, self) if slices else Focus(frozenset(keys))
            self.session.select(focus)

    def _mark(self) -> None:
        selected = self.session.selection.sources
        indexes = [n for n, key in enumerate(self.map.keys) if key in selected][:_MOST_MARKED]
        for grid, section in zip(self.grids, self._sections, strict=True):
            grid.marked = [(r, c) for r, c in np.argwhere(np.isin(section.cells.T, indexes))]
            grid.update()
