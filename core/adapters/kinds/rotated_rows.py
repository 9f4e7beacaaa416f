"""A weight's rotated rows, each of which depends on a group of rows that may be all of them.

A small group is rotated for each tile that needs it. A large one goes through a few passes, each
of some stages on the rows that those stages mix, and waits in a file between them.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..update import Array, Context
from .butterfly import rotate_in_place
from .row_file import RowFile
from .tiling import TILE, bands, everything

SMALL_GROUP = TILE // 4
AT_ONCE = 2 * TILE
"""The most elements that a worker rotates together, unless a single block has more."""


@dataclass(slots=True)
class _Part:
    """Runs of rows that some stages mix only with each other."""

    rotations: Array
    runs: Sequence[slice]
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_done: bool = False


class RotatedRows:
    def __init__(self, rotations: Array, width: int) -> None:
        self._rotations, self._width = rotations, width
        stages, blocks, self._size, _ = rotations.shape
        self._height, self._group = blocks * self._size, self._size << stages - 1
        self._file = RowFile(width)
        self._passes = list(self._plan()) if self._group * width > SMALL_GROUP else []
        self._is_complete = False

    def rows(self, context: Context, rows: slice) -> Array:
        """A new array."""
        if self._passes:
            self._complete(context)
            return self._file.read(context, [rows])
        top, bottom = rows.start - rows.start % self._group, rows.stop + -rows.stop % self._group
        values = self._weight(context, slice(top, bottom))
        rotate_in_place(self._rotations[:, top // self._size : bottom // self._size], values)
        return values[rows.start - top : rows.stop - top]

    def _weight(self, context: Context, rows: slice) -> Array:
        values = context.empty((rows.stop - rows.start, self._width))
        for some in bands(rows, self._width):
            weight = context.weight(some, everything(self._width))
            values[some.start - rows.start : some.stop - rows.start] = weight
        return values

    def _plan(self) -> Iterator[list[_Part]]:
        stages = len(self._rotations)
        per_pass = max(1, (AT_ONCE // (self._size * self._width)).bit_length())
        yield list(self._first_pass(min(per_pass, stages)))
        for first in range(per_pass, stages, per_pass):
            yield list(self._later_pass(first, min(per_pass, stages - first)))

    def _first_pass(self, stages: int) -> Iterator[_Part]:
        """The first stages mix neighbouring rows."""
        blocks = 1 << stages - 1
        for first in range(0, self._height // self._size, blocks):
            rows = slice(first * self._size, (first + blocks) * self._size)
            yield _Part(self._rotations[:stages, first : first + blocks], [rows])

    def _later_pass(self, first: int, stages: int) -> Iterator[_Part]:
        """From stage `first` on, a half block meets only those a multiple of 2^first away."""
        half, distance, blocks = self._size // 2, 1 << first, 1 << stages - 1
        for start in range(0, self._height // self._size, blocks * distance):
            for offset in range(distance):
                own = slice(start + offset, start + blocks * distance, distance)
                halves = range(2 * start + offset, 2 * (start + blocks * distance), distance)
                runs = [slice(at * half, (at + 1) * half) for at in halves]
                yield _Part(self._rotations[first : first + stages, own], runs)

    def _complete(self, context: Context) -> None:
        """Workers share each pass: they take the parts that are free, then wait for the rest."""
        if self._is_complete:
            return
        for parts in self._passes:
            for may_wait in (False, True):
                for part in parts:
                    if not part.is_done and part.lock.acquire(may_wait):
                        try:
                            self._rotate(context, part, is_first=parts is self._passes[0])
                        finally:
                            part.lock.release()
        self._is_complete = True

    def _rotate(self, context: Context, part: _Part, *, is_first: bool) -> None:
        if part.is_done:
            return
        if is_first:
            values = self._weight(context, part.runs[0])
        else:
            values = self._file.read(context, part.runs)
        rotate_in_place(part.rotations, values)
        self._file.write(context, part.runs, values)
        part.is_done = True
