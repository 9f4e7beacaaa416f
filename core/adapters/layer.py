"""One module's share of an adapter: its tensors by the part they play, and its settings."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod, sqrt
from typing import Any, NamedTuple

from ..geometry import Shape
from ..storage import Stored
from .dialects import Address
from .update import Array, Context


class Tensor(NamedTuple):
    key: str
    stored: Stored

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def size(self) -> int:
        return prod(self.stored.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return as_matrix(self.stored.shape)

    def load(self, context: Context) -> Array:
        return context.load(self.key, self.stored)

    def matrix(self, context: Context, rows: slice | None = None) -> Array:
        """These rows of it, flattened after axis 0."""
        key, stored = self
        values = context.load(key, stored, rows if stored.shape else None)
        return values if len(stored.shape) == 2 else values.reshape(-1, self.matrix_shape[1])


class Layer(NamedTuple):
    """`numbers` holds the one-element tensors, such as alpha, already read. `config` is peft's
    configuration for this module and `arguments` are the trainer's, from the file's metadata.

    `strangers` are keys under its name that mean nothing to us. peft names a LoRA on a bare
    parameter after the parameter's module, so `parameters` is the layer as each one it may mean.
    """

    name: str
    address: Address
    tensors: Mapping[str, Tensor]
    numbers: Mapping[str, float]
    config: Mapping[str, Any]
    arguments: Mapping[str, str]
    strangers: tuple[str, ...] = ()
    parameters: tuple[Layer, ...] = ()
    is_parameter: bool = False

    @property
    def alpha(self) -> float | None:
        return self.numbers.get("alpha", self.config.get("lora_alpha"))

    @property
    def says_transposed(self) -> bool:
        """Whether peft's configuration has its weight stored as [in, out]."""
        is_table = "lora_embedding_A" in self.tensors or "lm_head" in self.name
        return bool(self.config.get("fan_in_fan_out")) and not is_table

    def scale(self, rank: int) -> float:
        if "alpha" in self.numbers:
            return self.numbers["alpha"] / rank
        alpha = self.config.get("lora_alpha")
        if alpha is None:
            return 1.0
        return alpha / (sqrt(rank) if self.config.get("use_rslora") else rank)

    def trained_with(self, argument: str) -> bool:
        return self.arguments.get(argument, "").lower() == "true"


def as_matrix(shape: Shape) -> tuple[int, int]:
    return (shape[0], prod(shape[1:])) if shape else (1, 1)
