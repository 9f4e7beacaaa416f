"""The random bits that every kernel dithers with. They depend on an element's counter alone.

Counters come in groups of 64. An element's bits are the hash of its group's number, times an odd
number for its place in the group, as a signed 32-bit integer. Any two elements are then as good as
independent, which is all that the error of a sum feels, and each costs one multiplication.
"""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

GROUP_BITS = 6
GROUP = 1 << GROUP_BITS
HASH_FIRST, HASH_SECOND = 0x7FEB352D, 0x846CA68B
"""The multipliers of Wellons's lowbias32."""


def first_counter(seed: int, tensor: str) -> int:
    """Where a tensor's counter starts. Element i uses this plus i, modulo 2³²."""
    return zlib.crc32(f"{seed}:{tensor}".encode()) & -GROUP


def hashed(number: Any) -> Any:
    """Of 32-bit numbers held in 64 bits, whether in numpy or numba."""
    mixed = number + 1  # or 0 would give 0
    mixed = (mixed ^ mixed >> 16) * HASH_FIRST & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15) * HASH_SECOND & 0xFFFFFFFF
    return mixed ^ mixed >> 16


PLACE_FACTORS: np.ndarray = (hashed(np.arange(GROUP, dtype=np.int64)) | 1).astype(np.int32)
