"""Factors that pass through a small convolution, the Tucker core."""

from __future__ import annotations

from typing import NamedTuple

from ...geometry import Shape
from ..layer import Layer, Tensor
from ..update import Array, Context, Factors
from .kind import disagreeing


def through_core(context: Context, core: Tensor, down: Array) -> Array:
    """A core [m, n, kernel…] and a factor [n, in], as one factor [m, in·kernel]."""
    left, right = core.shape[:2]
    by_position = core.load(context).reshape(left, right, -1).swapaxes(1, 2).reshape(-1, right)
    product = context.matmul(by_position, down)
    return product.reshape(left, -1, down.shape[1]).swapaxes(1, 2).reshape(left, -1)


class Pair(NamedTuple):
    """The `_a` and `_b` of LoHa and LoKr. With a core, `_a` is stored as [rank, out]."""

    a: Tensor
    b: Tensor
    core: Tensor | None

    @staticmethod
    def of(layer: Layer, stem: str, core_slot: str = "") -> Pair:
        tensors = layer.tensors
        a, b, core = pair = Pair(tensors[f"{stem}_a"], tensors[f"{stem}_b"], tensors.get(core_slot))
        if len(a.shape) < 2 or len(b.shape) < 2:
            raise disagreeing(layer)
        inner = (a.shape[0], b.shape[0]) if core else (a.matrix_shape[1],)
        if inner != (core.shape[:2] if core else b.shape[:1]):
            raise disagreeing(layer)
        return pair

    @property
    def rank(self) -> int:
        return self.b.shape[0]

    @property
    def shape(self) -> Shape:
        if self.core:
            return (self.a.matrix_shape[1], self.b.matrix_shape[1], *self.core.shape[2:])
        return (self.a.shape[0], *self.b.shape[1:])

    def load(self, context: Context, scale: float = 1.0) -> Factors:
        a, b = self.a.matrix(context), self.b.matrix(context)
        if self.core:
            return Factors(a.T, through_core(context, self.core, b), scale)
        return Factors(a, b, scale)
