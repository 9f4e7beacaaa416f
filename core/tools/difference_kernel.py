"""Everything a comparison needs from two arrays, in one pass."""

from __future__ import annotations

import numpy as np
from numba import njit

from ..engine.cpu.vectors import add_product


@njit(nogil=True, cache=True)
def difference_sums(first: np.ndarray, second: np.ndarray) -> tuple[int, float, float, float, int]:
    differing = not_finite = 0
    error_squared = first_squared = largest = 0.0
    for index in range(first.size):
        ours, theirs = np.float64(first[index]), np.float64(second[index])
        differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
        is_finite = abs(theirs - ours) < np.inf
        gap = abs(theirs - ours) if is_finite else 0.0
        size = ours if is_finite else 0.0
        differing += differs
        not_finite += differs & (not is_finite)
        error_squared = add_product(error_squared, gap, gap)
        first_squared = add_product(first_squared, size, size)
        largest = gap if gap > largest else largest
    return differing, error_squared, first_squared, largest, not_finite
