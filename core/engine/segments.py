"""Cutting an output tensor where its sources or patches change."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from math import inf, prod
from typing import Any, NamedTuple

from ..adapters.update import Factors
from ..geometry import Mosaic, Shape
from .arrays import Array
from .lane import Lane, Product
from .updates import Applied, PatchedTensors, Shared


class _Strip(NamedTuple):
    """A span of the output that is one unbroken stretch of a patch's frame, from `first` on."""

    span: range
    first: int
    applied: Applied


class Segment:
    """A row-major span of an output tensor with the same patches all through.

    `values` is that span as a mosaic of its own: one run if it can be, so that it is read directly.
    Spans given to its methods count from the segment's start.
    """

    def __init__(
        self, start: int, values: Mosaic, row: int, patched: PatchedTensors | None
    ) -> None:
        self.start, self.values, self.row, self.patched = start, values, row, patched

    def cells(self, size: int) -> list[range]:
        """The spans that are rounded as one. They follow from shapes alone, so bytes do too."""
        total, rows = self.values.size, self.values.size // self.row
        if total <= size or self.row > size or total % self.row:
            return [range(start, min(total, start + size)) for start in range(0, total, size)]
        count = -(-rows // (size // self.row))
        edges = (rows * index // count * self.row for index in range(count + 1))
        return [range(start, stop) for start, stop in pairwise(edges)]

    def update(self, lane: Lane, cell: range, factor: float = 1.0) -> Product | Array | None:
        """The patches' sum, times `factor`."""
        if not self.patched:
            return None
        update = self.patched.update(lane, self.values, cell)
        if factor != 1:
            update *= factor
        return update

    def bound(self, lane: Lane) -> float:
        """No element of the update is larger. This is far cheaper than the update."""
        return inf if self.patched else 0.0


class _LowRankSegment(Segment):
    """Whole rows of low-rank patches, whose factors stack into one product."""

    def __init__(
        self, start: int, values: Mosaic, patched: PatchedTensors, strips: list[_Strip]
    ) -> None:
        super().__init__(start, values, strips[0].applied.matrix[1], patched)
        self._strips = strips
        self._stacks: dict[float, Shared[Any]] = {}
        self._bound: Shared[float] = Shared()

    def update(self, lane: Lane, cell: range, factor: float = 1.0) -> Product | Array | None:
        if cell.start % self.row or cell.stop % self.row:
            return super().update(lane, cell, factor)
        shared = self._stacks.setdefault(factor, Shared())
        parts = self._factors(lane, factor, Applied.factors)
        stack = shared.get(lane, lambda: lane.stack(list(parts)))
        return Product(stack, range(cell.start // self.row, cell.stop // self.row))

    def bound(self, lane: Lane) -> float:
        return self._bound.get(lane, lambda: sum(map(_largest_possible, self._factors(lane))))

    def _factors(
        self, lane: Lane, factor: float = 1.0, load: Any = Applied.update
    ) -> Iterator[Factors]:
        for span, first, applied in self._strips:
            factors = load(applied, lane)
            assert isinstance(factors, Factors)
            top = (first + self.start - span.start) // self.row
            up = factors.up[top : top + self.values.size // self.row]
            yield Factors(up, factors.down, factors.scale * applied.patch.strength * factor)


def _largest_possible(factors: Factors) -> float:
    """By Cauchy and Schwarz, with room for the product's own rounding."""
    up, down = factors.up, factors.down
    squared = float((up * up).sum(1).max()) * float((down * down).sum(0).max())
    return 1.001 * abs(factors.scale) * squared**0.5


def segments(mosaic: Mosaic, patched: PatchedTensors) -> Iterator[Segment]:
    row = _row_length(mosaic.shape)
    positions = [piece.contiguous_at(mosaic.shape) for piece in mosaic.pieces]
    if None in positions or sum(piece.size for piece in mosaic.pieces) < mosaic.size:
        yield Segment(0, mosaic, row, patched if any(patched.patches.values()) else None)
        return
    for position, piece in sorted(zip(positions, mosaic.pieces, strict=True)):
        assert position is not None
        run = Mosaic.whole(piece.source, (piece.size,), mosaic.dtype)
        pieces = (run.pieces[0]._replace(offset=piece.offset, casts=piece.casts),)
        yield from _cut_at_patches(position, run._replace(pieces=pieces), row, patched)


def _cut_at_patches(
    start: int, run: Mosaic, row: int, patched: PatchedTensors
) -> Iterator[Segment]:
    key, offset = run.pieces[0][:2]
    strips = []
    for applied in patched.patches[key]:
        frame = applied.patch.frame
        for piece in (piece for piece in frame.pieces if piece.source == key):
            first = piece.contiguous_at(frame.shape)
            if first is None:
                yield Segment(start, run, row, patched)
                return
            begin = start + piece.offset - offset
            strips.append(_Strip(range(begin, begin + piece.size), first, applied))
    stop = start + run.size
    edges = {edge for strip in strips for edge in (strip.span.start, strip.span.stop)}
    for begin, end in pairwise(sorted({start, stop, *(e for e in edges if start < e < stop)})):
        part = run.slice(0, range(begin - start, end - start))
        covering = [strip for strip in strips if begin in strip.span]
        if covering and all(_stacks(strip, covering[0], begin, end) for strip in covering):
            yield _LowRankSegment(begin, part, patched, covering)
        elif covering:
            own = PatchedTensors(
                patched.tensors, {key: list(dict.fromkeys(strip.applied for strip in covering))}
            )
            yield Segment(begin, part, covering[0].applied.matrix[1], own)
        else:
            yield Segment(begin, part, row, None)


def _stacks(strip: _Strip, other: _Strip, begin: int, end: int) -> bool:
    width = other.applied.matrix[1]
    return (
        strip.applied.patch.operation.rank is not None
        and strip.applied.matrix[1] == width
        and (strip.first + begin - strip.span.start) % width == (end - begin) % width == 0
    )


def _row_length(shape: Shape) -> int:
    # Stacked experts have rows within each expert; a convolution's kernel is part of its row.
    row = prod(shape[1:])
    return shape[-1] if row > 1 << 18 else row
