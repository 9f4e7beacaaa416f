"""The sweeps of `best`, which steer each element's rounding by the error that others have made.

With S the error times the stress of its row and of its column, and U and V the two sides'
directions, a sweep lowers ‖S‖² + weight·(‖SV‖² + ‖UᵀS‖²) + pull·⟨E, Δ⟩² ÷ ⟨Δ, Δ⟩. It
decides a block of elements at a time, so that the feedback is three small matrix products.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from ..rounding import RUN
from .floats import in_steps, load_values, step_at
from .nudges import aim, neighbour, run_size
from .product import ROWS, matrix_at, small_product
from .sensitivity import DIRECTIONS, Side
from .vectors import (
    aligned,
    ceil,
    f32,
    floor,
    fma,
    inlined,
    lane_numbers,
    least,
    load,
    most,
    prefetch,
    store,
    total,
    where,
    zeros,
)

_HEIGHT = 2 * ROWS
"""A block is so many rows of one run."""
_PADDED = 32
"""`DIRECTIONS`, in whole registers."""
_set_runs, _add_to_runs = small_product(RUN, False), small_product(RUN, True)
_add_to_directions = small_product(_PADDED, True)


class Cell(NamedTuple):
    """Flat arrays, `row` elements to a row. Values are whole steps of `grid`, times their `units`
    if any, within `bounds`. Those beyond `reach` are left for the encoder to clip."""

    base: np.ndarray
    base_grid: Any
    update: np.ndarray
    row: int
    grid: Any
    bounds: tuple[float, float]
    reach: float
    counter: int


class Aims(NamedTuple):
    weight: float
    pull: float
    update_squared: float


class Lines(NamedTuple):
    """What rows and columns bring to a sweep and carry from block to block, padded with zeros.

    `by_row` is [SV, U] and `by_run` is [V; UᵀS] for each run of columns. `turned` is each run's V
    transposed.
    """

    row_stress: np.ndarray
    column_stress: np.ndarray
    by_row: np.ndarray
    by_run: np.ndarray
    turned: np.ndarray


def lines_of(rows: Side, columns: Side, new: Any) -> Lines:
    """`new` makes a float32 array of zeros, given its shape."""
    height, width, rank = rows.stress.size, columns.stress.size, DIRECTIONS
    tall, runs = height + -height % _HEIGHT, -(-width // RUN)
    shapes = [(tall,), (runs * RUN,), (tall, _PADDED + rank), (runs, 2 * rank, RUN)]
    lines = Lines(*map(new, (*shapes, (runs * RUN, _PADDED))))
    lines.row_stress[:height], lines.column_stress[:width] = rows.stress, columns.stress
    lines.by_row[:height, _PADDED:][:, : len(rows.directions)] = rows.directions.T
    lines.turned[:width, : len(columns.directions)] = columns.directions.T
    lines.by_run[:, :rank] = lines.turned[:, :rank].reshape(runs, RUN, rank).transpose(0, 2, 1)
    return lines


@njit(nogil=True, cache=True)
def add_finite(base: np.ndarray, grid: Any, update: np.ndarray, out: np.ndarray) -> float:
    """out = base + update, or 0 where that is not finite. Returns ⟨Δ, Δ⟩."""
    squared = 0.0
    for at in range(0, base.size, RUN):
        delta = load(update, at)
        exact = load_values(base, at, grid) + delta
        store(out, at, where(abs(exact) < np.inf, exact, 0))
        squared += total(delta * delta)
    return squared


@inlined
def _damped(weight: float, share: float) -> Any:
    """A block's elements all answer the same error, and together they must not overshoot it."""
    return f32(weight / (1 + weight * share))


@inlined
def _choices(cell: Cell, units: Any, each: Any, at: int, delta: Any) -> Any:
    """The errors of a calibrated pass, what the other neighbours would add to them, and how much
    each would resist that, as half a squared error."""
    exact, move, unit = load_values(cell.base, at, cell.base_grid) + delta, delta, zeros() + 1
    if units is not None:
        unit = load(units, at)
        inverse = where(unit != 0, 1 / unit, 0)
        exact, move = exact * inverse, delta * inverse
    held = least(most(exact, cell.bounds[0]), cell.bounds[1])
    place, step = in_steps(held, held, cell.grid), step_at(held, cell.grid) * unit
    size = run_size(total(delta * delta), total(abs(delta * step)))
    target = aim(place, in_steps(move, held, cell.grid), size, each, cell.counter + at)
    chosen, middle = neighbour(place, target), (floor(place) + ceil(place)) * 0.5
    is_sane = abs(exact) <= cell.reach
    error = where(is_sane, fma(chosen - place, step, (held - exact) * unit), 0)
    swap = where(is_sane & (delta != 0), (middle - chosen) * (step + step), 0)
    return error, swap, abs(target - middle) * swap * swap


@njit(nogil=True, cache=True, error_model="numpy")
def sweep(
    cell: Cell,
    units: np.ndarray | None,
    each: tuple[float, float, float],
    lines: Lines,
    aims: Aims,
    along: float,
    earlier: np.ndarray,
    moves: np.ndarray,
) -> tuple[float, float]:
    """Write into `moves` how far each element goes from its base. Returns ⟨E, Δ⟩ and ‖E‖².

    `each` is the gain, dither and ease of a `Pass`. `lines` and `along` hold the errors of the
    `earlier` moves, which at first are the update itself.
    """
    update, columns, rank = cell.update, cell.row, DIRECTIONS
    row_stress, column_stress, by_row, by_run, turned = lines
    rows = update.size // columns
    across, down = _damped(aims.weight, RUN / columns), _damped(aims.weight, _HEIGHT / rows)
    pull, inherited = _damped(aims.pull, _HEIGHT * RUN / update.size) / aims.update_squared, along
    own_by_column, own_by_row = aligned(len(turned)), aligned(_HEIGHT)
    for column in range(columns):
        for k in range(rank):
            own_by_column[column] += across * turned[column, k] ** 2
    block = aligned(_HEIGHT * RUN).reshape(_HEIGHT, RUN)
    left = np.empty((_HEIGHT, 2 * rank), np.float32)
    down_lines = np.empty((rank, _HEIGHT), np.float32)
    squared = 0.0
    for top in range(0, rows, _HEIGHT):
        height = min(_HEIGHT, rows - top)
        own_by_row[:] = 0
        for i in range(_HEIGHT):
            for k in range(rank):
                down_lines[k, i] = line = by_row[top + i, _PADDED + k]
                left[i, rank + k] = down * line
                own_by_row[i] += down * line * line
        for first in range(0, columns, RUN):
            run = first // RUN * 2 * rank
            for i in range(_HEIGHT):
                for k in range(rank):
                    left[i, k] = across * by_row[top + i, k]
            # The block holds its elements' slopes, and then the changes in their errors.
            held = matrix_at(block, 0, 0)
            _set_runs(matrix_at(left, 0, 0), matrix_at(by_run, run, 0), held, _HEIGHT, 2 * rank)
            alongs = errors = zeros()
            is_inside = lane_numbers() < columns - first
            # What earlier sweeps lost is made up evenly, or the first rows would get all of it.
            tug = f32(pull * (along - inherited * (1 - (top + height * first / columns) / rows)))
            for i in range(height):
                at = (top + i) * columns + first
                prefetch(cell.base, at + RUN)
                prefetch(update, at + RUN)
                prefetch(moves, at + RUN)
                delta = where(is_inside, load(update, at), 0)
                error, swap, cost = _choices(cell, units, each, at, delta)
                before = load(earlier, at)
                past = where(is_inside, before - delta, 0)
                stress = load(column_stress, first) * row_stress[top + i]
                own = (load(own_by_column, first) + own_by_row[i]) * stress * stress
                halfway = fma(swap, 0.5, error - past)
                slope = fma(halfway, own, fma(load(block, i * RUN), stress, delta * tug))
                is_worth = fma(swap, slope, cost * stress * stress) < 0
                error = where(is_inside, where(is_worth, error + swap, error), 0)
                store(moves, at, where(is_inside, delta + error, load(moves, at)))
                store(block, i * RUN, (error - past) * stress)
                alongs, errors = fma(error - past, delta, alongs), fma(error, error, errors)
            along, squared = along + total(alongs), squared + total(errors)
            _add_to_runs(
                matrix_at(down_lines, 0, 0), held, matrix_at(by_run, run + rank, 0), rank, height
            )
            _add_to_directions(
                held, matrix_at(turned, first, 0), matrix_at(by_row, top, 0), _HEIGHT, RUN
            )
    return along, squared
