"""LoKr: a Kronecker product, of which either side may be low-rank."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...geometry import Shape
from ..layer import Layer, Tensor, as_matrix
from ..update import Array, Context, Update
from .difference import Difference
from .kind import Change, Direct, Kind, Site, Size, box_for, disagreeing, forms
from .tiling import TILE, WholeRows, everything
from .tucker import Pair

Side = Tensor | Pair


class _Held(NamedTuple):
    values: Array

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        return self.values[rows, columns]


@dataclass(frozen=True, slots=True)
class Kronecker(Direct):
    outer: Side
    inner: Side
    scale: float

    def prepare(self, context: Context, shape: Shape) -> WholeRows:
        outer, inner = _rows_of(context, self.outer), _rows_of(context, self.inner)
        across = self.outer.shape[1]
        height, width = as_matrix(self.inner.shape)

        def compute(context: Context, rows: slice) -> Array:
            runs = list(_runs(rows, height))
            blocks = slice(runs[0][0], runs[-1][0] + 1)
            factors = outer.delta(context, blocks, everything(across)) * self.scale
            out = context.empty((rows.stop - rows.start, across, width))
            done = 0
            for factor, (_, run) in zip(factors, runs, strict=True):
                values = inner.delta(context, run, everything(width))
                target = out[done : done + len(values)]
                context.xp.multiply(factor[None, :, None], values[:, None, :], out=target)
                done += len(values)
            return out.reshape(done, -1)

        return WholeRows(across * width, compute)


def _rows_of(context: Context, side: Side) -> Update:
    """A small side is held. A large one is read or multiplied out for each tile."""
    source = side.load(context) if isinstance(side, Pair) else Difference(side)
    height, width = as_matrix(side.shape)
    if height * width > TILE:
        return source
    return _Held(source.delta(context, everything(height), everything(width)))


def _runs(rows: slice, height: int) -> Iterator[tuple[int, slice]]:
    """Each row of the outer side that these rows use, with the inner side's rows for it."""
    for block in range(rows.start // height, (rows.stop - 1) // height + 1):
        top = block * height
        yield block, slice(max(rows.start - top, 0), min(rows.stop - top, height))


def _sides(layer: Layer) -> tuple[Side, Side]:
    outer = layer.tensors.get("lokr_w1") or Pair.of(layer, "lokr_w1")
    inner = layer.tensors.get("lokr_w2") or Pair.of(layer, "lokr_w2", "lokr_t2")
    if len(outer.shape) != 2 or len(inner.shape) < 2:
        raise disagreeing(layer)
    return outer, inner


def _size(layer: Layer) -> Size:
    outer, inner = _sides(layer)
    rank = next((side.rank for side in (inner, outer) if isinstance(side, Pair)), 0)
    return Size(outer.shape[0] * inner.shape[0], outer.shape[1] * inner.shape[1], rank)


def _full_scale(layer: Layer) -> float:
    """With no low-rank side there is no rank to divide by, unless the trainer recorded one."""
    if "alpha" not in layer.numbers:
        rank = layer.config.get("r")
        return layer.scale(rank) if isinstance(rank, int) and rank > 0 else 1.0
    dim = layer.arguments.get("dim", "")
    if layer.trained_with("rs_lora") and dim.isdecimal() and len(dim) < 20 and int(dim):
        return layer.scale(int(dim))
    return 1.0


def _fit(layer: Layer, site: Site) -> list[Change]:
    outer, inner = _sides(layer)
    outputs, inputs, rank = _size(layer)
    operation = Kronecker(outer, inner, layer.scale(rank) if rank else _full_scale(layer))
    box = box_for((outputs, inputs, *inner.shape[2:]), site)
    return [Change(operation, box=box, turned=site.transposed)]


def _remark(layer: Layer) -> str | None:
    if not _size(layer).rank and _full_scale(layer) != 1:
        return "Its full LoKr layers are scaled as in training. ComfyUI does not scale them."
    return None


LOKR = Kind(
    "LoKr",
    forms(
        "lokr_w1 | lokr_w1_a lokr_w1_b",
        "lokr_w2 | lokr_w2_a lokr_w2_b | lokr_w2_a lokr_w2_b lokr_t2",
    ),
    _fit,
    _size,
    _remark,
)
