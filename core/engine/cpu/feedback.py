"""The search of `best`: swaps that take error out of the directions where it costs most."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit

from .choices import Choices
from .floats import add_product, f32


@njit(inline="always")
def dot(left: np.ndarray, right: np.ndarray) -> Any:
    total = f32(0)
    for j in range(left.size):
        total = add_product(total, left[j], right[j])
    return total


@njit(nogil=True, cache=True, fastmath={"contract"})
def sweep(
    choices: Choices,
    costs: np.ndarray,
    slopes: np.ndarray,
    stresses: tuple[np.ndarray, np.ndarray],
    by_row: np.ndarray,
    by_column: np.ndarray,
    weight: float,
    along: float,
    pull: float,
) -> float:
    """Swap each element whose cost is repaid in weight·(‖SV‖² + ‖UᵀS‖²) + pull·⟨E, Δ⟩².

    S is the error E times the stress of its row and of its column. `by_row` is [SV, U] and
    `by_column` is [V, SᵀU], in halves, so that the product of an element's two lines is its slope.
    `slopes` has those from before the sweep, which only choose whom to ask. `along` is ⟨E, Δ⟩, and
    its new value is returned.
    """
    rows, columns = costs.shape
    width = by_row.shape[1]
    rank = width // 2
    scale, tug, total = f32(weight), f32(pull), f32(along)
    row_stress, column_stress = stresses
    own_slope = np.empty(columns, np.float32)
    for j in range(columns):
        own_slope[j] = dot(by_column[j, :rank], by_column[j, :rank])
    bills, is_likely = np.empty(columns, np.float32), np.zeros(columns + 1, np.uint8)
    asked = np.empty(columns + 1, np.uint32)
    in_row = np.zeros(width, np.float32)
    in_row[:rank] = 1
    for i in range(rows):
        line, swap, delta, slope = by_row[i], choices.swaps[i], choices.update[i], slopes[i]
        cost, own_stress, row_slope = costs[i], row_stress[i], dot(line[rank:], line[rank:])
        for j in range(columns):
            stress = own_stress * column_stress[j]
            step, worth = swap[j] * stress, swap[j] * delta[j]
            overshoot = scale * (own_slope[j] + row_slope) * step * step + tug * worth * worth
            bills[j] = cost[j] * stress * stress + f32(0.5) * overshoot
            # Earlier swaps will have used up some of the slope.
            left = f32(0.7) * slope[j]
            is_likely[j] = bills[j] + step * scale * left + tug * total * worth < 0
        count = np.uint32(0)
        for j in range(columns):
            asked[count] = j
            count = np.uint32(count + is_likely[j])
        for j in asked[:count]:
            now, step, worth = f32(0), swap[j] * own_stress * column_stress[j], swap[j] * delta[j]
            for k in range(width):
                now = add_product(now, line[k], by_column[j, k])
            if bills[j] + step * scale * now + tug * total * worth < 0:
                for k in range(width):
                    ours, theirs = line[k], by_column[j, k]
                    line[k] = ours + step * in_row[k] * theirs
                    by_column[j, k] = theirs + (step - step * in_row[k]) * ours
                total += worth
                choices.errors[i, j] += swap[j]
                choices.codes[i, j] += choices.turns[i, j]
                swap[j], cost[j], choices.turns[i, j] = -swap[j], -cost[j], -choices.turns[i, j]
    return total


@njit(nogil=True, cache=True)
def sums(errors: np.ndarray, update: np.ndarray) -> tuple[float, float]:
    """⟨E, Δ⟩ and ‖E‖²."""
    along = squared = 0.0
    for i in range(len(errors)):
        along, squared = along + dot(errors[i], update[i]), squared + dot(errors[i], errors[i])
    return along, squared
