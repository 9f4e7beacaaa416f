"""The model's components: each kept, swapped, baked in, left out or saved alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from PySide6.QtWidgets import QGridLayout

from ....core.plan.casting import FLOAT_TYPES, FP8_SCALED
from ....core.plan.components import EMA
from ....core.plan.model_edits import Components
from ..link import Link
from ..state.model_edits import FATES, Part, fate_of, parts_of, with_dtype, with_fate, with_source
from ..state.session import Topic
from .controls import Choice, FileBox
from .lazy import Page
from .parts import STRETCH, Hint, Label, column, replace_widgets, scrolled

_TYPES = [(None, "Output's type"), *((name, name) for name in ("keep", *FLOAT_TYPES, FP8_SCALED))]


class Controls(NamedTuple):
    source: FileBox
    fate: Choice
    dtype: Choice


class ComponentsPanel(Page):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._parts: list[Part] = []
        self.controls: dict[str, Controls] = {}
        self._grid = QGridLayout()
        self._grid.setSpacing(8)
        self._grid.setColumnStretch(2, 1)
        self.hint = Hint("No components are known in this model.")
        self.setLayout(
            column(scrolled(column(self._grid, self.hint, STRETCH, margins=(14, 12, 12, 10))))
        )
        self.watch(self._refresh, Topic.RECIPE, Topic.INPUTS)

    def _refresh(self) -> None:
        model, edits = self.session.inputs.model, self.session.recipe.components
        if (parts := parts_of(model, edits) if model else []) != self._parts:
            self._list(parts)
        self.hint.setVisible(not parts)
        for part in parts:
            (source, fate, dtype), role = self.controls[part.role], part.role
            source.show_path(edits.take.get(role))
            fate.offer(FATES.items(), chosen := fate_of(edits, role))
            dtype.offer(_TYPES, edits.dtypes.get(role))
            is_there = bool(part.size or role in edits.take)
            source.setEnabled(chosen != "strip" and role != EMA)
            fate.setEnabled(is_there or chosen != "keep")
            dtype.setEnabled((is_there and chosen != "strip") or role in edits.dtypes)

    def _list(self, parts: list[Part]) -> None:
        self._parts, self.controls = parts, {}
        replace_widgets(self._grid, ())
        for place, (role, title, size) in enumerate(parts):
            hint = "Drop a file to swap it" if size else "Drop a file to bake it in"
            made = FileBox(f"{title} from", hint), Choice(title), Choice(f"Type of {title}")
            self.controls[role] = Controls(*made)
            for control, edit in zip(made, (with_source, with_fate, with_dtype), strict=True):
                control.chosen.connect(partial(self._edit, edit, role))
            for across, widget in enumerate(
                (Label(title), Label(size or "absent", "small"), *made)
            ):
                self._grid.addWidget(widget, place, across)

    def _edit(
        self, edit: Callable[[Components, str, Any], Components], role: str, value: object
    ) -> None:
        self.session.edit(components=edit(self.session.recipe.components, role, value))
