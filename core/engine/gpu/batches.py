"""Whole tensors in memory, several to a task.

A card makes a matrix in the time that Python takes to wait for it once. So a batch starts all its
kernels before it reads any tally, and looks for NaN in the factors only if a tally shows one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

import torch

from ...geometry import Mosaic
from ...plan.physical import Output
from ...storage import MemoryTensor
from ..arrays import assign, tensor_codes
from ..lane import Codes, Product
from ..rounding import Tally, check_update, first_counter
from ..segments import segments
from ..tiles import Tiler
from ..updates import PatchIndex
from ..workers import Task
from .lane import Cell, GpuLane

_BATCH = 16
"""A batch holds its tensors' factors until it ends."""


class _Whole(NamedTuple):
    key: str
    mosaic: Mosaic
    source: torch.Tensor
    target: torch.Tensor


def batches(
    outputs: Mapping[str, Output], targets: dict[str, Any], tiler: Tiler, lanes: int
) -> Iterator[Task]:
    """Tasks for the targets that suit a batch, which are taken out of `targets`."""
    copied, computed = [], []
    # Several lanes mean that tensors cross the bus, where each should go as soon as it can.
    size = _BATCH if lanes == 1 else 1
    for key, target in list(targets.items()):
        if whole := _as_whole(key, outputs[key], target, tiler):
            del targets[key]
            is_copy = not (whole.mosaic.pieces[0].casts or tiler.patches.touches(whole.mosaic))
            (copied if is_copy else computed).append(whole)
        if len(computed) == size:
            yield _task(partial(_compute, tiler), computed)
            computed = []
        if len(copied) == size * size:
            yield _task(_copy, copied)
            copied = []
    yield _task(partial(_compute, tiler), computed)
    yield _task(_copy, copied)


def _task(work: Any, batch: list[_Whole]) -> Task:
    return Task(sum(whole.target.nbytes for whole in batch), partial(work, batch))


def _as_whole(key: str, mosaic: Output, target: torch.Tensor, tiler: Tiler) -> _Whole | None:
    if not isinstance(mosaic, Mosaic) or not mosaic.is_run or tiler.rounding == "best":
        return None
    piece = mosaic.pieces[0]
    source = tiler.patches.tensors[piece.source]
    if (
        isinstance(source, MemoryTensor)
        and source.shape == mosaic.shape
        and source.tensor.is_contiguous()
        and len(piece.casts) <= 1
        and tiler.patches.is_low_rank(piece.source)
    ):
        return _Whole(key, mosaic, source.tensor, target)
    return None


def _copy(batch: list[_Whole], _: GpuLane) -> list[tuple[str, Tally]]:
    for whole in batch:
        whole.target.copy_(whole.source)
    return []


def _compute(tiler: Tiler, batch: list[_Whole], lane: GpuLane) -> list[tuple[str, Tally]]:
    patches, owners = tiler.patches.unshared(), []

    def cells() -> Iterator[Cell]:
        for whole in batch:
            key, mosaic, source, target = whole
            dtype = patches.tensors[mosaic.pieces[0].source].dtype
            codes, result = tensor_codes(source, dtype), tensor_codes(target, mosaic.dtype)
            counter = first_counter(tiler.seed, key)
            for span, update in _updates(lane, patches, mosaic, tiler.sizes.cell):
                part = slice(span.start, span.stop)
                is_all = len(span) == mosaic.size
                base, out = (codes, result) if is_all else (codes[part], result[part])
                if update is None and not mosaic.pieces[0].casts:
                    assign(out, base)
                    continue
                owners.append(whole)
                first = (counter + span.start) % 2**32
                yield Cell(
                    Codes(base, dtype), update, Codes(out, mosaic.dtype), tiler.rounding, first
                )

    tallies = list(zip(lane.round_together(cells()), owners, strict=True))
    for tally, whole in tallies:
        if not isfinite(tally.update_squared):
            # Loaded with their checks, the factors say which of them is at fault.
            [name] = whole.mosaic.sources
            for applied in patches.unshared().on([name]).patches[name]:
                applied.update(lane)
    return [(whole.key, check_update(whole.key, tally)) for tally, whole in tallies]


def _updates(
    lane: GpuLane, patches: PatchIndex, mosaic: Mosaic, cell_size: int
) -> Iterator[tuple[range, Any]]:
    """Each cell's span of the tensor, and its update."""
    name, size = mosaic.pieces[0].source, mosaic.size
    # Most matrices are one cell of one segment, and cutting them up would take half the time.
    if size <= cell_size and (parts := patches.whole_factors(lane, name)):
        yield range(size), Product(lane.stack(parts), range(mosaic.shape[0]))
        return
    for segment in segments(mosaic, patches.on([name])):
        for cell in segment.cells(cell_size):
            span = range(segment.start + cell.start, segment.start + cell.stop)
            yield span, segment.update(lane, cell)
