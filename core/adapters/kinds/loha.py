"""LoHa: the elementwise product of two low-rank matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...geometry import Shape
from ..layer import Layer, as_matrix
from ..update import Array, Context, Factors
from .kind import Change, Direct, Kind, Site, Size, box_for, disagreeing, forms
from .tucker import Pair


class _Product(NamedTuple):
    first: Factors
    second: Factors

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        out = self.first.delta(context, rows, columns)
        out *= self.second.delta(context, rows, columns)
        return out


@dataclass(frozen=True, slots=True)
class Hadamard(Direct):
    first: Pair
    second: Pair
    scale: float

    def prepare(self, context: Context, shape: Shape) -> _Product:
        return _Product(self.first.load(context, self.scale), self.second.load(context))


def _first(layer: Layer) -> Pair:
    return Pair.of(layer, "hada_w1", "hada_t1")


def _size(layer: Layer) -> Size:
    first = _first(layer)
    return Size(first.shape[0], first.shape[1], first.rank)


def _fit(layer: Layer, site: Site) -> list[Change]:
    first, second = _first(layer), Pair.of(layer, "hada_w2", "hada_t2")
    if as_matrix(first.shape) != as_matrix(second.shape):
        raise disagreeing(layer)
    operation = Hadamard(first, second, layer.scale(first.rank))
    return [Change(operation, box=box_for(first.shape, site), turned=site.transposed)]


LOHA = Kind(
    "LoHa", forms("hada_w1_a hada_w1_b hada_w2_a hada_w2_b", "| hada_t1 hada_t2"), _fit, _size
)
