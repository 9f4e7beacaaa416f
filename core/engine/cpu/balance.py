"""Calibrated rounding with a gain for each row and each column.

One gain for a whole cell takes the update from lines of large weights and gives it to lines of
small ones. A model feels that more than noise, as it adds up from layer to layer. Here an element's
gain is its row's times its column's, and they are fitted until every line keeps its own share.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit

from ..rounding import Tally
from .choices import Choices
from .floats import add32, add_product, f32, i32, tapered, uniform

_ATTEMPTS = ((1 / 16, 5.0), (0.5, 5.0), (0.9, np.inf))
"""Dither, and the steepest response that will do. Where steps are all alike, as in GGUF, too many
elements tip at once for the gains to settle, until dither spreads them out."""
_MOSTLY_KEPT = 0.95
_GAINS = (2.0**-4, 2.0**16)
_BISECTIONS = 10
_SAMPLED_ROWS = 32
_LINE_PASSES = 4
_WINDOW = 1.25
"""A slope is measured on the elements that swap within this factor of the present gain."""
_LONGEST_STEP = 0.5
_RIDGE = 0.02
"""Holds lines with little of the update near the common gain, as their share is not worth noise."""


def balance(
    choices: Choices,
    nearest: Tally,
    is_even: bool,
    counter: int,
    costs: np.ndarray,
    worths: np.ndarray,
) -> None:
    """Swap the codes that the gains call for, starting from the nearest, with this tally.

    `is_even` means that steps do not grow with the values.

    Leaves in `costs` how much each element would resist another swap, as half a squared error.
    `worths` is room to work in.
    """
    # A push that does not taper is the least noisy, but a hard one overdoes the small weights.
    taper = f32(np.clip(2 * (1 - nearest.kept), 0.25, 1))
    # On an even grid, only dither gives the smaller elements of the update their chance.
    first = 1 if is_even and nearest.kept < _MOSTLY_KEPT and nearest.noise < 2 else 0
    for dither, steepest in _ATTEMPTS[first:]:
        sums = _find_tipping(choices, taper, f32(dither), counter, costs, worths)
        # A base that is being narrowed brings its own dither.
        if gains := _fit_gains(costs, worths, sums, steepest if nearest.noise < 2 else np.inf):
            _tip(choices, taper, *gains, costs)
            return


def _fit_gains(
    tipping: np.ndarray, worths: np.ndarray, sums: tuple[np.ndarray, np.ndarray], steepest: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows' and the columns', or None if kept rises too steeply with the gain's logarithm."""
    rows, columns = tipping.shape
    row_gains, column_gains = np.ones(rows, np.float32), np.ones(columns, np.float32)

    def measured(stride: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For rows and for columns: ⟨E, Δ⟩, its slope in the gain's logarithm, and ⟨Δ, Δ⟩."""
        lines = _respond(tipping, worths, row_gains, column_gains, stride)
        return [
            (before[0] + moved, slope / (2 * np.log(_WINDOW)), before[1])
            for before, (moved, slope) in zip(sums, lines, strict=True)
        ]

    # An odd stride does not fall on the same row of every attention head.
    (low, high), stride = _GAINS, rows // _SAMPLED_ROWS | 1
    for _ in range(_BISECTIONS):
        row_gains[:] = middle = (low * high) ** 0.5
        is_short = measured(stride)[0][0][::stride].sum() < 0
        low, high = (middle, high) if is_short else (low, middle)

    for done in range(_LINE_PASSES + 1):
        lines = measured(1)
        along, slope, squared = (each.sum(dtype=np.float64) for each in lines[0])
        miss, slope = along / squared, max(slope / squared, 0.02)
        if slope > steepest:
            return None
        row_gains *= _factor(miss / slope)
        if done == _LINE_PASSES:
            break
        for gains, (along, own, squared) in zip((row_gains, column_gains), lines, strict=True):
            logs, ridge = np.log(gains), _RIDGE * squared.mean()
            excess = along - miss * squared + ridge * logs - _RIDGE * (logs * squared).mean()
            # A line has few elements near tipping, so the cell's slope steadies its own.
            gains *= _factor(excess / (0.7 * own + 0.5 * slope * squared + ridge))
    return row_gains, column_gains


def _factor(excess: Any) -> Any:
    return np.exp(-np.clip(excess, -_LONGEST_STEP, _LONGEST_STEP))


@njit(nogil=True, cache=True, error_model="numpy")
def _find_tipping(
    choices: Choices,
    taper: Any,
    dither: Any,
    counter: int,
    tipping: np.ndarray,
    worths: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The gain at which each element swaps, what that adds to ⟨E, Δ⟩, and for each line ⟨E, Δ⟩
    and ⟨Δ, Δ⟩. An element whose swap goes against the update swaps below that gain."""
    rows, columns = tipping.shape
    by_row, by_column = np.zeros((2, rows), np.float32), np.zeros((2, columns), np.float32)
    alongs, squares = by_column[0], by_column[1]
    for i in range(rows):
        update, errors, swaps = choices.update[i], choices.errors[i], choices.swaps[i]
        gains, worth, first = tipping[i], worths[i], i32(counter + i * columns)
        for j in range(columns):
            inverse = f32(1) / swaps[j]
            margin = f32(0.5) + errors[j] * inverse + dither * uniform(add32(first, i32(j)))
            gain = f32(1) + margin * taper / tapered(taper * update[j] * inverse)
            gains[j] = gain if swaps[j] != 0 else f32(np.nan)
        along = squared = f32(0)
        for j in range(columns):
            delta, error = update[j], errors[j]
            worth[j] = swaps[j] * delta
            along, squared = add_product(along, error, delta), add_product(squared, delta, delta)
            alongs[j] += error * delta
            squares[j] += delta * delta
        by_row[0, i], by_row[1, i] = along, squared
    return by_row, by_column


@njit(inline="always")
def _is_tipped(gain: Any, tipping: Any, worth: Any) -> Any:
    return ((gain > tipping) & (worth > 0)) | ((gain < tipping) & (worth < 0))


@njit(nogil=True, cache=True)
def _respond(
    tipping: np.ndarray,
    worths: np.ndarray,
    row_gains: np.ndarray,
    column_gains: np.ndarray,
    stride: int,
) -> tuple[np.ndarray, np.ndarray]:
    """For each row and each column, the worth of the swaps made and of those close to tipping."""
    rows, columns = tipping.shape
    by_row, by_column = np.zeros((2, rows), np.float32), np.zeros((2, columns), np.float32)
    column_moved, column_close = by_column[0], by_column[1]
    for i in range(0, rows, stride):
        points, worth, row_gain = tipping[i], worths[i], row_gains[i]
        row_moved = row_close = f32(0)
        for j in range(columns):
            gain, point, own = row_gain * column_gains[j], points[j], worth[j]
            moved = own if _is_tipped(gain, point, own) else f32(0)
            is_close = (gain < point * f32(_WINDOW)) & (point < gain * f32(_WINDOW))
            close = abs(own) if is_close else f32(0)
            row_moved = add_product(row_moved, moved, f32(1))
            row_close = add_product(row_close, close, f32(1))
            column_moved[j] += moved
            column_close[j] += close
        by_row[0, i], by_row[1, i] = row_moved, row_close
    return by_row, by_column


@njit(nogil=True, cache=True, error_model="numpy")
def _tip(
    choices: Choices,
    taper: Any,
    row_gains: np.ndarray,
    column_gains: np.ndarray,
    tipping: np.ndarray,
) -> None:
    """Make the swaps, and turn the tipping points into costs."""
    untaper, is_tipped = f32(1) / taper, np.empty(column_gains.size, np.bool_)
    for i in range(len(tipping)):
        codes, update, errors = choices.codes[i], choices.update[i], choices.errors[i]
        swaps, turns, points, row_gain = (
            choices.swaps[i],
            choices.turns[i],
            tipping[i],
            row_gains[i],
        )
        for j in range(points.size):
            gain, swap, point = row_gain * column_gains[j], swaps[j], points[j]
            is_tipped[j] = tipped = _is_tipped(gain, point, swap * update[j])
            points[j] = (
                swap * swap * abs((point - gain) * tapered(taper * update[j] / swap)) * untaper
            )
            errors[j] += swap if tipped else f32(0)
            swaps[j] = -swap if tipped else swap
        for j in range(points.size):
            turn = turns[j]
            codes[j] += turn if is_tipped[j] else np.int8(0)
            turns[j] = -turn if is_tipped[j] else turn
