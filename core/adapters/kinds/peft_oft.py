"""OFT and BOFT as peft and OneTrainer train them: blocks of columns are rotated."""

from __future__ import annotations

from dataclasses import dataclass
from math import isqrt, sqrt

import numpy as np

from ...geometry import Shape
from ..layer import Layer, Tensor, as_matrix
from ..peft_config import written_before
from ..update import Array, Context
from .butterfly import rotate_in_place
from .kind import (
    Change,
    Kind,
    MisfitError,
    OnWeight,
    Site,
    UnusableError,
    disagreeing,
    forms,
    logical_shape,
    not_in_comfyui,
)
from .oft import cayley, check_blocks, identity
from .tiling import WholeRows, copied, everything

_MOST_TERMS = 64


def _times_blocks(context: Context, weight: Array, blocks: Array) -> Array:
    """weight · blockdiag(blocks), for blocks that may be one shared by all."""
    out = context.empty(tuple(weight.shape))
    split = (len(weight), -1, blocks.shape[-1])
    target = out.reshape(split).swapaxes(0, 1)
    context.xp.matmul(weight.reshape(split).swapaxes(0, 1), blocks, out=target)
    return out


@dataclass(frozen=True, slots=True)
class ColumnRotation(OnWeight):
    """`series` is the coefficients of Q, Q², … in R − I, or None for the exact Cayley transform.
    `cap` limits each block's norm, unless it is 0."""

    triangles: Tensor
    size: int
    gain: float
    cap: float
    series: tuple[int, ...] | None
    is_table: bool

    def prepare(self, context: Context, shape: Shape) -> WholeRows:
        change = self._change(context)
        blocks = change if self.is_table else change.swapaxes(1, 2)
        columns = everything(as_matrix(shape)[1])
        return WholeRows(
            columns.stop,
            lambda context, rows: _times_blocks(context, context.weight(rows, columns), blocks),
        )

    def _change(self, context: Context) -> Array:
        values = self.triangles.load(context) * self.gain
        if self.cap:
            norms = (2 * (values * values).sum(1)) ** 0.5
            values *= (self.cap / norms.clip(self.cap, None))[:, None]
        upper = context.empty((len(values), self.size, self.size))
        upper[...] = 0
        rows, columns = map(context.asarray, np.triu_indices(self.size, 1))
        upper[:, rows, columns] = values
        skew = upper - upper.swapaxes(1, 2)
        one = identity(context, self.size)
        if self.series is None:
            return cayley(context, -skew) - one
        total = 0 * skew
        for coefficient in reversed(self.series):
            total = (total + coefficient * one) @ skew
        return total


@dataclass(frozen=True, slots=True)
class ColumnButterfly(OnWeight):
    blocks: Tensor
    scales: Tensor

    def prepare(self, context: Context, shape: Shape) -> WholeRows:
        blocks = self.blocks.load(context)
        rotations = cayley(context, (blocks.swapaxes(2, 3) - blocks) / 2)
        scales = self.scales.load(context).reshape(-1, 1)
        width = as_matrix(shape)[1]

        def compute(context: Context, rows: slice) -> Array:
            weight = context.weight(rows, everything(width))
            if len(rotations) == 1:
                out = _times_blocks(context, weight, rotations[0].swapaxes(1, 2))
            else:
                out = copied(weight)
                rotate_in_place(rotations, out.T)
            out *= scales[rows]
            out -= weight
            return out

        return WholeRows(width, compute)


def _series(layer: Layer) -> tuple[int, ...] | None:
    if not layer.config.get("use_cayley_neumann", True):
        return None
    terms = layer.config.get("num_cayley_neumann_terms", 5)
    if not isinstance(terms, int) or terms > _MOST_TERMS:
        raise UnusableError(f"num_cayley_neumann_terms is {terms!r}; the limit is {_MOST_TERMS}")
    if terms < 3 or written_before(layer.config, 18):
        return (2,) * (terms - 1)
    return (*(2,) * max(2, terms - 2), 1)


def _check_inputs(inputs: int, site: Site, shared_block: bool = False) -> None:
    shape = logical_shape(site)
    width = as_matrix(shape)[1]
    if width % inputs if shared_block else width != inputs:
        raise MisfitError(f"it rotates {inputs} inputs, and this weight is {list(shape)}")


def _fit_oft(layer: Layer, site: Site) -> list[Change]:
    is_table = "oft_embedding_R" in layer.tensors
    triangles = layer.tensors["oft_embedding_R" if is_table else "oft_R"]
    count, length = triangles.matrix_shape
    size = (1 + isqrt(1 + 8 * length)) // 2
    if len(triangles.shape) != 2 or size * (size - 1) != 2 * length:
        raise disagreeing(layer)
    _check_inputs(count * size, site, count == 1 and bool(layer.config.get("block_share", True)))
    gain = 1 / (2 * sqrt(size - 1)) if layer.numbers.get("scaled_oft") else 1.0
    limit = layer.config.get("eps") if layer.config.get("coft") else 0
    if not isinstance(limit, int | float) or not 0 <= limit < 1e30:
        raise UnusableError(f"its eps is {limit!r}, which is not a usable number")
    operation = ColumnRotation(triangles, size, gain, limit / sqrt(count), _series(layer), is_table)
    return [Change(operation, turned=site.transposed)]


def _fit_boft(layer: Layer, site: Site) -> list[Change]:
    blocks, scales = layer.tensors["boft_R"], layer.tensors["boft_s"]
    check_blocks(layer, blocks.shape)
    _check_inputs(blocks.shape[1] * blocks.shape[2], site)
    if (shape := logical_shape(site))[:1] != (scales.size,):
        raise MisfitError(f"it scales {scales.size} outputs, and this weight is {list(shape)}")
    return [Change(ColumnButterfly(blocks, scales), turned=site.transposed)]


OFT = Kind("OFT", forms("oft_R | oft_embedding_R", "| scaled_oft"), _fit_oft, remark=not_in_comfyui)
BOFT = Kind("BOFT", forms("boft_R boft_s"), _fit_boft, remark=not_in_comfyui)
