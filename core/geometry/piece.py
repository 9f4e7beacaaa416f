"""One strided view of a source tensor, placed in a destination tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from ..dtypes import DType
from .box import Box, Shape, row_major_strides, unravel


class Run(NamedTuple):
    """A loop of `length` turns, each `step` further along the destination's `axis` and `stride`
    elements further through the row-major source."""

    axis: int
    step: int
    length: int
    stride: int


Loop = tuple[int, int, int]
"""A run with no axis: (step through the row-major destination, length, source stride)."""


class Piece(NamedTuple):
    """Nested runs that start at the source's element `offset` and the destination's `start`.

    Runs are ordered by axis and then outermost first, and none has length 1. `casts` lists the
    types the values are rounded to on the way, in order.
    """

    source: str
    offset: int
    start: Shape
    runs: tuple[Run, ...]
    casts: tuple[DType, ...] = ()

    @property
    def size(self) -> int:
        return prod(run.length for run in self.runs)

    @property
    def box(self) -> Box:
        """The destination region around the piece. It fills it unless it is interleaved."""
        last = list(self.start)
        for run in self.runs:
            last[run.axis] += (run.length - 1) * run.step
        return tuple(range(first, end + 1) for first, end in zip(self.start, last, strict=True))

    def extent(self, axis: int) -> range:
        """One axis of `box`."""
        first = last = self.start[axis]
        for run in self.runs:
            if run.axis == axis:
                last += (run.length - 1) * run.step
        return range(first, last + 1)

    def solid_boxes(self) -> Iterator[Box]:
        """Boxes that it fills exactly: one, unless it is interleaved."""
        axes = [[range(first, first + 1)] for first in self.start]
        for axis, step, length, _ in reversed(self.runs):
            spans = axes[axis]
            if len(spans) == 1 and len(spans[0]) == step:
                axes[axis] = [range(spans[0].start, spans[0].start + step * length)]
            else:
                shifts = range(0, step * length, step)
                axes[axis] = [range(s.start + by, s.stop + by) for by in shifts for s in spans]
        return product(*axes)

    def flatten(self, shape: Shape) -> tuple[int, list[Loop]]:
        """Its first row-major position in a destination of this shape, and its fewest loops."""
        strides = row_major_strides(shape)
        position = sum(index * stride for index, stride in zip(self.start, strides, strict=True))
        loops = ((run.step * strides[run.axis], run.length, run.stride) for run in self.runs)
        return position, _merged(loops)

    def contiguous_at(self, shape: Shape) -> int | None:
        """Its row-major position in the destination, if it is one unbroken run on both sides."""
        position, loops = self.flatten(shape)
        unbroken = not loops or (len(loops) == 1 and loops[0][0] == loops[0][2] == 1)
        return position if unbroken else None

    def moved(self, axis: int, distance: int) -> Piece:
        start = list(self.start)
        start[axis] += distance
        return Piece(self.source, self.offset, tuple(start), self.runs, self.casts)

    def clip(self, axis: int, wanted: range) -> Iterator[Piece]:
        """The parts that lie within `wanted` on one destination axis."""
        first = self.start[axis]
        own = [run for run in self.runs if run.axis == axis]
        last = first + sum((run.length - 1) * run.step for run in own)
        if last < wanted.start or first >= wanted.stop:
            return
        if wanted.start <= first and last < wanted.stop:
            yield self
            return
        outer = own[0]
        inner_reach = last - first - (outer.length - 1) * outer.step
        # Turns of the outer run that touch `wanted`, and those that lie wholly inside it.
        begin = max(0, -((first + inner_reach - wanted.start) // outer.step))
        end = min(outer.length, (wanted.stop - 1 - first) // outer.step + 1)
        inside_begin = min(end, max(begin, -((first - wanted.start) // outer.step)))
        inside_end = (wanted.stop - 1 - first - inner_reach) // outer.step + 1
        inside_end = max(inside_begin, min(end, inside_end))
        for turn in range(begin, inside_begin):
            yield from self._turns(outer, turn, 1).clip(axis, wanted)
        if inside_end > inside_begin:
            yield self._turns(outer, inside_begin, inside_end - inside_begin)
        for turn in range(inside_end, end):
            yield from self._turns(outer, turn, 1).clip(axis, wanted)

    def _turns(self, run: Run, first: int, length: int) -> Piece:
        shortened = (Run(run.axis, run.step, length, run.stride),) if length > 1 else ()
        index = self.runs.index(run)
        runs = self.runs[:index] + shortened + self.runs[index + 1 :]
        part = Piece(self.source, self.offset + first * run.stride, self.start, runs, self.casts)
        return part.moved(run.axis, first * run.step)


def lay_out(
    like: Piece, offset: int, position: int, loops: Iterable[Loop], shape: Shape
) -> Iterator[Piece]:
    """Pieces of `like`'s source for loops that start at a row-major `position` in `shape`.

    A run moves along one axis only, so loops are cut wherever they would carry into the next.
    """
    strides = row_major_strides(shape)
    pending = [(offset, position, _merged(sorted(loops, reverse=True)))]
    while pending:
        offset, position, nest = pending.pop()
        for row in strides[:-1]:
            if parts := _cut_at_rows(offset, position, nest, row):
                pending.extend(reversed(parts))
                break
        else:
            runs = []
            for step, length, stride in nest:
                axis = next(axis for axis, row in enumerate(strides) if row <= step)
                runs.append(Run(axis, step // strides[axis], length, stride))
            yield Piece(like.source, offset, unravel(position, shape), tuple(runs), like.casts)


def _cut_at_rows(
    offset: int, position: int, nest: list[Loop], row: int
) -> list[tuple[int, int, list[Loop]]]:
    """Simpler nests that make up this one, or none if no loop crosses the end of a row."""
    within = [loop for loop in nest if loop[0] % row]
    reach = sum(step * (length - 1) for step, length, _ in within)
    if position % row + reach < row:
        return []
    step, length, stride = loop = within[0]
    index = nest.index(loop)

    def part(first: int, *loops: Loop) -> tuple[int, int, list[Loop]]:
        kept = [*nest[:index], *(each for each in loops if each[1] > 1), *nest[index + 1 :]]
        return offset + first * stride, position + first * step, kept

    inner_reach = reach - step * (length - 1)
    fitting = max(1, (row - 1 - position % row - inner_reach) // step + 1)
    if fitting * step == row and length >= 2 * fitting:
        rows = length // fitting
        head = part(0, (row, rows, stride * fitting), (step, fitting, stride))
        taken = rows * fitting
    else:
        head, taken = part(0, (step, fitting, stride)), fitting
    return [head, part(taken, (step, length - taken, stride))] if taken < length else [head]


def _merged(loops: Iterable[Loop]) -> list[Loop]:
    merged: list[Loop] = []
    for step, length, stride in loops:
        if merged and merged[-1][0] == step * length and merged[-1][2] == stride * length:
            merged[-1] = (step, merged[-1][1] * length, stride)
        else:
            merged.append((step, length, stride))
    return merged
