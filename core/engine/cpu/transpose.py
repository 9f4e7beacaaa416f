"""A transposing copy in blocks, several times faster than numpy's."""

from __future__ import annotations

import numpy as np
from numba import njit

_BLOCK = 64


@njit(nogil=True, cache=True)
def copy_turned(target: np.ndarray, values: np.ndarray) -> None:
    """target = values, where the rows of `target` and the columns of `values` are contiguous."""
    rows, columns = target.shape
    # Rows a power of two apart compete for the same cache lines, so a block passes through here.
    block = np.empty((_BLOCK, _BLOCK), target.dtype)
    for top in range(0, rows, _BLOCK):
        height = min(_BLOCK, rows - top)
        for left in range(0, columns, _BLOCK):
            width = min(_BLOCK, columns - left)
            for j in range(width):
                line = values[top : top + height, left + j]
                for i in range(height):
                    block[j, i] = line[i]
            for i in range(height):
                line = target[top + i, left : left + width]
                for j in range(width):
                    line[j] = block[j, i]
