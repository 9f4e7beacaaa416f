"""Kernels for `best`: each element's two choices, and the search among them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit

from .floats import add_product, f32, i32, reach_of, value_of


@njit(nogil=True, cache=True, error_model="numpy")
def float_choices(
    base: np.ndarray,
    base_grid: Any,
    update: np.ndarray,
    codes: np.ndarray,
    grid: Any,
    scales: np.ndarray | None,
    errors: np.ndarray,
    swaps: np.ndarray,
    turns: np.ndarray,
) -> None:
    """Each code's error, and what the exact value's other neighbour would add to it and to the
    code. Where there is no update or no other neighbour, nothing can be added."""
    sign, reach = 1 << 8 * codes.itemsize - 1, reach_of(grid)
    for i in range(codes.size):
        unit = scales[i] if scales is not None else f32(1)
        code, exact = codes[i], value_of(base[i], base_grid) + update[i]
        value = value_of(code, grid) * unit
        size = i32(code & sign - 1)
        turn = i32(1) if abs(exact) > abs(value) else i32(-1)
        error = value - exact
        swap = value_of(codes.dtype.type(code + turn), grid) * unit - value
        is_free = (update[i] != 0) & (size + turn >= 0) & (size + turn <= grid[3]) & (error != 0)
        is_sane = abs(exact) <= reach * abs(unit)
        errors[i], swaps[i] = error if is_sane else f32(0), swap if is_free & is_sane else f32(0)
        turns[i] = turn


@njit(nogil=True, cache=True)
def level_choices(
    base: np.ndarray,
    update: np.ndarray,
    levels: np.ndarray,
    steps: np.ndarray,
    bounds: tuple[int, int],
    errors: np.ndarray,
    swaps: np.ndarray,
    turns: np.ndarray,
) -> None:
    """As `float_choices`, for whole steps."""
    low, high = f32(bounds[0]), f32(bounds[1])
    for i in range(levels.size):
        level, step = f32(levels[i]), steps[i]
        error = level * step - (base[i] + update[i])
        turn = f32(1) if error * step < 0 else f32(-1)
        is_free = (update[i] != 0) & (low <= level + turn) & (level + turn <= high) & (error != 0)
        errors[i], swaps[i] = error, turn * step if is_free else f32(0)
        turns[i] = np.int8(i32(turn))


@njit(nogil=True, cache=True)
def orthonormalise(lines: np.ndarray, most: int, faint: float) -> int:
    """Gram-Schmidt in place, longest remainder first. Returns how many lines are not faint."""
    squares = np.empty(len(lines), np.float32)
    for index in range(len(lines)):
        squares[index] = _dot(lines[index], lines[index])
    floor = faint * squares[len(lines) // 2 :].max()
    for done in range(min(most, len(lines))):
        best = done + squares[done:].argmax()
        if not squares[best] > floor:
            return done
        unit, taken, shrink = lines[done], lines[best], f32(1 / np.sqrt(squares[best]))
        for j in range(unit.size):
            value = taken[j] * shrink
            taken[j] = unit[j]
            unit[j] = value
        for other in range(done + 1, len(lines)):
            line = lines[other]
            share = _dot(line, unit)
            for j in range(unit.size):
                line[j] -= share * unit[j]
            squares[other] = _dot(line, line)
    return min(most, len(lines))


@njit(inline="always")
def _dot(left: np.ndarray, right: np.ndarray) -> Any:
    total = f32(0)
    for j in range(left.size):
        total = add_product(total, left[j], right[j])
    return total


@njit(nogil=True, cache=True, fastmath={"contract"})
def sweep(
    errors: np.ndarray,
    swaps: np.ndarray,
    turns: np.ndarray,
    codes: np.ndarray,
    update: np.ndarray,
    slopes: np.ndarray,
    by_row: np.ndarray,
    by_column: np.ndarray,
    rank: int,
    weight: float,
    along: float,
    pull: float,
) -> float:
    """Swap each element for which that lowers ‖E‖² + weight·(‖EV‖² + ‖UᵀE‖²) + pull·⟨E, Δ⟩².

    `by_row` is [EV, U] and `by_column` is [V, EᵀU], split at `rank`, so that the product of an
    element's two lines is its slope. `slopes` has those from before the sweep, which only choose
    whom to ask. `along` is ⟨E, Δ⟩, and its new value is returned.
    """
    rows, columns = errors.shape
    width = by_row.shape[1]
    scale, tug, total = f32(weight), f32(pull), f32(along)
    own_slope = np.empty(columns, np.float32)
    for j in range(columns):
        own_slope[j] = _dot(by_column[j, :rank], by_column[j, :rank])
    costs, is_likely = np.empty(columns, np.float32), np.zeros(columns + 1, np.uint8)
    asked = np.empty(columns + 1, np.uint32)
    in_row = np.zeros(width, np.float32)
    in_row[:rank] = 1
    for i in range(rows):
        line, error, swap, delta, slope = by_row[i], errors[i], swaps[i], update[i], slopes[i]
        row_slope = _dot(line[rank:], line[rank:])
        for j in range(columns):
            step = swap[j]
            stiffness = f32(1) + scale * (own_slope[j] + row_slope) + tug * delta[j] * delta[j]
            costs[j] = step * (error[j] + f32(0.5) * step * stiffness)
            # Earlier swaps will have used up about half of the slope.
            left = f32(0.5) * slope[j]
            is_likely[j] = costs[j] + step * (scale * left + tug * total * delta[j]) < 0
        count = np.uint32(0)
        for j in range(columns):
            asked[count] = j
            count = np.uint32(count + is_likely[j])
        for j in asked[:count]:
            now, step = f32(0), swap[j]
            for k in range(width):
                now = add_product(now, line[k], by_column[j, k])
            if costs[j] + step * (scale * now + tug * total * delta[j]) < 0:
                for k in range(width):
                    ours, theirs = line[k], by_column[j, k]
                    line[k] = ours + step * in_row[k] * theirs
                    by_column[j, k] = theirs + (step - step * in_row[k]) * ours
                total += step * delta[j]
                error[j], swap[j] = error[j] + step, -step
                codes[i, j] += turns[i, j]
                turns[i, j] = -turns[i, j]
    return total


@njit(nogil=True, cache=True)
def sums(errors: np.ndarray, update: np.ndarray) -> tuple[float, float]:
    """⟨E, Δ⟩ and ‖E‖²."""
    along = squared = 0.0
    for i in range(len(errors)):
        along, squared = along + _dot(errors[i], update[i]), squared + _dot(errors[i], errors[i])
    return along, squared
