"""Moving a LoRA's factors onto a differently cut weight, with no arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ..adapters.layer import as_matrix
from ..adapters.update import Factors
from ..geometry import Mosaic, Piece
from ..storage import Stored


class Overlap(NamedTuple):
    """The weight's `rows` × `columns` are the frame's, which is transposed first if `turned`."""

    rows: np.ndarray
    columns: np.ndarray
    frame_rows: np.ndarray
    frame_columns: np.ndarray
    turned: bool

    def is_whole(self, shape: tuple[int, int]) -> bool:
        """Whether the weight, of this shape, is the frame's first rows and columns as they lie."""
        lines = [slice(0, length) for length in shape * 2]
        found = [_sliced(each) for each in self[:4]]
        return not self.turned and all(isinstance(f, slice) for f in found) and found == lines


class _Grid(NamedTuple):
    """A piece as whole lines of its source: for its rows, then its columns, (theirs, its own)."""

    lines: Sequence[tuple[np.ndarray, np.ndarray]]
    turned: bool


def find_overlaps(
    view: Mosaic, frame: Mosaic, stored: Mapping[str, Stored]
) -> list[Overlap] | None:
    """Each needs the patch's rank once. None if the mapping mixes rows with columns."""
    view, frame = (each.reshape(as_matrix(each.shape)) for each in (view, frame))
    if view.pieces == frame.pieces and view.shape == frame.shape:
        rows, columns = map(np.arange, view.shape)
        return [Overlap(rows, columns, rows, columns, False)]
    by_columns: dict[tuple[bytes, bytes, bool], Overlap] = {}
    for ours, theirs in _pairs(view, frame):
        width = prod(stored[ours.source].shape[1:])
        here, there = _grid(ours, width), _grid(theirs, width)
        if here is None or there is None:
            return None
        shared = [_shared(*pair) for pair in zip(here.lines, there.lines, strict=True)]
        (rows, frame_rows), (columns, frame_columns) = shared[:: -1 if here.turned else 1]
        if not len(rows) or not len(columns):
            continue
        kind = (columns.tobytes(), frame_columns.tobytes(), here.turned != there.turned)
        if known := by_columns.get(kind):
            rows, frame_rows = np.append(known.rows, rows), np.append(known.frame_rows, frame_rows)
        by_columns[kind] = Overlap(rows, columns, frame_rows, frame_columns, kind[2])
    return list(by_columns.values())


def _pairs(view: Mosaic, frame: Mosaic) -> Iterator[tuple[Piece, Piece]]:
    return ((a, b) for a in view.pieces for b in frame.pieces if a.source == b.source)


def _grid(piece: Piece, width: int) -> _Grid | None:
    places = [np.array([start]) for start in piece.start]
    offsets = [np.array([0]), np.array([0])]
    for axis, step, length, stride in piece.runs:
        places[axis] = np.add.outer(places[axis], np.arange(length) * step).ravel()
        offsets[axis] = np.add.outer(offsets[axis], np.arange(length) * stride).ravel()
    top, left = divmod(piece.offset, width)
    for down, across in ((0, 1), (1, 0)):
        if not (offsets[down] % width).any() and left + offsets[across].max() < width:
            rows = (top + offsets[down] // width, places[down])
            return _Grid((rows, (left + offsets[across], places[across])), bool(down))
    return None


def _shared(
    ours: tuple[np.ndarray, np.ndarray], theirs: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    _, here, there = np.intersect1d(ours[0], theirs[0], assume_unique=True, return_indices=True)
    return ours[1][here], theirs[1][there]


def stacked(
    parts: Sequence[tuple[Factors, Overlap]], shape: tuple[int, int], scale: float
) -> Factors:
    """One pair at this scale whose product is the sum of the parts, with no cross terms."""
    rank = sum(len(factors.down) for factors, _ in parts)
    up, down = np.zeros((shape[0], rank), np.float32), np.zeros((rank, shape[1]), np.float32)
    first, ratios = 0, np.empty(rank, np.float32)
    for factors, overlap in parts:
        left, right = (
            (factors.down.T, factors.up.T) if overlap.turned else (factors.up, factors.down)
        )
        own = slice(first, first + len(right))
        first = own.stop
        rows, columns, frame_rows, frame_columns = map(_sliced, overlap[:4])
        up[rows, own] = left[frame_rows]
        down[own, columns] = right[:, frame_columns]
        ratios[own] = factors.scale / scale
    if (ratios != 1).any():
        up *= ratios
    # Cutting up a block-diagonal factor leaves directions that do nothing.
    used = up[0] != 0
    used = used if used.all() else up.any(axis=0)
    if used.any() and not used.all():
        up, down = up[:, used], down[used]
    return Factors(up, down, scale)


def _sliced(lines: np.ndarray) -> np.ndarray | slice:
    """A run of lines as a slice, which numpy copies many times faster."""
    return slice(lines[0], lines[-1] + 1) if (np.diff(lines) == 1).all() else lines
