"""A tensor described as pieces of other tensors."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, islice
from math import prod
from typing import NamedTuple

from ..dtypes import DType
from ..errors import RefusalError
from .box import Box, Shape, box_shape, row_major_strides
from .piece import Piece, Run, lay_out

MAX_PIECES = 65_536


class Mosaic(NamedTuple):
    """A tensor whose pieces do not overlap. Whatever no piece covers is zero.

    Operations trust their arguments: callers check axes and sizes, and word the errors.
    """

    shape: Shape
    dtype: DType
    pieces: tuple[Piece, ...]

    @staticmethod
    def whole(source: str, shape: Shape, dtype: DType) -> Mosaic:
        if 0 in shape:
            return Mosaic(shape, dtype, ())
        # Every source tensor comes through here, and the named constructors take twice as long.
        start, runs = _whole_layout(shape)
        piece = tuple.__new__(Piece, (source, 0, start, runs, ()))
        return tuple.__new__(Mosaic, (shape, dtype, (piece,)))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def sources(self) -> tuple[str, ...]:
        if len(self.pieces) == 1:
            return (self.pieces[0].source,)
        return tuple(dict.fromkeys(piece.source for piece in self.pieces))

    @property
    def is_run(self) -> bool:
        """Whether it is one unbroken stretch of one source, in the source's order."""
        if len(self.pieces) != 1:
            return False
        piece = self.pieces[0]
        return (piece.start, piece.runs) == _whole_layout(self.shape) or (
            piece.size == self.size and piece.contiguous_at(self.shape) == 0
        )

    def slice(self, axis: int, wanted: range) -> Mosaic:
        if wanted == range(self.shape[axis]):
            return self
        pieces = tuple(
            part.moved(axis, -wanted.start)
            for piece in (self.pieces if wanted else ())
            for part in piece.clip(axis, wanted)
        )
        return Mosaic(_resized(self.shape, axis, len(wanted)), self.dtype, pieces)

    def crop(self, box: Box) -> Mosaic:
        cropped = self
        for axis, wanted in enumerate(box):
            cropped = cropped.slice(axis, wanted)
        return Mosaic(box_shape(box), self.dtype, cropped.pieces)

    def split(self, axis: int, sizes: Sequence[int]) -> list[Mosaic]:
        edges = [0, *accumulate(sizes)]
        parts: list[list[Piece]] = [[] for _ in sizes]
        for piece in self.pieces:
            reach = piece.extent(axis)
            for index in range(bisect_right(edges, reach.start) - 1, len(sizes)):
                start, stop = edges[index], edges[index + 1]
                if start >= reach.stop:
                    break
                if start < stop:
                    clipped = piece.clip(axis, range(start, stop))
                    parts[index] += [part.moved(axis, -start) for part in clipped]
        return [
            Mosaic(_resized(self.shape, axis, size), self.dtype, tuple(pieces))
            for size, pieces in zip(sizes, parts, strict=True)
        ]

    def with_axis(self, axis: int) -> Mosaic:
        """With a new axis of length 1 at this position."""
        return self._renumbered(axis, 1)

    def without_axis(self, axis: int) -> Mosaic:
        """Without an axis whose length is 1."""
        return self._renumbered(axis, -1)

    def _renumbered(self, axis: int, change: int) -> Mosaic:
        pieces = tuple(
            Piece(
                piece.source,
                piece.offset,
                _spliced(piece.start, axis, change, 0),
                _shifted(piece.runs, axis, change),
                piece.casts,
            )
            for piece in self.pieces
        )
        return Mosaic(_spliced(self.shape, axis, change, 1), self.dtype, pieces)

    def permute(self, order: Sequence[int]) -> Mosaic:
        """As numpy's `transpose`: new axis i is old axis `order[i]`."""
        order = tuple(order)
        pieces = [
            Piece(source, offset, *_permuted(start, runs, order), casts)
            for source, offset, start, runs, casts in self.pieces
        ]
        return Mosaic(_reordered(self.shape, order), self.dtype, tuple(pieces))

    def reshape(self, shape: Shape) -> Mosaic:
        if shape == self.shape:
            return self
        pieces = (
            part
            for piece in self.pieces
            for part in lay_out(piece, piece.offset, *piece.flatten(self.shape), shape)
        )
        return Mosaic(shape, self.dtype, _limited(pieces))

    def cast(self, dtype: DType) -> Mosaic:
        if dtype is self.dtype:
            return self
        pieces = tuple(
            Piece(piece.source, piece.offset, piece.start, piece.runs, (*piece.casts, dtype))
            for piece in self.pieces
        )
        return Mosaic(self.shape, dtype, pieces)

    def pad(self, shape: Shape) -> Mosaic:
        """Grown to `shape` with zeros at the end of each axis."""
        return Mosaic(shape, self.dtype, self.pieces)


def concat(parts: Sequence[Mosaic], axis: int) -> Mosaic:
    pieces: list[Piece] = []
    length = 0
    for part in parts:
        pieces += [piece.moved(axis, length) for piece in part.pieces] if length else part.pieces
        length += part.shape[axis]
        if len(pieces) > MAX_PIECES:
            break
    return Mosaic(_resized(parts[0].shape, axis, length), parts[0].dtype, _limited(iter(pieces)))


def invert(piece: Piece, name: str, shape: Shape, source_shape: Shape) -> tuple[Piece, ...]:
    """The same elements seen from the other side.

    `piece` belongs to the tensor `name` of `shape`. The result reads from `name` and is placed in
    the piece's source, so its boxes are the source slices that the piece takes.
    """
    position, loops = piece.flatten(shape)
    swapped = [(stride, length, step) for step, length, stride in loops]
    return _limited(lay_out(Piece(name, 0, (), ()), position, piece.offset, swapped, source_shape))


def _limited(pieces: Iterator[Piece]) -> tuple[Piece, ...]:
    kept = tuple(islice(pieces, MAX_PIECES + 1))
    if len(kept) > MAX_PIECES:
        raise RefusalError(f"a tensor would be cut into more than {MAX_PIECES:,} pieces")
    return kept


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _spliced(values: Shape, axis: int, change: int, new: int) -> Shape:
    rest = (new, *values[axis:]) if change > 0 else values[axis + 1 :]
    return values[:axis] + rest


# A model has thousands of tensors but few shapes, so these are worth remembering.
@lru_cache(maxsize=4096)
def _shifted(runs: tuple[Run, ...], axis: int, change: int) -> tuple[Run, ...]:
    return tuple(run._replace(axis=run.axis + change) if run.axis >= axis else run for run in runs)


@lru_cache(maxsize=4096)
def _whole_layout(shape: Shape) -> tuple[Shape, tuple[Run, ...]]:
    axes = enumerate(zip(shape, row_major_strides(shape), strict=True))
    runs = tuple(Run(axis, 1, length, stride) for axis, (length, stride) in axes if length > 1)
    return (0,) * len(shape), runs


@lru_cache(maxsize=4096)
def _permuted(start: Shape, runs: tuple[Run, ...], order: Shape) -> tuple[Shape, tuple[Run, ...]]:
    moved = tuple(
        Run(new_axis, run.step, run.length, run.stride)
        for new_axis, old_axis in enumerate(order)
        for run in runs
        if run.axis == old_axis
    )
    return _reordered(start, order), moved


@lru_cache(maxsize=4096)
def _reordered(values: Shape, order: Shape) -> Shape:
    return tuple(values[axis] for axis in order)
