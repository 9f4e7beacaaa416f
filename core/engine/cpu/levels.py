"""Kernels for grids with scales: spreading them, finding their range and rounding to integers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit

from ..rounding import CHUNK, RUN
from .floats import load_update, load_values
from .nudges import aim, neighbour, run_size
from .vectors import (
    add_product,
    f32,
    fma,
    greatest,
    lane_numbers,
    least,
    load,
    most,
    store,
    to_int,
    total,
    where,
    zeros,
)

_BATCH = 128
"""Groups fitted side by side, so that loops run along vectors."""


@njit(nogil=True, cache=True)
def spread(grid: np.ndarray, groups: Any, start: int, out: np.ndarray) -> None:
    """Each element's entry of `grid`, from the row-major position `start` on.

    The grid's first row is that of the first element.
    """
    _, columns, height, width = groups
    row, column = divmod(start, columns)
    top, done = row // height, 0
    while done < out.size:
        line, group = grid[row // height - top], column // width
        while column < columns and done < out.size:
            count = min(min((group + 1) * width, columns) - column, out.size - done)
            target, value = out[done : done + count], line[group]
            for i in range(count):
                target[i] = value
            done, column, group = done + count, column + count, group + 1
        row, column = row + 1, 0


@njit(nogil=True, cache=True)
def widen_range(
    base: np.ndarray,
    grid: Any,
    factor: float,
    update: np.ndarray | None,
    groups: Any,
    first_row: int,
    reach: np.ndarray,
) -> None:
    """Raise `reach[0]` and `reach[1]` to how far each group of factor·base + update goes below and
    above zero. They start at the group row of `first_row`. Only finite values count."""
    _, columns, height, width = groups
    for row in range(base.size // columns):
        band = (first_row + row) // height - first_row // height
        for group in range(reach.shape[2]):
            start = row * columns + group * width
            stop = min(start + width, (row + 1) * columns)
            below = above = zeros()
            for at in range(start, stop, RUN):
                values = load_values(base, at, grid) * factor + load_update(update, at)
                values = where((abs(values) < np.inf) & (lane_numbers() < stop - at), values, 0)
                below, above = most(-values, below), most(values, above)
            reach[0, band, group] = max(reach[0, band, group], greatest(below))
            reach[1, band, group] = max(reach[1, band, group], greatest(above))


@njit(nogil=True, cache=True, error_model="numpy")
def round_to_levels(
    base: np.ndarray,
    update: np.ndarray | None,
    steps: np.ndarray,
    bounds: tuple[int, int],
    out: np.ndarray,
    gain: float,
    dither: float,
    ease: float,
    counter: int,
    chunks: tuple[int, int],
) -> Any:
    """Round base + update to whole steps within the bounds, as `rounding.Pass` describes.

    Returns a `Tally`'s fields. What the bounds cut off counts as error, so that the gain makes up
    for it.
    """
    along = squared = error = 0.0
    for start in range(CHUNK * chunks[0], base.size, CHUNK * chunks[1]):
        alongs = errors = zeros()
        for at in range(start, min(start + CHUNK, base.size), RUN):
            delta, step = load_update(update, at), load(steps, at)
            exact, inverse = load(base, at) + delta, where(step != 0, 1 / step, 0)
            place, own = least(most(exact * inverse, bounds[0]), bounds[1]), total(delta * delta)
            target = place
            if dither:
                size = run_size(own, total(abs(delta * step)))
                target = aim(place, delta * inverse, size, (gain, dither, ease), counter + at)
            chosen = neighbour(place, target)
            store(out, at, to_int(chosen))
            miss = chosen * step - exact
            alongs, errors = fma(miss, delta, alongs), fma(miss, miss, errors)
            squared += own
        along, error = along + total(alongs), error + total(errors)
    return along, squared, error, 0


@njit(nogil=True, cache=True)
def outgrown(
    base: np.ndarray, update: np.ndarray, steps: np.ndarray, bounds: tuple[int, int], count: int
) -> np.ndarray:
    """The blocks of `count` elements that clamping would harm more than new scales would.

    New scales round every element again, which adds a twelfth of its step squared.
    """
    low, high = f32(bounds[0]), f32(bounds[1])
    found = np.empty(base.size // count, np.bool_)
    harm = np.empty(CHUNK, np.float32)
    for start in range(0, base.size, CHUNK):
        values, deltas, sizes = base[start : start + CHUNK], update[start:], steps[start:]
        for i in range(values.size):
            exact, step = values[i] + deltas[i], sizes[i]
            least, most = min(low * step, high * step), max(low * step, high * step)
            excess = max(max(least - exact, exact - most), f32(0))
            harm[i] = excess * excess - step * step * f32(1 / 12)
        for block in range(values.size // count):
            own, total = harm[block * count :], f32(0)
            for i in range(count):
                total = add_product(total, own[i], f32(1))
            found[start // count + block] = total > 0
    return found


@njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract"})
def fit_groups(
    values: np.ndarray, bounds: tuple[int, int], offsets: int, stretches: np.ndarray
) -> np.ndarray:
    """For each row, the step and offset at which step·level + offset has the least squared error.

    Each stretch, in levels, gives a trial: levels are rounded with the row's range spread over so
    many more, and the step and offset are solved for. `offsets` is 0 for none, 1 for any and -1
    for none above zero.
    """
    rows, count = values.shape
    low, high, n = f32(bounds[0]), f32(bounds[1]), f32(count)
    found = np.zeros((2, rows), np.float32)
    turned = np.zeros((count, _BATCH), np.float32)
    least, most, total, inverse, gain, levels, squares, products = (
        np.empty(_BATCH, np.float32),
        np.empty(_BATCH, np.float32),
        np.empty(_BATCH, np.float32),
        np.empty(_BATCH, np.float32),
        np.empty(_BATCH, np.float32),
        np.empty(_BATCH, np.float32),
        np.empty(_BATCH, np.float32),
        np.empty(_BATCH, np.float32),
    )
    for first in range(0, rows, _BATCH):
        size = min(_BATCH, rows - first)
        for g in range(size):
            for i in range(count):
                turned[i, g] = values[first + g, i]
        for g in range(_BATCH):
            least[g] = most[g] = turned[0, g]
            total[g], gain[g] = 0, -1
        for i in range(count):
            for g in range(_BATCH):
                least[g], most[g] = min(least[g], turned[i, g]), max(most[g], turned[i, g])
        for g in range(_BATCH):
            if offsets == 0:  # the largest magnitude goes to the lowest level, which has most room
                most[g], least[g] = most[g] if most[g] > -least[g] else least[g], 0
            elif offsets < 0:
                least[g] = min(least[g], f32(0))
        for i in range(count):
            for g in range(_BATCH):
                turned[i, g] -= least[g]
                total[g] += turned[i, g]
        steps, shifts = found[0, first:], found[1, first:]
        for stretch in stretches:
            span = high + stretch if offsets else low - stretch
            centre = -stretch * f32(0.5) if offsets else f32(0)
            for g in range(_BATCH):
                inverse[g] = span / (most[g] - least[g]) if most[g] != least[g] else f32(0)
                levels[g] = squares[g] = products[g] = 0
            for i in range(count):
                for g in range(_BATCH):
                    level = np.rint(turned[i, g] * inverse[g] + centre)
                    level = level if level > low else low
                    level = level if level < high else high
                    levels[g] += level
                    squares[g] += level * level
                    products[g] += level * turned[i, g]
            for g in range(size):
                spread = n * squares[g] - levels[g] * levels[g]
                shift = (squares[g] * total[g] - levels[g] * products[g]) / spread
                shift = shift if offsets != 0 and spread > 0 else f32(0)
                shift = min(shift, -least[g]) if offsets < 0 else shift
                rest = products[g] - shift * levels[g]
                step = rest / squares[g] if squares[g] > 0 else f32(0)
                # By how much the squared error is less than the row's own sum of squares.
                explained = step * rest + shift * (f32(2) * total[g] - n * shift)
                is_better = explained > gain[g]
                gain[g] = explained if is_better else gain[g]
                steps[g] = step if is_better else steps[g]
                shifts[g] = shift + least[g] if is_better else shifts[g]
    return found
