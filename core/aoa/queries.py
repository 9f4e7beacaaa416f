"""Where a part of an output comes from, and where a part of a source goes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from ..collector import collector_paused
from ..dtypes import DType
from ..errors import RefusalError
from ..geometry import Box, Mosaic, Piece, Shape, box_shape, invert, row_major_strides, whole_box
from .errors import nearest
from .namespace import TensorLike

Region = tuple[range | slice, ...]
"""A box that may use slices and leave out its last axes."""


@dataclass(frozen=True, slots=True)
class Slice:
    """`destination[destination_box] = source[source_box].transpose(permutation)`, then `casts`.

    `permutation` is None when no transposition does it. The elements are then `reshaped`, and
    `interleaved` too if they do not fill both boxes. `piece` has their exact places in any case.
    """

    source: str
    source_shape: Shape
    source_box: Box
    destination: str
    destination_shape: Shape
    destination_box: Box
    permutation: Shape | None
    piece: Piece

    @property
    def casts(self) -> tuple[DType, ...]:
        return self.piece.casts

    @property
    def size(self) -> int:
        return self.piece.size

    @property
    def interleaved(self) -> bool:
        boxes = (self.source_box, self.destination_box)
        return any(prod(box_shape(box)) != self.size for box in boxes)

    @property
    def reshaped(self) -> bool:
        return self.permutation is None

    @property
    def source_text(self) -> str:
        return self.source + box_text(self.source_box, self.source_shape)

    @property
    def destination_text(self) -> str:
        return self.destination + box_text(self.destination_box, self.destination_shape)

    @property
    def operations(self) -> tuple[str, ...]:
        """Labels for what happens on the way, such as `("transpose", "bf16")`."""
        casts = tuple(dtype.label for dtype in self.casts)
        if self.permutation is None:
            return ("interleave" if self.interleaved else "reshape", *casts)
        if self.permutation == (1, 0):
            return ("transpose", *casts)
        if list(self.permutation) != sorted(self.permutation):
            return (f"permute {list(self.permutation)}", *casts)
        return casts

    def __str__(self) -> str:
        how = f" ({', '.join(self.operations)})" if self.operations else ""
        return f"{self.source_text} -> {self.destination_text}{how}"


def box_text(box: Box, shape: Shape) -> str:
    """`[0:3072, :]`, or nothing for the whole tensor."""
    axes = [
        ":" if len(span) == length else f"{span.start}:{span.stop}"
        for span, length in zip(box, shape, strict=True)
    ]
    return "" if axes.count(":") == len(axes) else f"[{', '.join(axes)}]"


def shard_box(shape: Shape, axis: int, index: int, count: int) -> Box:
    """Shard `index` of `count` along an axis, cut as `torch.chunk` cuts: the last may be short."""
    if not (-len(shape) <= axis < len(shape) and 0 <= index < count):
        raise RefusalError(f"{list(shape)} has no shard {index} of {count} on axis {axis}")
    box, width = list(whole_box(shape)), -(-shape[axis] // count)
    box[axis] = box[axis][index * width : (index + 1) * width]
    return tuple(box)


def slices_of(
    name: str, tensor: Mosaic, sources: Mapping[str, TensorLike], box: Region = ()
) -> list[Slice]:
    """The source slices that fill a box of the output `name`. Zeros have no slice."""
    pieces = _within(tensor.pieces, _checked(box, name, tensor.shape)) if box else tensor.pieces
    found = []
    for piece in pieces:
        source, source_shape = piece.source, tuple(sources[piece.source].shape)
        for like in _nameless_slices(piece[1:], tensor.shape, source_shape):
            part = Piece(source, *like.piece[1:])
            found.append(
                Slice(
                    source,
                    source_shape,
                    like.source_box,
                    name,
                    tensor.shape,
                    like.destination_box,
                    like.permutation,
                    part,
                )
            )
    return found


@lru_cache(maxsize=4096)
def _nameless_slices(layout: tuple, shape: Shape, source_shape: Shape) -> tuple[Slice, ...]:
    """A model's layers differ in their names alone, so the geometry is worked out once."""
    return tuple(_slices(Piece("", *layout), "", shape, source_shape))


@collector_paused()
def slice_table(tensors: Mapping[str, Mosaic], sources: Mapping[str, TensorLike]) -> list[Slice]:
    """Every slice of every output."""
    return [found for name, tensor in tensors.items() for found in slices_of(name, tensor, sources)]


def destinations_of(
    source: str, tensors: Mapping[str, Mosaic], sources: Mapping[str, TensorLike], box: Region = ()
) -> list[Slice]:
    """The slices of the outputs that a box of a source tensor fills."""
    if source not in sources:
        closest = nearest(source, sources)
        remedy = f"The nearest key is {closest}." if closest else ""
        raise RefusalError(f"there is no tensor named {source}", remedy=remedy)
    shape = tuple(sources[source].shape)
    wanted = _checked(box, source, shape)
    return [
        found
        for name, tensor in tensors.items()
        for piece in tensor.pieces
        if piece.source == source
        for taken in _within(invert(piece, name, tensor.shape, shape), wanted)
        for found in _paired(taken, piece, name, tensor.shape, shape)
    ]


def _checked(region: Region, name: str, shape: Shape) -> Box:
    box = list(whole_box(shape))
    for axis, span in enumerate(region):
        if axis < len(shape) and isinstance(span, slice):
            span = box[axis][span]
        if axis >= len(shape) or span.step != 1 or span.start < 0 or span.stop > shape[axis]:
            raise RefusalError(f"{name} {list(shape)} has no {span} on axis {axis}")
        box[axis] = range(span.start, span.stop)
    return tuple(box)


def _within(pieces: tuple[Piece, ...], box: Box) -> tuple[Piece, ...]:
    for axis, span in enumerate(box):
        pieces = tuple(part for piece in pieces if span for part in piece.clip(axis, span))
    return pieces


def _slices(piece: Piece, name: str, shape: Shape, source_shape: Shape) -> Iterator[Slice]:
    taken = invert(piece, name, shape, source_shape)
    if len(taken) == 1:
        yield _slice(piece, taken[0], name, shape, source_shape)
        return
    for part in taken:
        yield from _paired(part, piece, name, shape, source_shape)


def _paired(
    taken: Piece, whole: Piece, name: str, shape: Shape, source_shape: Shape
) -> Iterator[Slice]:
    """Slices for a part of the piece `whole`, given as seen from the source."""
    parts = invert(taken, whole.source, source_shape, shape)
    for part in parts:
        piece = part._replace(casts=whole.casts)
        if len(parts) == 1:
            yield _slice(piece, taken, name, shape, source_shape)
        else:
            yield from _slices(piece, name, shape, source_shape)


def _slice(piece: Piece, taken: Piece, name: str, shape: Shape, source_shape: Shape) -> Slice:
    source_box, box = taken.box, piece.box
    order = _permutation(piece, box, source_box, source_shape)
    return Slice(piece.source, source_shape, source_box, name, shape, box, order, piece)


def _permutation(piece: Piece, box: Box, source_box: Box, source_shape: Shape) -> Shape | None:
    if len(box) != len(source_box):
        return None
    strides = row_major_strides(source_shape)
    axes = {(len(span), strides[a]): a for a, span in enumerate(source_box) if len(span) > 1}
    order = {}
    for axis, span in enumerate(box):
        runs = [run for run in piece.runs if run.axis == axis]
        if runs:
            stride = runs[-1].stride
            is_even = all(run.stride == run.step * stride for run in runs)
            if not is_even or prod(run.length for run in runs) != len(span):
                return None
            if (len(span), stride) not in axes:
                return None
            order[axis] = axes.pop((len(span), stride))
    spare = (axis for axis, span in enumerate(source_box) if len(span) == 1)
    return None if axes else tuple(order[a] if a in order else next(spare) for a in range(len(box)))
