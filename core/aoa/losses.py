"""Which source tensors a program has thrown away, wholly or in part."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from ..geometry import Box, Piece, Shape, invert, whole_box
from .namespace import TensorLike, Value


def losses(
    sources: Mapping[str, TensorLike], thrown_away: Sequence[Value], outputs: Mapping[str, Value]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The source keys of which nothing is left, and those of which a part is."""
    lost = [tensor for value in thrown_away for tensor in value.tensors.values()]
    kept: dict[str, list[tuple[Piece, Shape]]] = {key: [] for t in lost for key in t.sources}
    for tensor in (tensor for value in outputs.values() for tensor in value.tensors.values()):
        for piece in tensor.pieces:
            if piece.source in kept:
                kept[piece.source].append((piece, tensor.shape))
    # An empty tensor has no pieces to follow.
    vanished = {value.position for value in thrown_away} - {v.position for v in outputs.values()}
    dropped, partly = [], []
    for position, (key, source) in enumerate(sources.items()):
        if kept.get(key) == [] or (position in vanished and 0 in source.shape):
            dropped.append(key)
        elif key in kept and not _covered(tuple(source.shape), kept[key]):
            partly.append(key)
    return tuple(dropped), tuple(partly)


def _covered(shape: Shape, pieces: list[tuple[Piece, Shape]]) -> bool:
    sizes = [piece.size for piece, _ in pieces]
    if prod(shape) in sizes:
        return True
    if sum(sizes) < prod(shape):
        return False
    gaps = [whole_box(shape)]
    for piece, destination in pieces:
        for part in invert(piece, "", destination, shape):
            for box in part.solid_boxes():
                gaps = [rest for gap in gaps for rest in _without(gap, box)]
    return not gaps


def _without(box: Box, hole: Box) -> Iterator[Box]:
    if any(a.stop <= b.start or b.stop <= a.start for a, b in zip(box, hole, strict=True)):
        yield box
        return
    for axis, (own, cut) in enumerate(zip(box, hole, strict=True)):
        for side in (range(own.start, cut.start), range(cut.stop, own.stop)):
            if side:
                yield (*box[:axis], side, *box[axis + 1 :])
        shared = range(max(own.start, cut.start), min(own.stop, cut.stop))
        box = (*box[:axis], shared, *box[axis + 1 :])
