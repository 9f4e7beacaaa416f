"""Stages of small rotations that mix ever more distant rows, as a Fourier transform does.

Rotations are [stages, blocks, b, b]. Counting rows in units of half a block, stage i pairs each
unit with the one 2ⁱ further on, and a block's first half is the lower unit.
"""

from __future__ import annotations

import threading

from ..update import Array, Context
from .tiling import TILE, bands, copied, everything, joined

HELD = 72 * TILE
"""The most elements of a result that are kept at once: enough for any matrix of Flux.1 or Wan."""
_STRIP = TILE // 8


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


def rotate_in_place(rotations: Array, first_block: int, values: Array) -> None:
    """Every stage on whole groups of rows, by strips that stay in the processor's cache."""
    own = rotations[:, first_block : first_block + len(values) // rotations.shape[-1]]
    for strip in bands(everything(values.shape[1]), min(len(values), _STRIP // 64), _STRIP):
        _rotate(own, values[:, strip])


class RotatedRows:
    """A weight's rotated rows. Each depends on a whole group of rows, which may be all of them.

    So rows are made in bands, and the latest are kept for the tiles that follow. A group too
    large to hold is computed again for each of its bands.
    """

    def __init__(self, rotations: Array, width: int) -> None:
        self._rotations, self._width = rotations, width
        stages, _, self._size, _ = rotations.shape
        self._local_stages = stages
        # Making one band of a larger group takes room for several.
        limit = HELD if self._group(stages) * width <= HELD else HELD // 6
        while self._local_stages > 1 and self._group(self._local_stages) * width > limit:
            self._local_stages -= 1
        self._height = self._group(self._local_stages)
        self._lock = threading.Lock()
        self._held: dict[int, Array] = {}

    def _group(self, stages: int) -> int:
        return self._size << stages - 1

    def rows(self, context: Context, rows: slice) -> Array:
        """Not to be changed: it may be a view of a kept band."""
        height, stages = self._height, len(self._rotations)
        first, last = rows.start // height, (rows.stop - 1) // height
        if stages == self._local_stages and height * self._width <= TILE // 4:
            made = self._local(context, slice(first * height, (last + 1) * height))
            return made[rows.start - first * height : rows.stop - first * height]
        parts = []
        for band in range(first, last + 1):
            top = band * height
            parts.append(self._band(context, band)[max(rows.start - top, 0) : rows.stop - top])
        return joined(context, parts)

    def _band(self, context: Context, band: int) -> Array:
        with self._lock:
            if band not in self._held:
                if len(self._held) >= min(2, max(1, HELD // (self._height * self._width))):
                    del self._held[next(iter(self._held))]
                self._held[band] = self._after(context, len(self._rotations), band)
                context.finish()
            return self._held[band]

    def _local(self, context: Context, rows: slice) -> Array:
        values = context.empty((rows.stop - rows.start, self._width))
        for some in bands(rows, self._width):
            weight = context.weight(some, everything(self._width))
            values[some.start - rows.start : some.stop - rows.start] = weight
        rotate_in_place(self._rotations[: self._local_stages], rows.start // self._size, values)
        return values

    def _after(self, context: Context, stages: int, band: int) -> Array:
        """A band after this many stages."""
        if stages == self._local_stages:
            return self._local(context, slice(band * self._height, (band + 1) * self._height))
        distance = 1 << stages - 1 - self._local_stages
        half, units = self._size // 2, 2 * self._height // self._size
        first_block = (band // (2 * distance) * distance + band % distance) * units
        own_rows = slice(half, None) if band & distance else slice(half)
        mixing = self._rotations[stages - 1, first_block : first_block + units, own_rows]
        lower = self._after(context, stages - 1, band & ~distance).reshape(units, half, -1)
        upper = self._after(context, stages - 1, band | distance).reshape(units, half, -1)
        for some in bands(everything(units), half * self._width, _STRIP):
            mixed = mixing[some, :, :half] @ lower[some]
            mixed += mixing[some, :, half:] @ upper[some]
            lower[some] = mixed
        return lower.reshape(self._height, -1)
