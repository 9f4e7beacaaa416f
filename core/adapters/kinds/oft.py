"""OFT and BOFT as LyCORIS and kohya train them: blocks of rows are rotated."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...geometry import Shape
from ..layer import Layer, Tensor, as_matrix
from ..update import Array, Context
from .kind import (
    Change,
    Kind,
    MisfitError,
    OnWeight,
    Site,
    Size,
    disagreeing,
    forms,
    logical_shape,
)
from .rotated_rows import RotatedRows
from .tiling import TILE, WholeRows, bands, everything


def identity(context: Context, size: int) -> Array:
    return context.asarray(np.eye(size, dtype=np.float32))


def cayley(context: Context, skew: Array) -> Array:
    """(I + Q)(I − Q)⁻¹ for each skew-symmetric Q."""
    one = identity(context, skew.shape[-1])
    return one + context.xp.linalg.solve(one - skew, 2 * skew)


def check_blocks(layer: Layer, shape: Shape) -> None:
    """For [stages, blocks, b, b]. Later stages pair half blocks, ever further apart."""
    if len(shape) != 4 or shape[2] != shape[3]:
        raise disagreeing(layer)
    stages, blocks, size, _ = shape
    if stages > 1 and (size % 2 or stages > 32 or blocks % (1 << stages - 1)):
        raise disagreeing(layer)


@dataclass(frozen=True, slots=True)
class RowRotation(OnWeight):
    """`cap` limits the norm of all the blocks together, unless it is 0."""

    blocks: Tensor
    rescale: Tensor | None
    cap: float

    def prepare(self, context: Context, shape: Shape) -> WholeRows:
        width = as_matrix(shape)[1]
        rotated = RotatedRows(self._rotations(context), width)
        rescale = self.rescale.load(context).reshape(-1, 1) if self.rescale else None

        def compute(context: Context, rows: slice) -> Array:
            out = rotated.rows(context, rows)
            if rescale is not None:
                out *= rescale[rows]
            out -= context.weight(rows, everything(width))
            return out

        return WholeRows(width, compute)

    def _rotations(self, context: Context) -> Array:
        """They take the blocks' place a few at a time, as a solve needs several times the room."""
        values = self.blocks.load(context)
        size, is_butterfly = values.shape[-1], len(values.shape) == 4
        blocks = values.reshape(-1, size, size)
        batches = [blocks[some] for some in bands(everything(len(blocks)), size**2, TILE // 4)]
        squares = 0.0
        for batch in batches:
            batch[...] = batch - batch.swapaxes(1, 2)
            squares += float((batch * batch).sum())
        if 0 < self.cap < (norm := squares**0.5 + 1e-8):
            blocks *= self.cap / norm
        # BOFT's blocks take rows from their two halves in turn, and OFT applies the transpose.
        order = context.asarray(np.r_[0:size:2, 1:size:2])
        for skew in batches:
            skew[...] = cayley(context, skew[:, order][:, :, order] if is_butterfly else -skew)
        return values if is_butterfly else values[None]


def _size(layer: Layer) -> Size:
    shape = layer.tensors["oft_blocks"].shape
    return Size(shape[-3] * shape[-1]) if len(shape) > 2 else Size()


def _fit(layer: Layer, site: Site) -> list[Change]:
    blocks, rescale = layer.tensors["oft_blocks"], layer.tensors.get("rescale")
    check_blocks(layer, (1, *blocks.shape) if len(blocks.shape) == 3 else blocks.shape)
    outputs, shape = _size(layer).outputs, logical_shape(site)
    if rescale and rescale.size != outputs:
        raise disagreeing(layer)
    if shape[:1] != (outputs,):
        raise MisfitError(f"it rotates {outputs} outputs, and this weight is {list(shape)}")
    cap = layer.numbers.get("alpha", 0.0) * outputs
    return [Change(RowRotation(blocks, rescale, cap), turned=site.transposed)]


def _remark(_: Layer) -> str:
    return "Its rotations are applied as in training. ComfyUI limits and scales them differently."


OFT = Kind("OFT", forms("oft_blocks", "| rescale"), _fit, _size, _remark)
