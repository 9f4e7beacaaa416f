"""`best` rounding: moving the rounding error out of the directions that the adapter uses.

A layer's output suffers most from error along the inputs that an adapter listens to and the outputs
that it writes. So from the calibrated result, elements swap to their other neighbour wherever that
takes more error out of the update's row and column spaces than it adds elsewhere.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..dtypes import DType
from .cpu import feedback, product
from .cpu.lane import KERNEL_GRIDS
from .lane import Codes, Lane
from .rounding import TOLERANCE, Tally

if TYPE_CHECKING:
    from .grids import Grid

# Small weights go first, so that the cheapest swaps are the ones made.
_WEIGHTS = (2.0, 8.0)
_PULL = 300
_MAX_RANK = 16
_LINES_PER_DIRECTION = 8
_SAMPLED_LINES = 32
_VECTOR = 32
_FAINT = 1e-6


def shape_error(
    lane: Lane, base: Codes, update: np.ndarray, grid: Grid, out: np.ndarray, row: int, start: Tally
) -> Tally | None:
    """Improve the codes in `out`, whose tally is `start`. None means that it made them worse."""
    if out.size % row or not start.error_squared or not 0 < start.update_squared < np.inf:
        return start
    shape = (out.size // row, row)
    errors, swaps, slopes = (
        lane.buffer(slot, 4 * out.size).view(np.float32) for slot in ("errors", "swaps", "slopes")
    )
    turns = lane.buffer("turns", out.size).view(np.int8)
    if grid.dtype is DType.I8:
        assert grid.steps is not None
        known = (base.array, update, out.view(np.int8), grid.steps, grid.bounds)
        feedback.level_choices(*known, errors, swaps, turns)
    else:
        grids = (KERNEL_GRIDS[base.dtype], update, out, KERNEL_GRIDS[grid.dtype], grid.steps)
        feedback.float_choices(base.array, *grids, errors, swaps, turns)
    errors, swaps, turns, update, slopes = (
        each.reshape(shape) for each in (errors, swaps, turns, update, slopes)
    )
    codes = out.view(f"uint{8 * out.itemsize}").reshape(shape)

    # After ReLU or GELU, inputs have a mean that is not zero.
    inputs, outputs = _directions(update, with_mean=True), _directions(update.T, with_mean=False)
    rank = len(inputs)
    others = slice(rank, rank + len(outputs))
    width = max(_VECTOR, others.stop + -others.stop % _VECTOR)
    by_row, by_column = (np.zeros((length, width), np.float32) for length in shape)
    by_row[:, :rank], by_row[:, others] = _times(lane, errors, inputs.T), outputs.T
    by_column[:, :rank], by_column[:, others] = inputs.T, _times(lane, outputs, errors).T
    along, _ = feedback.sums(errors, update)
    for weight in _WEIGHTS:
        _times(lane, by_row, by_column.T, slopes)
        pull = _PULL * weight / start.update_squared
        arrays = (errors, swaps, turns, codes, update, slopes, by_row, by_column)
        along = feedback.sweep(*arrays, rank, weight, along, pull)
    along, squared = feedback.sums(errors, update)
    shaped = start._replace(error_along=along, error_squared=squared)
    return shaped if abs(shaped.kept - 1) <= max(TOLERANCE, abs(start.kept - 1)) else None


def _directions(matrix: np.ndarray, *, with_mean: bool) -> np.ndarray:
    """Orthonormal rows that span most of the matrix's, from a sample of them."""
    count = min(len(matrix), _SAMPLED_LINES)
    sample = np.ones((with_mean + count, matrix.shape[1]), np.float32)
    lines = matrix[np.arange(count) * len(matrix) // count]
    np.divide(lines, abs(lines).max() or 1, out=sample[with_mean:])
    # With few elements for each direction, clearing them would add more error than it saves.
    most = min(_MAX_RANK, matrix.shape[1] // _LINES_PER_DIRECTION)
    return sample[: feedback.orthonormalise(sample, most, _FAINT)]


def _times(
    lane: Lane, left: np.ndarray, right: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    """left @ right on the host, the same at any thread count."""
    out = np.empty((len(left), right.shape[1]), np.float32) if out is None else out
    shape = (-(-right.shape[1] // product.PANEL), len(right), product.PANEL)
    panels = lane.buffer("panels", 4 * int(np.prod(shape))).view(np.float32).reshape(shape)
    product.pack(np.ascontiguousarray(right), panels, 0)
    product.multiply(np.ascontiguousarray(left, np.float32), panels, out)
    return out
