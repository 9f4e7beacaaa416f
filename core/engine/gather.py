"""Filling an array from the pieces of a mosaic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from ..geometry import Box, Mosaic, Piece, Shape, box_shape, flat_boxes, flat_span, invert
from .arrays import Array, assign, element_strides, strided

STRETCH = 1 << 22
"""The most elements asked of a source at once."""


class Sources(NamedTuple):
    """How to get at a mosaic's sources. `fetch` gives a box as an array with any strides.

    A file has to read all that lies between a box's corners, so `by_span` limits that.
    """

    shape: Callable[[str], Shape]
    fetch: Callable[[Piece, Box], Array]
    by_span: bool


def gather(mosaic: Mosaic, span: range, sources: Sources, out: Array, *, add: bool = False) -> None:
    """Put the mosaic's row-major `span` into the flat array `out`, or add it."""
    for box in flat_boxes(mosaic.shape, span):
        part = mosaic.crop(box)
        start = flat_span(box, mosaic.shape).start - span.start
        target = out[start : start + part.size]
        if not add and sum(piece.size for piece in part.pieces) < part.size:
            target[...] = 0
        for piece in part.pieces:
            shape = sources.shape(piece.source)
            for turned in invert(piece, "", part.shape, shape):
                for portion in _portions(turned, shape, sources.by_span):
                    _place(portion, sources.fetch(piece, portion.box), target, add)


def _place(piece: Piece, values: Array, out: Array, add: bool) -> None:
    """`piece` lies in the source, whose box around it is `values`, and points into `out`."""
    runs = sorted(piece.runs, key=lambda run: -run.stride)
    lengths = [run.length for run in runs]
    strides = element_strides(values)
    taken = strided(values, lengths, [run.step * strides[run.axis] for run in runs])
    target = strided(out[piece.offset :], lengths, [run.stride for run in runs])
    if add:
        target += taken
    else:
        assign(target, taken)


def _portions(piece: Piece, shape: Shape, by_span: bool) -> Iterator[Piece]:
    box = piece.box
    cost = len(flat_span(box, shape)) if by_span else prod(box_shape(box))
    if cost <= STRETCH:
        yield piece
        return
    axis, whole = next((axis, each) for axis, each in enumerate(box) if len(each) > 1)
    step = max(1, len(whole) * STRETCH // cost)
    for start in whole[::step]:
        for part in piece.clip(axis, range(start, start + step)):
            yield from _portions(part, shape, by_span)
