"""Other models, merged into the open one before the LoRAs apply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtWidgets import QFrame

from ....core.errors import RefusalError
from ....core.plan.block_presets import read_weights
from ....core.plan.model_edits import Merge, MergeEntry
from ..link import Link
from ..state.model_edits import METHODS, with_method, with_model
from ..state.session import Topic
from ..state.wording import plain_tip
from .controls import Choice, FileBox, NumberBox, RecipeLine, Tick
from .lazy import Page
from .parts import (
    STRETCH,
    Label,
    button,
    column,
    framed,
    replace_widgets,
    row,
    scrolled,
    styled,
    tab_through,
)


class MergeRow(QFrame):
    def __init__(
        self, path: Path, edit: Callable[..., object], remove: Callable[[], object]
    ) -> None:
        super().__init__()
        styled(self, role="card")
        self._edit = edit
        name = Label(path.name)
        name.setToolTip(plain_tip(str(path)))
        self.weight = NumberBox(f"Weight of {path.name}", placeholder="auto")
        self.blocks = RecipeLine(f"Block weights of {path.name}", "Block weights (optional)")
        self.remove = button("", remove, "link", "x", "Remove")
        layout = row(
            name,
            Label("Weight", tone="muted"),
            self.weight,
            self.blocks,
            self.remove,
            margins=(12, 6, 10, 6),
        )
        layout.setStretchFactor(name, 1)
        layout.setStretchFactor(self.blocks, 1)
        self.setLayout(layout)
        self.weight.edited.connect(lambda weight: edit(weight=weight))
        self.blocks.typed.connect(self._typed)

    def show_entry(self, entry: MergeEntry) -> None:
        self.weight.show_value(entry.weight)
        if self.blocks.show_value(str(entry.blocks)):
            styled(self.blocks, tone="").setToolTip("")

    def _typed(self, text: str) -> None:
        problem = ""
        try:
            self._edit(blocks=read_weights(text))
        except RefusalError as refusal:
            problem = str(refusal)
        styled(self.blocks, tone="error" if problem else "").setToolTip(plain_tip(problem))


class MergePanel(Page):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._draft = Merge()
        self.rows: list[MergeRow] = []
        self._paths: list[Path] = []
        self.method, self.about = Choice("Method"), Label(tone="muted")
        self.add = FileBox("A model to merge in", "Drop a model here to merge it in")
        self.base = FileBox("Base model", "The model that the differences are taken from")
        self.density = NumberBox("Density")
        self.density.setToolTip("The share of each difference that is kept")
        self.first = NumberBox("Weight of the open model", placeholder="auto")
        self.skip = Tick("Skip mismatches of shape")
        self._base = framed(row(Label("Base", tone="muted"), self.base))
        self._density = framed(row(Label("Density", tone="muted"), self.density))
        self._first = framed(row(Label("Open model's weight", tone="muted"), self.first))
        self._list = column(spacing=6)
        content = column(
            row(self.method, 4, self.about, STRETCH),
            self._list,
            self.add,
            self._base,
            row(self.skip, STRETCH, self._first, self._density),
            STRETCH,
            margins=(12, 10, 12, 10),
        )
        self.setLayout(column(scrolled(content)))
        self.method.chosen.connect(lambda method: self._set(with_method(self._merge, method)))
        self.add.chosen.connect(self._add)
        self.base.chosen.connect(lambda path: self._change(base=path))
        self.density.edited.connect(lambda density: self._change(density=density))
        self.first.edited.connect(lambda weight: self._change(first_weight=weight))
        self.skip.clicked.connect(lambda is_on: self._change(skip_mismatched=is_on))
        self.watch(self._refresh, Topic.RECIPE)

    @property
    def _merge(self) -> Merge:
        """Choices made before the first model is added wait in a draft."""
        return self.session.recipe.merge or self._draft

    def _set(self, merge: Merge) -> None:
        self._draft = replace(merge, models=())
        self.session.edit(merge=merge if merge.models else None)
        self._refresh()

    def _change(self, **changes: Any) -> None:
        self._set(replace(self._merge, **changes))

    def _add(self, path: Path | None) -> None:
        self.add.show_path(None)
        if path:
            self._set(with_model(self._merge, path))

    def _edit_model(self, position: int, **changes: Any) -> None:
        models = list(self._merge.models)
        models[position] = replace(models[position], **changes)
        self._change(models=tuple(models))

    def _remove(self, position: int) -> None:
        models = self._merge.models
        self._change(models=models[:position] + models[position + 1 :])

    def _refresh(self) -> None:
        merge = self._merge
        method = METHODS.get(merge.method, METHODS["sum"])
        self.method.offer(((name, each.title) for name, each in METHODS.items()), merge.method)
        self.about.setText(method.about)
        if (paths := [entry.path for entry in merge.models]) != self._paths:
            self._paths = paths
            self.rows = [
                MergeRow(path, partial(self._edit_model, n), partial(self._remove, n))
                for n, path in enumerate(paths)
            ]
            replace_widgets(self._list, self.rows)
            tab_through(self.method, self.rows)
        for shown, entry in zip(self.rows, merge.models, strict=True):
            shown.show_entry(entry)
        self.base.show_path(merge.base)
        self.density.show_value(merge.density)
        self.first.show_value(merge.first_weight)
        self.skip.setChecked(merge.skip_mismatched)
        self._base.setVisible(method.takes_base)
        self._density.setVisible(method.takes_density)
        self._first.setVisible(
            merge.first_weight is not None or bool(method.takes_density and merge.base)
        )
