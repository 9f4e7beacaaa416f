"""Rectangular regions of row-major tensors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod

Shape = tuple[int, ...]
Box = tuple[range, ...]
"""A half-open region of a tensor, one range per axis."""


def whole_box(shape: Shape) -> Box:
    return tuple(map(range, shape))


def box_shape(box: Box) -> Shape:
    return tuple(map(len, box))


@lru_cache(maxsize=4096)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def unravel(index: int, shape: Shape) -> Shape:
    return tuple(
        index // stride % length
        for stride, length in zip(row_major_strides(shape), shape, strict=True)
    )


def flat_span(box: Box, shape: Shape) -> range:
    """The row-major positions from a box's first element to its last.

    The box is contiguous when the span is as long as the box has elements.
    """
    first = last = 0
    for axis, stride in zip(box, row_major_strides(shape), strict=True):
        first += axis.start * stride
        last += (axis.stop - 1) * stride
    return range(first, last + 1)


def flat_boxes(shape: Shape, span: range) -> Iterator[Box]:
    """The fewest contiguous boxes that cover these row-major positions, in order."""
    if not shape:
        yield from [()] * len(span)
        return
    strides = row_major_strides(shape)
    position = span.start
    while position < span.stop:
        left = span.stop - position
        axis = next(a for a, step in enumerate(strides) if position % step == 0 and step <= left)
        corner = unravel(position, shape)
        count = min(left // strides[axis], shape[axis] - corner[axis])
        yield (
            *(range(index, index + 1) for index in corner[:axis]),
            range(corner[axis], corner[axis] + count),
            *whole_box(shape[axis + 1 :]),
        )
        position += count * strides[axis]
