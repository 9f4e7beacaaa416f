"""Stages of small rotations that mix ever more distant rows, as a Fourier transform does.

Rotations are [stages, blocks, b, b]. Counting rows in units of half a block, stage i pairs each
unit with the one 2ⁱ further on, and a block's first half is the lower unit.
"""

from __future__ import annotations

from ..update import Array
from .tiling import TILE, bands, copied, everything

_STRIP = TILE // 8
_NARROWEST_STRIP = 64


def _rotate(rotations: Array, values: Array) -> None:
    """Each product writes its blocks' lower halves ahead of their upper halves, which leaves the
    next stage's pairs side by side, so nothing is moved between stages."""
    stages, _, size, _ = rotations.shape
    half, width = size // 2, values.shape[1]
    if stages == 1:
        values[...] = (rotations[0] @ values.reshape(-1, size, width)).reshape(values.shape)
        return
    out = copied(values)
    for stage in range(stages):
        halves = rotations[stage].reshape(-1, 1 << stage, 2, half, size).swapaxes(0, 2)
        out = halves @ out.reshape(1 << stage, -1, size, width)
    values[...] = out.reshape(1 << stages, -1, half, width).swapaxes(0, 1).reshape(values.shape)


def rotate_in_place(rotations: Array, values: Array) -> None:
    """Every stage on whole groups of rows, by strips that stay in the processor's cache."""
    height = min(len(values), _STRIP // _NARROWEST_STRIP)
    for strip in bands(everything(values.shape[1]), height, _STRIP):
        _rotate(rotations, values[:, strip])
