"""Whole tensors in memory, several to a task.

A card makes a matrix in the time that Python takes to wait for it once. So a batch starts all its
kernels before it reads any tally, and looks for NaN in the factors only if a tally shows one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from math import isfinite
from typing import Any, NamedTuple

import torch

from ...adapters.layer import as_matrix
from ...adapters.update import Factors
from ...dtypes import DType
from ...geometry import Mosaic
from ...plan.patches import Patch
from ...plan.physical import Output
from ...storage import MemoryTensor
from ..arrays import torch_code_type
from ..lane import Codes, Product
from ..noise import first_counter
from ..rounding import Tally, check_update
from ..segments import segments
from ..tiles import Tiler
from ..updates import are_whole_loras, factors_in_files, whole_factors
from ..workers import Task
from .fetching import fetch_together
from .lane import Cell, GpuLane

_BATCH = 256
_STACKED_TOGETHER = 16
"""More would save launches, but keep the card waiting at the start of each batch."""


class _Whole(NamedTuple):
    key: str
    mosaic: Mosaic
    source: MemoryTensor
    target: torch.Tensor
    patches: Sequence[Patch]


def batches(
    outputs: Mapping[str, Output], targets: dict[str, Any], tiler: Tiler, lanes: int
) -> Iterator[Task]:
    """Tasks for the targets that suit a batch, which are taken out of `targets`."""
    copied: dict[DType, list[_Whole]] = defaultdict(list)
    computed: list[_Whole] = []
    for key, target in list(targets.items()):
        if whole := _as_whole(key, outputs[key], target, tiler):
            del targets[key]
            is_copy = not (whole.patches or whole.mosaic.pieces[0].casts)
            (copied[whole.source.dtype] if is_copy else computed).append(whole)
    # Several lanes mean that tensors cross the bus, where each should go as soon as it can.
    most = _BATCH if lanes == 1 else 1
    if lanes == 1:  # the largest first, so that the card has work while Python starts the rest
        computed.sort(key=lambda whole: (-whole.mosaic.size, whole.mosaic.shape))
    for batch in _cut(computed, most, tiler.sizes.cell // 2):
        yield _task(partial(_compute_in_parts, tiler), batch)
    for alike in copied.values():
        for start in range(0, len(alike), most):
            yield _task(_copy, alike[start : start + most])


def _cut(wholes: list[_Whole], most: int, room: int) -> Iterator[list[_Whole]]:
    """A batch holds its tensors' factors until it ends, and has `room` for so many values."""
    batch, held = [], 0
    for whole in wholes:
        batch.append(whole)
        rank = sum([patch.operation.rank or 0 for patch in whole.patches])
        held += rank * sum(as_matrix(whole.mosaic.shape))
        if len(batch) == most or held >= room or whole is wholes[-1]:
            yield batch
            batch, held = [], 0


def _task(work: Any, batch: list[_Whole]) -> Task:
    return Task(sum([whole.target.nbytes for whole in batch]), partial(work, batch))


def _as_whole(key: str, mosaic: Output, target: torch.Tensor, tiler: Tiler) -> _Whole | None:
    if not isinstance(mosaic, Mosaic) or not mosaic.is_run or tiler.rounding == "best":
        return None
    piece = mosaic.pieces[0]
    source, patches = tiler.patches.tensors[piece.source], tiler.patches.of(piece.source)
    if (
        isinstance(source, MemoryTensor)
        and source.shape == mosaic.shape
        and source.tensor.is_contiguous()
        and len(piece.casts) <= 1
        and (not patches or all(patch.operation.rank for patch in patches))
    ):
        return _Whole(key, mosaic, source, target, patches)
    return None


def _copy(batch: list[_Whole], _: GpuLane) -> list[tuple[str, Tally]]:
    """A few launches for all. As codes, which no conversion in that kernel can change."""
    code = torch_code_type(batch[0].source.dtype)
    targets = [whole.target.view(code) for whole in batch]
    sources = [whole.source.tensor.view(code) for whole in batch]
    torch._foreach_copy_(targets, sources)  # pyright: ignore[reportPrivateImportUsage]
    return []


def _compute_in_parts(tiler: Tiler, batch: list[_Whole], lane: GpuLane) -> list[tuple[str, Tally]]:
    """A card that its model nearly fills has no room for a whole batch's factors."""
    if len(batch) == 1:
        return _compute(tiler, batch, lane)
    with suppress(torch.OutOfMemoryError):
        return _compute(tiler, batch, lane)
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return [each for half in halves for each in _compute_in_parts(tiler, half, lane)]


def _compute(tiler: Tiler, batch: list[_Whole], lane: GpuLane) -> list[tuple[str, Tally]]:
    patches, owners = tiler.patches.unshared(), []

    def cells() -> Iterator[Cell]:
        for whole, product in _products(lane, batch, tiler.sizes.cell):
            key, mosaic, source, target, _ = whole
            base, out = _codes(source.tensor, source.dtype), _codes(target, mosaic.dtype)
            counter = first_counter(tiler.seed, key)
            if product:
                owners.append(whole)
                yield Cell(base, product, out, tiler.rounding, counter)
                continue
            for segment in segments(mosaic, patches.on(mosaic.sources)):
                for cell in segment.cells(tiler.sizes.cell):
                    part = slice(segment.start + cell.start, segment.start + cell.stop)
                    before, after = (Codes(each.array[part], each.dtype) for each in (base, out))
                    update = segment.update(lane, cell)
                    if update is None and not mosaic.pieces[0].casts:
                        after.array.copy_(before.array)
                        continue
                    owners.append(whole)
                    yield Cell(
                        before, update, after, tiler.rounding, (counter + part.start) % 2**32
                    )

    tallies = list(zip(lane.round_together(cells()), owners, strict=True))
    for tally, whole in tallies:
        if not isfinite(tally.update_squared):
            # Loaded with their checks, the factors say which of them is at fault.
            [name] = whole.mosaic.sources
            for applied in patches.unshared().on([name]).patches[name]:
                applied.update(lane)
    return [(whole.key, check_update(whole.key, tally)) for tally, whole in tallies]


def _codes(tensor: torch.Tensor, dtype: DType) -> Codes:
    return Codes(tensor.as_strided((tensor.numel(),), (1,)).view(torch_code_type(dtype)), dtype)


def _products(
    lane: GpuLane, batch: list[_Whole], cell_size: int
) -> Iterator[tuple[_Whole, Product | None]]:
    """Each tensor with its update, if that is one cell of one segment, as most are."""
    plain = []
    for whole in batch:
        patches, mosaic = whole.patches, whole.mosaic
        if patches and mosaic.size <= cell_size and are_whole_loras(patches, mosaic.shape):
            plain.append(whole)
        else:
            yield whole, None
    fetched = fetch_together(lane, factors_in_files(p for whole in plain for p in whole.patches))
    for start in range(0, len(plain), _STACKED_TOGETHER):
        loaded = [
            (whole, whole_factors(lane, whole.patches, fetched))
            for whole in plain[start : start + _STACKED_TOGETHER]
        ]
        for _, alike in groupby(loaded, _make_up):
            wholes, factors = zip(*alike, strict=True)
            rows = range(wholes[0].mosaic.shape[0])
            for whole, stack in zip(wholes, lane.stack_alike(factors), strict=True):
                yield whole, Product(stack, rows)


def _make_up(loaded: tuple[_Whole, list[Factors]]) -> object:
    whole, parts = loaded
    return whole.mosaic.shape, [(p.up.dtype, p.down.dtype, p.down.shape[0]) for p in parts]
