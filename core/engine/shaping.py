"""`best` rounding: keeping the update line by line, with the error where a layer feels it least.

Each element takes one of the two neighbours of its exact value. Gains make every row and every
column keep its share of the update. Then elements swap wherever that takes more error out of the
sensitive directions than it adds elsewhere.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..dtypes import DType
from .cpu import feedback
from .cpu.balance import balance
from .cpu.choices import Choices, among_floats, among_levels
from .cpu.lane import KERNEL_GRIDS, CpuLane
from .cpu.sensitivity import Side, guess_sides
from .cpu.transpose import copy_turned
from .lane import Codes, Lane
from .rounding import TOLERANCE, Pass, Tally

if TYPE_CHECKING:
    from .grids import Grid

# Small weights go first, so that the cheapest swaps are the ones made.
_WEIGHTS = (0.3, 1.0)
_PULL = 300
_SHORTEST_LINE = 8


def round_best(
    lane: Lane, base: Codes, update: np.ndarray, grid: Grid, out: np.ndarray, counter: int, row: int
) -> Tally | None:
    """None means that the cell is too small or too odd for this, and `out` is still to write."""
    if out.size % row or min(row, out.size // row) < _SHORTEST_LINE:
        return None
    nearest = grid.round(base, update, out, Pass(), counter)
    if not nearest.error_squared or not 0 < nearest.update_squared < np.inf:
        return nearest
    errors, swaps, costs, spare = (
        lane.buffer(slot, 4 * out.size).view(np.float32)
        for slot in ("errors", "swaps", "costs", "spare")
    )
    turns = lane.buffer("turns", out.size).view(np.int8)
    flat = Choices(out.view(f"uint{8 * out.itemsize}"), update, errors, swaps, turns)
    if grid.dtype is DType.I8:
        assert grid.steps is not None
        among_levels(base.array, grid.steps, grid.bounds, flat, spare)
    else:
        grids = (KERNEL_GRIDS[base.dtype], KERNEL_GRIDS[grid.dtype])
        among_floats(base.array, *grids, grid.steps, flat, spare)
    choices = Choices(*(each.reshape(-1, row) for each in flat))
    costs, spare = costs.reshape(-1, row), spare.reshape(-1, row)

    with np.errstate(all="ignore"):  # lines may be all zeros
        sides = guess_sides(spare, choices.update)
        balance(choices, nearest, grid.dtype is DType.I8, counter, costs, spare)
    _clear(CpuLane(lane.ledger), choices, costs, sides, nearest.update_squared)
    along, squared = feedback.sums(choices.errors, choices.update)
    shaped = nearest._replace(error_along=along, error_squared=squared)
    return shaped if abs(shaped.kept - 1) <= TOLERANCE else None


def _clear(
    host: CpuLane, choices: Choices, costs: np.ndarray, sides: tuple[Side, Side], squared: float
) -> None:
    """Take error out of the sides' directions. `squared` is ⟨Δ, Δ⟩."""
    rows, columns = sides
    across = host.matmul(choices.errors, _turned(columns.directions * columns.stress))
    down = host.matmul(rows.directions * rows.stress, choices.errors)
    by_row = _turned(np.vstack([_turned(across) * rows.stress, rows.directions]))
    by_column = _turned(np.vstack([columns.directions, down * columns.stress]))
    along, _ = feedback.sums(choices.errors, choices.update)
    for weight in _WEIGHTS:
        slopes = host.matmul(by_row, _turned(by_column))
        lines = ((rows.stress, columns.stress), by_row, by_column)
        along = feedback.sweep(choices, costs, slopes, *lines, weight, along, _PULL / squared)


def _turned(matrix: np.ndarray) -> np.ndarray:
    out = np.empty(matrix.shape[::-1], np.float32)
    copy_turned(out, matrix.T)
    return out
