"""Working through a weight a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..update import Array, Context

TILE = 1 << 20


def bands(whole: slice, length: int, budget: int = TILE) -> Iterator[slice]:
    """Consecutive slices of lines of this length, with about `budget` elements in each."""
    step = max(1, budget // length)
    return (slice(at, min(at + step, whole.stop)) for at in range(whole.start, whole.stop, step))


def everything(length: int) -> slice:
    return slice(0, length)


def joined(context: Context, parts: list[Array], axis: int = 0) -> Array:
    return parts[0] if len(parts) == 1 else context.xp.concatenate(parts, axis=axis)


def copied(array: Array) -> Array:
    """A new array, which frees a view's larger base."""
    return array + 0


class WholeRows(NamedTuple):
    """An update that can only be computed for whole rows."""

    width: int
    compute: Callable[[Context, slice], Array]

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        if columns.stop - columns.start == self.width:
            return self.compute(context, rows)
        parts = [
            copied(self.compute(context, band)[:, columns]) for band in bands(rows, self.width)
        ]
        return joined(context, parts)
