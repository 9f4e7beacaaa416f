"""TIES and DARE on the CPU, where a chain of array operations takes several times longer.

`merge_arrays` has the same functions for other devices. All arrays are flat.
"""

from __future__ import annotations

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def count_digits(bits: np.ndarray, high: int, counts: np.ndarray) -> None:
    for index in range(bits.size):
        magnitude = bits[index] & 0x7FFFFFFF
        if high < 0:
            counts[np.uint32(magnitude >> 16)] += 1
        elif magnitude >> 16 == high:
            counts[np.uint32(magnitude & 0xFFFF)] += 1


@njit(nogil=True, cache=True)
def trim_and_add(part: np.ndarray, floor: np.float32, gain: np.float32, total: np.ndarray) -> None:
    for index in range(part.size):
        value = part[index] * gain if abs(part[index]) >= floor else np.float32(0)
        part[index] = value
        total[index] += value


@njit(nogil=True, cache=True)
def add_agreeing(
    part: np.ndarray, weight: np.float32, majority: np.ndarray, total: np.ndarray, votes: np.ndarray
) -> None:
    for index in range(part.size):
        value = part[index]
        agrees = (value != 0) & ((value > 0) == (majority[index] >= 0))
        total[index] += value if agrees else np.float32(0)
        votes[index] += weight if agrees else np.float32(0)
