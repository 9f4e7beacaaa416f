"""A checkpoint with its components recognised."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import get_args

from ..geometry import Shape
from ..storage import Checkpoint, WeightSet, open_checkpoint
from ..storage.codecs.foreign import refuse_stray_scales
from .catalog import all_families
from .component import Component
from .family import DIFFUSERS, NATIVE, Role
from .recognition import recognise

_ROLES = get_args(Role)
_MATRIX = re.compile(r"(^|[._])weight$|\.experts\.\w+_proj$")
_NORM_OR_EMBEDDING = re.compile(r"(norm\w*|embed\w*|_emb|attention_bias)\.weight$", re.IGNORECASE)
# With no family to say where the blocks are, the usual names of input layers, heads and routers.
_USUALLY_SENSITIVE = re.compile(
    r"embed|(^|\.)(wte|wpe|shared|\w*head|output|classifier|score|final_layer\..*"
    r"|router|(mlp|\w*moe)\.gate)\.weight$"
)


def open_model(location: str | PathLike[str]) -> Model:
    """A model whose weights can be taken as numbers."""
    checkpoint = open_checkpoint(location)
    refuse_stray_scales(checkpoint.tensors, checkpoint.path)
    return Model.of(checkpoint)


def _is_diffusers_folder(weights: WeightSet | None) -> bool:
    return weights is not None and "_class_name" in (weights.config or ())


@dataclass(frozen=True, eq=False)
class Model:
    """The main component comes first, and the keys of no known family last."""

    checkpoint: Checkpoint
    components: tuple[Component, ...]

    @staticmethod
    def of(checkpoint: Checkpoint) -> Model:
        found, others = recognise(checkpoint.tensors, all_families())
        has_denoiser = any(sighting.family.role == "denoiser" for sighting in found)
        components = []
        for (family, layout, prefix), keys in found.items():
            is_encoder = has_denoiser or prefix.startswith("text_encoder")
            role = "text" if family.role == "language" and is_encoder else family.role
            if _is_diffusers_folder(checkpoint.set_of(prefix)) and family.has_diffusers_names:
                layout = DIFFUSERS
            components.append(Component(checkpoint, role, family, layout, prefix, tuple(keys)))
        components.sort(key=lambda each: (_ROLES.index(each.role), each.prefix))
        if others or not components:
            rest = Component(checkpoint, "other", None, NATIVE, "", tuple(others))
            components.append(rest)
        return Model(checkpoint, tuple(components))

    @property
    def title(self) -> str | None:
        main = self.components[0]
        return main.title if main.family else None

    def component_of(self, key: str) -> Component:
        return self._owners[key]

    def is_sensitive(self, name: str, shape: Shape) -> bool:
        """Whether the tensor stays wide when the model is narrowed to fp8 or quantised."""
        if len(shape) < 2 or _NORM_OR_EMBEDDING.search(name) or not _MATRIX.search(name):
            return True
        component = self._owners.get(name)
        if component is None or component.family is None:
            return bool(_USUALLY_SENSITIVE.search(name))
        return component.is_sensitive(name)

    @cached_property
    def _owners(self) -> dict[str, Component]:
        return {key: component for component in self.components for key in component.keys}
