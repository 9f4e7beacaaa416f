"""A tensor described as pieces of other tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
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
        return Mosaic(shape, dtype, (Piece(source, 0, *_whole_layout(shape)),))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def sources(self) -> tuple[str, ...]:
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
        parts, start = [], 0
        for size in sizes:
            parts.append(self.slice(axis, range(start, start + size)))
            start += size
        return parts

    def permute(self, order: Sequence[int]) -> Mosaic:
        """As numpy's `transpose`: new axis i is old axis `order[i]`."""
        order = tuple(order)
        pieces = tuple(
            Piece(
                piece.source, piece.offset, *_permuted(piece.start, piece.runs, order), piece.casts
            )
            for piece in self.pieces
        )
        return Mosaic(tuple(self.shape[axis] for axis in order), self.dtype, pieces)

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


# A model has thousands of tensors but few shapes, so these two are worth remembering.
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
    return tuple(start[axis] for axis in order), moved
