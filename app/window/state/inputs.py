"""The files that a recipe names, opened off the interface's thread."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from ....core.adapters import Adapter, adapter_from, is_adapter
from ....core.errors import RefusalError
from ....core.families import Model
from ....core.plan.components import edit_components
from ....core.plan.document import Document
from ....core.plan.embedded import embedded_document
from ....core.plan.mapping import read_program
from ....core.plan.match import Match, adapter_family, match_adapter
from ....core.plan.model_edits import Components, Merge
from ....core.plan.recipe import AoaSource, Recipe
from ....core.recipes import Baked, baked_in
from ....core.storage import Checkpoint, InputFile, open_checkpoint
from .keys import KeyIndex
from .uses import Use, uses_of

PROGRAM_SUFFIX = ".aoa"


@dataclass(frozen=True, eq=False)
class OpenModel:
    model: Model
    family: str | None
    keys: KeyIndex
    made_by: Document | None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.model.checkpoint


@dataclass(frozen=True, eq=False)
class OpenLora:
    """`match` is None until there is a model. `baked` are the times it was fused into that one."""

    adapter: Adapter
    family: str | None
    match: Match | None = None
    baked: tuple[Baked, ...] = ()

    @property
    def checkpoint(self) -> Checkpoint:
        return self.adapter.checkpoint


@dataclass(frozen=True)
class Inputs:
    """`target` is the model with its components edited, which is what the LoRAs must fit.

    `merged` are the models of a merge, with None for one that cannot be opened."""

    model: OpenModel | None = None
    loras: Mapping[Use, OpenLora | RefusalError] = field(default_factory=dict)
    target: Model | None = None
    merged: tuple[Checkpoint | None, ...] = ()


class Files:
    """Remembers what it opened until the file changes."""

    def __init__(self) -> None:
        self._opened: dict[Path, OpenModel | OpenLora] = {}
        self._stamps: dict[Path, object] = {}
        self._refusals: dict[str, RefusalError] = {}
        self._edited: tuple[object, Model] | None = None
        self._matched = lru_cache(maxsize=32)(_matched)

    def recognise(self, path: Path) -> OpenModel | OpenLora | AoaSource | RefusalError:
        try:
            return read_program(path) if path.suffix.lower() == PROGRAM_SUFFIX else self._open(path)
        except RefusalError as refusal:
            return refusal

    def known(self, path: Path) -> OpenModel | OpenLora | None:
        """What it was when last opened. Any thread may ask, as this reads nothing."""
        return self._opened.get(path)

    def same(self, path: Path, lora: OpenLora) -> bool:
        known = self.known(path)
        return known is not None and known.checkpoint.files == lora.checkpoint.files

    def inputs(self, recipe: Recipe) -> Inputs:
        model = self._open(recipe.model) if recipe.model else None
        if isinstance(model, OpenLora):
            raise RefusalError("this is a LoRA, not a model", file=recipe.model)
        target = model and self._target(model.model, recipe.components)
        loras = {use: self._lora(entry.path, target) for use, entry in uses_of(recipe).items()}
        merge = recipe.merge or Merge()
        merged = self._checkpoints([merge.base, *(entry.path for entry in merge.models)])
        return Inputs(model, loras, target, merged)

    def _checkpoints(self, paths: Iterable[Path | None]) -> tuple[Checkpoint | None, ...]:
        found = map(self.recognise, filter(None, paths))
        return tuple(f.checkpoint if isinstance(f, OpenModel | OpenLora) else None for f in found)

    def _target(self, model: Model, edits: Components) -> Model:
        """Edits that cannot be made are left out here, and the plan refuses them."""
        subject = model, edits, self._checkpoints(edits.take.values())
        if (edited := self._edited) is None or edited[0] != subject:
            try:
                edited = self._edited = subject, edit_components(model, edits)[0]
            except RefusalError:
                return model
        return edited[1]

    def _lora(self, path: Path, model: Model | None) -> OpenLora | RefusalError:
        try:
            lora = self._open(path)
            if isinstance(lora, OpenModel):
                raise RefusalError("this is a model, not a LoRA", file=path)
            return self._matched(lora, model) if model else lora
        except RefusalError as refusal:
            # The same fault again is no change of the inputs.
            return self._refusals.setdefault(str(refusal), refusal).with_traceback(None)

    def _open(self, path: Path) -> OpenModel | OpenLora:
        known = self._opened.get(path)
        with suppress(RefusalError):  # a file has gone, and opening says if that matters
            if known and self._stamps[path] == _stamp(known.checkpoint):
                return known
        checkpoint = open_checkpoint(path)
        stamp = _stamp(checkpoint) | {file.path: file for file in checkpoint.files}
        if is_adapter(checkpoint):
            adapter = adapter_from(checkpoint)
            # Reading these now keeps their cost off the interface's thread.
            _ = adapter.dialect, adapter.kinds, adapter.ranks, adapter.trigger_words
            opened = OpenLora(adapter, adapter_family(adapter))
        else:
            model, made_by = Model.of(checkpoint), None
            with suppress(RefusalError):  # a model is usable whatever its recipe says
                made_by = embedded_document(checkpoint)
            opened = OpenModel(model, model.title, KeyIndex(checkpoint.tensors), made_by)
        self._stamps[path], self._opened[path] = stamp, opened
        return opened


def _stamp(checkpoint: Checkpoint) -> dict[Path, InputFile]:
    """Its files as they are now. A model's folder is among them, as it may gain a file."""
    paths = checkpoint.paths
    if any(weights.stem for weights in checkpoint.sets):
        paths += {path.parent for path in paths}
    return {path: InputFile.at(path) for path in paths}


def _matched(lora: OpenLora, model: Model) -> OpenLora:
    match = match_adapter(model, lora.adapter)
    return OpenLora(
        lora.adapter, match.family_title, match, baked_in(model.checkpoint, lora.checkpoint)
    )
