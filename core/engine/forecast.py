"""Predicting how much of the update a plan will keep, from a sample of its rows."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from math import gcd

from ..errors import CancelledError
from ..geometry import Mosaic
from ..plan.physical import Piecework, Weight
from ..plan.plan import Plan
from ..storage.codecs import BlockCodec, ScaledCodec
from ..storage.tensors import CODES
from .devices import cpu_device
from .lane import Lane
from .ledger import Ledger
from .report import Fidelity
from .rounding import Tally
from .segments import segments
from .tiles import Tiler
from .updates import PatchIndex

_SAMPLES = 48
_SAMPLE_SIZE = 1 << 18
_GOLDEN = 0.6180339887


def forecast(plan: Plan, cancel: threading.Event | None = None) -> Fidelity | None:
    """None if the plan changes nothing. Raises `CancelledError` once `cancel` is set."""
    keys = [key for key in plan.changed_by() if plan.tensors[key].size]
    if not keys:
        return None
    device = cpu_device(plan)
    patches = PatchIndex(plan.model.checkpoint.tensors, plan.patches)
    tiler = Tiler(patches, device.sizes, plan.recipe.rounding, plan.recipe.seed)
    tallies = []
    with closing(device.lane(Ledger())) as lane, lane.running():
        for key, weight in _chosen(plan, keys):
            for sample, share in _samples(plan, key, patches):
                if cancel and cancel.is_set():
                    raise CancelledError
                sums = _rounded(plan, key, sample, tiler, lane)[:3]
                tallies.append(Tally(*(each * weight / share for each in sums), clipped=0))
    return Fidelity.of(tallies)


def _chosen(plan: Plan, keys: list[str]) -> list[tuple[str, float]]:
    """Tensors drawn by size, each with how many like it that it stands for."""
    if len(keys) <= _SAMPLES:
        return [(key, 1.0) for key in keys]
    sizes = [plan.tensors[key].size for key in keys]
    ends = list(accumulate(sizes))
    # Even spacing could fall on the same layer of every block.
    places = ((draw + draw * _GOLDEN % 1) / _SAMPLES * ends[-1] for draw in range(_SAMPLES))
    drawn = Counter(bisect_right(ends, place) for place in places)
    return [(keys[at], times * ends[-1] / _SAMPLES / sizes[at]) for at, times in drawn.items()]


def _samples(plan: Plan, key: str, patches: PatchIndex) -> Iterator[tuple[Mosaic, float]]:
    """Rows from the middle of the tensor's patched parts, and the share of each part they are."""
    mosaic, encoding = plan.tensors[key], plan.encodings.get(key)
    if mosaic.size <= _SAMPLE_SIZE or len(mosaic.shape) < 2:
        yield mosaic, 1.0
        return
    row = mosaic.size // mosaic.shape[0]
    grain = 1
    if encoding and isinstance(encoding.codec, BlockCodec):
        grain = encoding.codec.count // gcd(row, encoding.codec.count)
    parts = [each for each in segments(mosaic, patches.on(mosaic.sources)) if each.patched]
    spans = [(part.start, part.values.size) for part in parts]
    if not 0 < len(spans) <= 4:
        spans = [(0, mosaic.size)]
    for start, size in spans:
        count = max(1, min(size, _SAMPLE_SIZE // len(spans)) // row // grain) * grain
        top = max(0, start + (size - count * row) // 2) // row // grain * grain
        sample = mosaic.slice(0, range(mosaic.shape[0])[top : top + count])
        yield sample, min(1.0, sample.size / size)


def _rounded(plan: Plan, key: str, sample: Mosaic, tiler: Tiler, lane: Lane) -> Tally:
    output: Mosaic | Piecework = sample
    if encoding := plan.encodings.get(key):
        codec = encoding.codec
        if isinstance(codec, ScaledCodec) and len(sample.shape) == 2 and not codec.is_per_tensor:
            codec = replace(codec, group=(1, codec.group[1]))  # a sample cuts across blocks
        _, shape, dtype = codec.parts(key, sample.shape)[CODES]
        output = Piecework(shape, dtype, Weight(key, sample, codec))
    total = Tally()
    for tile in tiler.tiles(key, output):
        total = total.plus(tile.fill(lane, lane.buffer("out", tile.size)) or Tally())
    return total
