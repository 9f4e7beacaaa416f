"""Inner products of LoRAs' updates on one tensor, and the norms of the tensor itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ..adapters.update import Factors
from ..engine.lane import Lane
from ..engine.updates import Applied, PatchedTensors
from ..engine.values import read_floats
from ..geometry import Mosaic
from ..storage import Stored
from .working import Cancel, spans, spread

Pair = tuple[int, int]
_SAMPLES, _SAMPLE = 8, 4096


class _Strip(NamedTuple):
    """A span of the tensor that is an unbroken stretch of a patch's frame, from `first` on."""

    span: range
    first: int


def inner_products(
    lane: Lane, key: str, loras: Mapping[int, PatchedTensors], pairs: Sequence[Pair], cancel: Cancel
) -> dict[Pair, float]:
    """⟨Δᵢ, Δⱼ⟩ on the tensor `key`, from the factors wherever they line up, else tile by tile."""
    found: dict[Pair, float] = {}
    dense: list[Pair] = []
    for i, j in pairs:
        ours, theirs = loras[i].patches[key], loras[j].patches[key]
        terms = [_from_factors(lane, key, a, b) for a in ours for b in theirs]
        found[i, j] = 0.0 if None in terms else sum(filter(None, terms))
        if None in terms:
            dense.append((i, j))
    if dense:
        tensor = loras[dense[0][0]].tensors[key]
        whole = Mosaic.whole(key, tensor.shape, tensor.dtype)
        needed = {lora for pair in dense for lora in pair}
        for span in spans(whole.size, prod(tensor.shape[1:]), cancel):
            updates = {lora: loras[lora].update(lane, whole, span) for lora in needed}
            for i, j in dense:
                found[i, j] += dot(updates[i], updates[j])
    return found


def _from_factors(lane: Lane, key: str, a: Applied, b: Applied) -> float | None:
    if a.patch.operation.rank is None or b.patch.operation.rank is None:
        return None
    if (rows := _common_rows(key, a, b)) is None:
        return None
    if not rows:
        return 0.0
    ours, theirs = a.update(lane), b.update(lane)
    assert isinstance(ours, Factors) and isinstance(theirs, Factors)
    ups = sum(ours.up[left].T @ theirs.up[right] for left, right in rows)
    downs = (ours.down @ theirs.down.T).astype(np.float64)
    scale = ours.scale * a.patch.strength * theirs.scale * b.patch.strength
    return scale * float((ups * downs).sum())


def _common_rows(key: str, a: Applied, b: Applied) -> list[tuple[slice, slice]] | None:
    """The rows of each frame that land on the same elements, or None if they meet otherwise."""
    frame, width = a.patch.frame, a.matrix[1]
    own = sum(piece.size for piece in frame.pieces if piece.source == key)
    if own == frame.size and frame == b.patch.frame:
        return [(slice(None), slice(None))]
    ours, theirs = list(_strips(key, a)), list(_strips(key, b))
    rows = []
    for left in ours:
        for right in theirs:
            if left is None or right is None:
                return None
            start = max(left.span.start, right.span.start)
            size = min(left.span.stop, right.span.stop) - start
            if size <= 0:
                continue
            firsts = [each.first + start - each.span.start for each in (left, right)]
            if b.matrix[1] != width or any(number % width for number in (*firsts, size)):
                return None
            rows.append(tuple(slice(at // width, (at + size) // width) for at in firsts))
    return rows


def _strips(key: str, applied: Applied) -> Iterator[_Strip | None]:
    frame = applied.patch.frame
    for piece in frame.pieces:
        if piece.source == key:
            first = piece.contiguous_at(frame.shape)
            span = range(piece.offset, piece.offset + piece.size)
            yield None if first is None else _Strip(span, first)


def squared_norm(lane: Lane, tensor: Stored, cancel: Cancel) -> float:
    return _sum_of_squares(
        read_floats(lane, tensor, s) for s in spans(prod(tensor.shape), 1, cancel)
    )


def estimated_squared_norm(lane: Lane, tensor: Stored) -> float:
    whole = range(prod(tensor.shape))
    samples = [whole[start : start + _SAMPLE] for start in spread(whole[::_SAMPLE], _SAMPLES)]
    total = _sum_of_squares(read_floats(lane, tensor, span) for span in samples)
    return total * len(whole) / max(1, sum(map(len, samples)))


def squared_update(lane: Lane, key: str, patched: PatchedTensors, cancel: Cancel) -> float:
    """‖Δ‖² of a whole stack, as the engine computes it."""
    tensor = patched.tensors[key]
    whole = Mosaic.whole(key, tensor.shape, tensor.dtype)
    tiles = spans(whole.size, prod(tensor.shape[1:]), cancel)
    return _sum_of_squares(patched.update(lane, whole, span) for span in tiles)


def _sum_of_squares(arrays: Iterable[np.ndarray]) -> float:
    return sum(dot(values, values) for values in arrays)


def dot(left: np.ndarray, right: np.ndarray) -> float:
    """Short float32 sums, added up in float64: quick, and good to about seven digits."""
    whole = len(left) - len(left) % 1024
    runs = np.einsum("ij,ij->i", left[:whole].reshape(-1, 1024), right[:whole].reshape(-1, 1024))
    return float(runs.sum(dtype=np.float64) + left[whole:].astype(np.float64) @ right[whole:])
