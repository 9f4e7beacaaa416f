"""`best` rounding: the error goes where a layer should feel it least.

Each element takes one of the two neighbours of its exact value. It leans as in calibrated rounding,
and goes the other way where that takes more error out of the sensitive directions than it adds.
"""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

import numpy as np

from ..dtypes import GRIDS, DType
from .cpu.feedback import Aims, Cell, add_finite, lines_of, sweep
from .cpu.lane import KERNEL_GRIDS, CpuLane
from .cpu.sensitivity import guess_sides
from .lane import Codes, Lane
from .rounding import TOLERANCE, Pass, Tally, rough_pass

if TYPE_CHECKING:
    from .grids import Grid

_EASE = 20
"""Times `auto`'s. The feedback takes out much of the bias that dither is there to prevent."""
_PUSH = 0.85
"""The share of the calibrated push that is used. The feedback finds better places for the rest."""
_PULLS = (15.0, 100.0, 300.0, 300.0)
"""One for each sweep. Those after the second are made only if the update is not yet kept."""
_SHORTEST_LINE = 8
_WHOLE_NUMBERS = (7, 7, 0.0, 0, False)
"""The float grid whose step is 1 up to 256."""


def round_best(
    lane: Lane, base: Codes, update: np.ndarray, grid: Grid, out: np.ndarray, counter: int, row: int
) -> Tally | None:
    """None means that the cell is too small or too odd for this, and `out` is still to write."""
    if out.size % row or min(row, out.size // row) < _SHORTEST_LINE:
        return None
    cell = _cell(base, update, grid, counter, row)
    moves = lane.buffer("moves", 4 * out.size).view(np.float32)
    squared = add_finite(cell.base, cell.base_grid, update, moves)
    if not 0 < squared < inf:
        return None
    with np.errstate(all="ignore"):  # lines may be all zeros
        sides = guess_sides(moves.reshape(-1, row), update.reshape(-1, row))
    lines = lines_of(*sides, CpuLane(lane.ledger).zeros)

    def kernel(each: Pass) -> Tally:
        return grid.round(base, update, out, each, counter)

    lean, nearest = rough_pass(kernel, out.size, _EASE * grid.ease)
    each = (1 + _PUSH * (lean.gain - 1), lean.dither, lean.ease)
    # The more nearest loses, the more of the error in these directions is bias, which adds up.
    weight = 3 + 24 * min(1.0, max(0.0, 1 - nearest.kept)) ** 2
    along, earlier = 0.0, update
    for index, pull in enumerate(_PULLS):
        aims = Aims(weight, pull, squared)
        along, error = sweep(cell, grid.steps, each, lines, aims, along, earlier, moves)
        earlier = moves
        if index and abs(along) <= TOLERANCE * squared:
            clipped = grid.round(base, moves, out, Pass(), counter).clipped
            return Tally(along, squared, error, clipped)
    return None


def _cell(base: Codes, update: np.ndarray, grid: Grid, counter: int, row: int) -> Cell:
    if grid.dtype is DType.I8:
        steps, (low, high), reach = _WHOLE_NUMBERS, grid.bounds, inf
    else:
        steps = KERNEL_GRIDS[grid.dtype]
        low, high, reach = -steps[2], steps[2], GRIDS[grid.dtype].reach
    bounds = (float(low), float(high))
    return Cell(
        base.array, KERNEL_GRIDS[base.dtype], update, row, steps, bounds, float(reach), counter
    )
