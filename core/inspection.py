"""What a file is, from its header."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from math import prod
from os import PathLike

import msgspec

from .adapters import COMPONENT_TITLES, adapter_from, is_adapter
from .families import Model
from .geometry import Shape
from .plan.match import adapter_family
from .storage import open_checkpoint, storage_label


@dataclass(frozen=True, slots=True)
class TensorSummary:
    shape: Shape
    dtype: str


@dataclass(frozen=True, slots=True)
class Inspection:
    """`type` is "model" or "adapter". The fields from `dialect` on describe adapters."""

    name: str
    type: str
    size: int
    parameters: int
    dtypes: dict[str, int]
    metadata: dict[str, str]
    tensors: dict[str, TensorSummary]
    family: str | None = None
    components: tuple[str, ...] = ()
    layout: str | None = None
    dialect: str | None = None
    layers: int = 0
    kinds: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    trigger_words: tuple[str, ...] = ()
    training: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self))


def inspect(location: str | PathLike[str]) -> Inspection:
    checkpoint = open_checkpoint(location)
    tensors = {k: TensorSummary(t.shape, storage_label(t)) for k, t in checkpoint.tensors.items()}
    found = Inspection(
        name=checkpoint.name,
        type="adapter" if is_adapter(checkpoint) else "model",
        size=sum(file.size for file in checkpoint.files),
        parameters=sum(prod(tensor.shape) for tensor in tensors.values()),
        dtypes=dict(Counter(tensor.dtype for tensor in tensors.values()).most_common()),
        metadata=dict(checkpoint.metadata),
        tensors=tensors,
    )
    if found.type == "model":
        model = Model.of(checkpoint)
        known = [component for component in model.components if component.family]
        titles = tuple(component.title for component in known)
        layout = known[0].layout if known else None
        return replace(found, family=model.title, components=titles, layout=layout)
    adapter = adapter_from(checkpoint)
    return replace(
        found,
        family=adapter_family(adapter),
        components=tuple(COMPONENT_TITLES.get(role, role) for role in adapter.components),
        dialect=adapter.dialect,
        layers=len(adapter.layers),
        kinds=adapter.kinds,
        ranks=adapter.ranks,
        trigger_words=adapter.trigger_words,
        training=dict(adapter.training),
    )
