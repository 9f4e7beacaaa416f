"""Patches at run time: from each adapter's own frame to the tensors it lands on."""

from __future__ import annotations

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from ..adapters.kinds.lora import LowRank
from ..adapters.layer import as_matrix
from ..adapters.update import Factors, Operation, Update
from ..dtypes import DType
from ..geometry import Box, Mosaic, Piece, Shape, box_shape, flat_span, invert
from ..plan.patches import Patch
from ..storage import FileTensor, Stored
from .arrays import Array
from .gather import Sources, gather
from .lane import Lane
from .values import boxed, load_adapter_tensor, read_floats

_Value = TypeVar("_Value")
_MULTIPLIED_AS_STORED = (DType.F16, DType.BF16, DType.F32)


class Shared(Generic[_Value]):
    """A value that the first lane to need it makes. It lives as long as the tiles that hold it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: _Value | None = None

    def get(self, lane: Lane, make: Callable[[], _Value]) -> _Value:
        with self._lock:
            if self._value is None:
                value = make()
                lane.finish()
                self._value = value
            return self._value


class Applied:
    """A patch, with its place in each tensor and the earlier patches that it has to see."""

    def __init__(self, patch: Patch, before: PatchedTensors, position: int = 0) -> None:
        self.patch, self.position, self.before = patch, position, before
        self.matrix = as_matrix(patch.frame.shape)
        self._update: Shared[Update] = Shared()
        self._stored: Shared[Update] = Shared()

    def placed(self, key: str) -> Mosaic:
        """The tensor `key`, as pieces of this patch's frame."""
        frame, tensor = self.patch.frame, self.before.tensors[key]
        pieces = (
            part
            for piece in frame.pieces
            if piece.source == key
            for part in invert(piece, "", frame.shape, tensor.shape)
        )
        return Mosaic(tensor.shape, tensor.dtype, tuple(pieces))

    def update(self, lane: Lane) -> Update:
        prepare = self.patch.operation.prepare
        return self._update.get(lane, lambda: prepare(_Context(lane, self), self.patch.frame.shape))

    def factors(self, lane: Lane) -> Update:
        """As `update`, for `Lane.stack`. A GPU multiplies plain factors in their stored types."""
        operation = self.patch.operation
        if lane.xp is np or not _is_plain(operation):
            return self.update(lane)
        shape = self.patch.frame.shape
        return self._stored.get(lane, lambda: operation.prepare(_AsStored(lane, {}), shape))

    def sources(self, lane: Lane) -> Sources:
        def fetch(_: Piece, box: Box) -> Array:
            rows, columns = (slice(axis.start, axis.stop) for axis in box)
            delta = self.update(lane).delta(_Context(lane, self), rows, columns)
            if self.patch.strength != 1:
                delta *= self.patch.strength
            return delta

        return Sources(lambda _: self.matrix, fetch, by_span=False)


@dataclass(frozen=True, slots=True)
class PatchedTensors:
    """Some of a model's tensors, and the patches on each in stack order."""

    tensors: Mapping[str, Stored]
    patches: Mapping[str, Sequence[Applied]]

    def update(self, lane: Lane, mosaic: Mosaic, span: range) -> Array:
        """The sum of the patches over a row-major span of a mosaic of these tensors."""
        out = None
        for piece in mosaic.pieces if mosaic.is_run else ():
            key, first = piece.source, piece.offset + span.start
            for applied in self.patches.get(key, ()):
                out = _added(
                    lane, applied, applied.placed(key), range(first, first + len(span)), out
                )
        if out is None:
            out = lane.zeros((len(span),))
            pieces = tuple(piece for piece in mosaic.pieces if self.patches.get(piece.source))
            sources = Sources(self._shape, lambda p, box: self._box(lane, p.source, box), False)
            gather(mosaic._replace(pieces=pieces), span, sources, out, add=True)
        return out

    def values(self, lane: Lane, mosaic: Mosaic) -> Array:
        """The patched values of a mosaic of these tensors, flat.

        A patch that reads its weight asks for the values before it, which doubles the work with
        each patch of the stack unless the lane recalls the last answer.
        """
        on_sources = {applied for key in mosaic.sources for applied in self.patches.get(key, ())}
        stack = sorted(on_sources, key=lambda applied: applied.position)
        if not stack:
            return self._unpatched(lane, mosaic)
        seen, done, values = lane.recalled or (None, [], None)
        if seen != mosaic or done != stack[: len(done)]:
            done, values = [], self._unpatched(lane, mosaic)
        for applied in stack[len(done) :]:
            own = {key: [applied] for key in applied.patch.frame.sources}
            after = PatchedTensors(self.tensors, own).update(lane, mosaic, range(mosaic.size))
            after += values
            done, values = [*done, applied], after
            lane.recalled = (mosaic, done, values)
        out = lane.new(mosaic.size)
        out[...] = values
        return out

    def _unpatched(self, lane: Lane, mosaic: Mosaic) -> Array:
        def fetch(piece: Piece, box: Box) -> Array:
            tensor = self.tensors[piece.source]
            return boxed(read_floats(lane, tensor, flat_span(box, tensor.shape)), box, tensor)

        if mosaic.is_run:
            source, offset = mosaic.pieces[0][:2]
            return read_floats(lane, self.tensors[source], range(offset, offset + mosaic.size))
        out = lane.new(mosaic.size)
        gather(mosaic, range(mosaic.size), Sources(self._shape, fetch, by_span=True), out)
        return out

    def _shape(self, key: str) -> tuple[int, ...]:
        return self.tensors[key].shape

    def _box(self, lane: Lane, key: str, box: Box) -> Array:
        out = None
        for applied in self.patches[key]:
            part = applied.placed(key).crop(box)
            out = _added(lane, applied, part, range(part.size), out)
        assert out is not None
        return out.reshape(box_shape(box))


def _added(lane: Lane, applied: Applied, placed: Mosaic, span: range, total: Array | None) -> Array:
    """`total` plus one patch over a span."""
    width = applied.matrix[1]
    if (
        placed.is_run
        and (first := placed.pieces[0].offset + span.start) % width == len(span) % width == 0
    ):
        # Whole rows of the frame need no moving.
        rows = range(first // width, (first + len(span)) // width)
        delta = applied.sources(lane).fetch(placed.pieces[0], (rows, range(width))).reshape(-1)
        if total is None:
            return delta
        total += delta
        return total
    total = lane.zeros((len(span),)) if total is None else total
    gather(placed, span, applied.sources(lane), total, add=True)
    return total


class PatchIndex:
    """Hands out each patch's one `Applied`, and lets it go when no tile needs it any more."""

    def __init__(self, tensors: Mapping[str, Stored], patches: Sequence[Patch]) -> None:
        self.tensors, self._patches = tensors, patches
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, patch in enumerate(patches):
            for key in patch.frame.sources:
                self._positions[key].append(position)
        self._alive: WeakValueDictionary[int, Applied] = WeakValueDictionary()

    def touches(self, mosaic: Mosaic) -> bool:
        return any(piece.source in self._positions for piece in mosaic.pieces)

    def of(self, key: str) -> Sequence[Patch]:
        positions = self._positions.get(key)
        return [self._patches[at] for at in positions] if positions else ()

    def unshared(self) -> PatchIndex:
        """The same patches, prepared anew for whoever uses this copy."""
        twin = copy.copy(self)
        twin._alive = WeakValueDictionary()
        return twin

    def on(self, keys: Sequence[str], before: int | None = None) -> PatchedTensors:
        limit = len(self._patches) if before is None else before
        patches = {
            key: [self._applied(at) for at in self._positions.get(key, ()) if at < limit]
            for key in keys
        }
        return PatchedTensors(self.tensors, patches)

    def _applied(self, position: int) -> Applied:
        if (applied := self._alive.get(position)) is None:
            patch = self._patches[position]
            read = patch.frame.sources if patch.operation.reads_weight else ()
            applied = self._alive[position] = Applied(patch, self.on(read, position), position)
        return applied


class _Context:
    """`adapters.update.Context` on a lane."""

    def __init__(self, lane: Lane, applied: Applied) -> None:
        self._lane, self._applied = lane, applied
        self.xp = lane.xp

    def load(self, key: str, tensor: Stored, rows: slice | None = None) -> Array:
        return load_adapter_tensor(self._lane, key, tensor, rows)

    def asarray(self, values: Any) -> Array:
        return self._lane.asarray(values)

    def empty(self, shape: tuple[int, ...]) -> Array:
        return self._lane.new(prod(shape)).reshape(shape)

    def finish(self) -> None:
        self._lane.finish()

    def matmul(self, left: Array, right: Array) -> Array:
        return self._lane.matmul(left, right)

    def weight(self, rows: slice, columns: slice) -> Array:
        frame = self._applied.patch.frame.reshape(self._applied.matrix)
        part = frame.crop((range(rows.start, rows.stop), range(columns.start, columns.stop)))
        return self._applied.before.values(self._lane, part).reshape(part.shape)


def _is_plain(operation: Operation) -> bool:
    return isinstance(operation, LowRank) and not operation.mid


def are_whole_loras(patches: Sequence[Patch], shape: Shape) -> bool:
    """Whether each is a plain LoRA on all of a tensor."""
    return all(
        _is_plain(patch.operation) and patch.frame.shape == shape and patch.frame.is_run
        for patch in patches
    )


def factors_in_files(patches: Iterable[Patch]) -> Iterator[FileTensor]:
    """What `whole_factors` would read whole, and hand on in its stored type."""
    for patch in patches:
        lora: Any = patch.operation
        for stored in (lora.up.stored, lora.down.stored) if lora.up_rows is None else ():
            if isinstance(stored, FileTensor) and stored.dtype in _MULTIPLIED_AS_STORED:
                yield stored


def whole_factors(lane: Lane, patches: Sequence[Patch], fetched: dict[Any, Array]) -> list[Factors]:
    """For a GPU's `Lane.stack`. Factors that are already `fetched` are taken out of there."""
    context, parts = _AsStored(lane, fetched), []
    for patch in patches:
        own: Any = patch.operation.prepare(context, patch.frame.shape)
        parts.append(Factors(own.up, own.down, own.scale * patch.strength))
    return parts


class _AsStored(_Context):
    """For operations that only load their factors."""

    def __init__(self, lane: Lane, fetched: dict[Any, Array]) -> None:
        self._lane, self.xp, self._fetched = lane, lane.xp, fetched

    def load(self, key: str, tensor: Stored, rows: slice | None = None) -> Array:
        lane: Any = self._lane
        if tensor.dtype in _MULTIPLIED_AS_STORED:
            values = self._fetched.pop(tensor, None) if rows is None else None
            values = lane.as_stored(tensor, rows) if values is None else values
            if lane.is_finite(values):
                return values
        return super().load(key, tensor, rows)  # which refuses what is not finite
