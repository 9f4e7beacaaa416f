"""Choosing where a job computes, and how many lanes its budgets pay for."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import psutil

from ..errors import RefusalError
from ..plan.plan import Plan
from ..plan.recipe import Resources
from ..units import format_size
from .cpu.lane import CpuLane
from .gpu_advice import gpu_advice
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

MIN_VRAM = 200_000_000
"""What one lane may hold on a GPU: a cell in and out, its update and their temporaries."""
_GPU_CELL = 8 * _MIB
_GPU_LANE_BYTES = 100_000_000
_GPU_LANES = 6
_ROOMY_LANES = 3
_GPU_START_SECONDS = 5
_DISK_BYTES_PER_SECOND = 2e9


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    lanes: int
    sizes: TileSizes
    lane: Callable[[Ledger], Lane]


def check_resources(resources: Resources) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", resources.device.lower()):
        remedy = "Choose from auto, cpu, cuda, cuda:N and mps."
        raise RefusalError(f"there is no device {resources.device!r}", remedy=remedy)
    if resources.memory < MIN_MEMORY:
        raise RefusalError(f"the memory budget must be at least {format_size(MIN_MEMORY)}")
    if resources.vram is not None and resources.vram < MIN_VRAM:
        raise RefusalError(f"the GPU memory budget must be at least {format_size(MIN_VRAM)}")
    if resources.threads is not None and resources.threads < 1:
        raise RefusalError("a job needs at least one thread")


def choose_device(
    plan: Plan, name: str | None = None, *, home: str | None = None, roomy: bool = False
) -> Device:
    """`name` overrides the recipe's. `home` is the device that holds all inputs and outputs, if
    they are in memory. A `roomy` GPU rounds in the same cells as if it were that home."""
    resources = plan.recipe.resources
    check_resources(resources)
    name = name or resources.device.lower()
    if name == "auto":
        name = "cuda" if _gpu_is_faster(plan) else "cpu"
    return cpu_device(plan) if name == "cpu" else _gpu_device(plan, name, home, roomy)


def cpu_device(plan: Plan) -> Device:
    resources = plan.recipe.resources
    shared, own = _factor_room(plan, _TILE)
    room, lane_bytes = resources.memory - shared, _LANE_BYTES + own
    # Two lanes more than cores keep the cores busy while the disk is waited for.
    wanted = min(_BAND_LANES if _needs_bands(plan) else _MAX_LANES, _usable_cores() + 2)
    if plan.is_mostly_tiny:
        wanted = 1  # more threads would only fight over the interpreter
    lanes = max(1, min(resources.threads or wanted, room // lane_bytes))
    band = _TILE + max(0, room // lanes - lane_bytes)
    return Device("cpu", lanes, TileSizes(_CPU_CELL, _TILE, band), CpuLane)


def _gpu_device(plan: Plan, name: str, home: str | None, roomy: bool) -> Device:
    import torch

    from .gpu.lane import GpuLane, best_maths

    name = "cuda:0" if name == "cuda" else name
    usable = [each for each, _ in available_devices()]
    if name not in usable and name.removesuffix(":0") not in usable:
        built = "This torch was built without CUDA. " if not torch.version.cuda else ""
        remedy = f"{built}Choose from {', '.join(usable)}."
        raise RefusalError(f"the device {name} is not available", remedy=remedy)
    device = torch.device("mps:0" if name == "mps" else name)
    resources = plan.recipe.resources
    if resources.memory < _GPU_LANE_BYTES:
        raise RefusalError(f"a GPU needs a memory budget of {format_size(_GPU_LANE_BYTES)} or more")
    # Tensors in memory need no host buffers, and large cells save time in Python.
    low_rank = all(patch.operation.rank for patch in plan.patches)
    cell = _GPU_CELL
    if (home or roomy) and low_rank and resources.vram is None:
        cell *= 16 if home == name or roomy else 4
    # With no copies to overlap, more threads would only wait for the interpreter.
    wanted = resources.threads or (1 if home == name else _ROOMY_LANES if roomy else _GPU_LANES)
    lanes = min(wanted, resources.memory // _GPU_LANE_BYTES)
    if resources.vram is not None:
        shared, own = _factor_room(plan, cell)
        lanes = min(lanes, (resources.vram - 2 * shared) // (MIN_VRAM + 2 * own))
    # Apple's GPU has one queue, and its backend is not safe to drive from several threads.
    lanes = 1 if device.type == "mps" else max(1, lanes)
    sizes = TileSizes(cell, 2 * cell, resources.memory // lanes - _GPU_LANE_BYTES + 2 * cell)
    return Device(name, lanes, sizes, partial(GpuLane, device, best_maths(device)))


def _gpu_is_faster(plan: Plan) -> bool:
    """A GPU pays when the CPU would keep the disk waiting for longer than CUDA takes to start."""
    nanoseconds = sum(
        patch.frame.size * (0.3 + 0.008 * rank if (rank := patch.operation.rank) else 2.0)
        for patch in plan.patches
    )
    cpu_seconds = nanoseconds / 1e9 / min(_MAX_LANES, _usable_cores())
    if cpu_seconds < plan.size / _DISK_BYTES_PER_SECOND + _GPU_START_SECONDS:
        return False
    if plan.recipe.resources.memory < _GPU_LANE_BYTES or not shutil.which("nvidia-smi"):
        return False
    has_card = any(name.startswith("cuda") for name, _ in available_devices())
    return has_card and gpu_advice() is None


def available_devices() -> list[tuple[str, str]]:
    """Names and titles. This imports torch."""
    import torch

    cards = range(torch.cuda.device_count())
    found = [(f"cuda:{index}", torch.cuda.get_device_name(index)) for index in cards]
    apple = [("mps", "Apple GPU")] if torch.backends.mps.is_available() else []
    return [("auto", "Automatic"), ("cpu", "CPU"), *found, *apple]


def _needs_bands(plan: Plan) -> bool:
    """Large permuted tensors want few lanes with large buffers."""
    return any(
        len(piece.runs) > 1 and piece.runs[0].stride < piece.runs[-1].stride and piece.size > _TILE
        for mosaic in plan.tensors.values()
        for piece in mosaic.pieces
    )


def _usable_cores() -> int:
    process = psutil.Process()
    return (
        len(process.cpu_affinity() or [0])
        if hasattr(process, "cpu_affinity")
        else psutil.cpu_count() or 1
    )


def _factor_room(plan: Plan, tile: int) -> tuple[int, int]:
    """Room for the factors in use: those of two large tensors, and a small one's for each lane."""
    sizes, tensors = plan.factor_bytes, plan.model.checkpoint.tensors
    shares = (size * tile // max(tile, prod(tensors[key].shape)) for key, size in sizes.items())
    return 2 * max(sizes.values(), default=0), max(shares, default=0)
