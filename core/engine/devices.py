"""Choosing where a job computes, and how many lanes its budgets pay for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import psutil

from ..errors import RefusalError
from ..plan.patches import Patch
from ..plan.recipe import Resources
from ..units import format_size
from .cpu.lane import CpuLane
from .lane import Lane
from .ledger import Ledger
from .tiles import TileSizes

MIN_MEMORY = 64_000_000
_MIB = 1 << 20
_CPU_CELL = _MIB
_TILE = 8 * _MIB
# A tile in and out, a cell's update, and the temporaries of kinds that are not low-rank.
_LANE_BYTES = 2 * _TILE + 24 * _MIB
_MAX_LANES = 12
_BAND_LANES = 4


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    lanes: int
    sizes: TileSizes
    lane: Callable[[Ledger], Lane]


def choose_device(resources: Resources, patches: Sequence[Patch], *, bands: bool = False) -> Device:
    """`bands` says that large tensors are permuted, which wants few lanes with large buffers."""
    name = resources.device.lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", name):
        remedy = "Choose from auto, cpu, cuda, cuda:N and mps."
        raise RefusalError(f"there is no device {resources.device!r}", remedy=remedy)
    if resources.memory < MIN_MEMORY:
        raise RefusalError(f"the memory budget must be at least {format_size(MIN_MEMORY)}")
    return cpu_device(resources, patches, bands=bands)


def available_devices() -> list[tuple[str, str]]:
    """Names and titles. This imports torch."""
    import torch

    cards = range(torch.cuda.device_count())
    found = [(f"cuda:{index}", torch.cuda.get_device_name(index)) for index in cards]
    apple = [("mps", "Apple GPU")] if torch.backends.mps.is_available() else []
    return [("auto", "Automatic"), ("cpu", "CPU"), *found, *apple]


def cpu_device(resources: Resources, patches: Sequence[Patch], *, bands: bool = False) -> Device:
    room = max(_LANE_BYTES, resources.memory - factor_bytes(patches))
    # Two lanes more than cores keep the cores busy while the disk is waited for.
    wanted = resources.threads or min(_BAND_LANES if bands else _MAX_LANES, usable_cores() + 2)
    lanes = max(1, min(wanted, room // _LANE_BYTES))
    band = room // lanes - _LANE_BYTES + _TILE
    return Device("cpu", lanes, TileSizes(_CPU_CELL, _TILE, band), CpuLane)


def usable_cores() -> int:
    process = psutil.Process()
    return (
        len(process.cpu_affinity() or [0])
        if hasattr(process, "cpu_affinity")
        else psutil.cpu_count() or 1
    )


def factor_bytes(patches: Sequence[Patch]) -> int:
    """Room for the factors in use: those of two tensors, as loaded and as stacked."""
    floats: Counter[str] = Counter()
    for patch in patches:
        shape = patch.frame.shape
        for key in patch.frame.sources:
            floats[key] += (patch.operation.rank or 0) * (sum(shape[:1]) + prod(shape[1:]))
    return 16 * max(floats.values(), default=0)
