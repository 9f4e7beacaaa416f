"""The two values that `best` chooses between for each element: its code's, and the exact result's
other neighbour."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from .floats import f32, i32, reach_of, value_of


class Choices(NamedTuple):
    """Matrices of one shape. `swaps` and `turns` are what the other neighbour would add to the
    value and to the code. Where there is no update or no other neighbour, the swap is zero."""

    codes: np.ndarray
    update: np.ndarray
    errors: np.ndarray
    swaps: np.ndarray
    turns: np.ndarray


@njit(nogil=True, cache=True, error_model="numpy")
def among_floats(
    base: np.ndarray,
    base_grid: Any,
    grid: Any,
    scales: np.ndarray | None,
    flat: Choices,
    exacts: np.ndarray,
) -> None:
    """Fill in the choices for their codes and update, and the exact values that are in range."""
    codes, update, errors, swaps, turns = flat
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
        turns[i], exacts[i] = turn, exact if is_sane else f32(0)


@njit(nogil=True, cache=True)
def among_levels(
    base: np.ndarray, steps: np.ndarray, bounds: tuple[int, int], flat: Choices, exacts: np.ndarray
) -> None:
    """As `among_floats`, for whole steps."""
    levels, update, errors, swaps, turns = flat
    low, high = f32(bounds[0]), f32(bounds[1])
    for i in range(levels.size):
        level, step, exact = f32(np.int8(levels[i])), steps[i], base[i] + update[i]
        error = level * step - exact
        turn = f32(1) if error * step < 0 else f32(-1)
        is_free = (update[i] != 0) & (low <= level + turn) & (level + turn <= high) & (error != 0)
        errors[i], swaps[i] = error, turn * step if is_free else f32(0)
        turns[i], exacts[i] = np.int8(i32(turn)), exact
