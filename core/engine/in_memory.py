"""Carrying out a plan into tensors instead of files, with the same tiles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..plan.plan import Plan
from .arrays import Array, tensor_codes
from .devices import choose_device
from .lane import Lane
from .rounding import Tally
from .tiles import Tile, Tiler
from .updates import PatchIndex
from .workers import Monitor, Task, run_tasks


def fill_tensors(plan: Plan, targets: Mapping[str, Any], monitor: Monitor) -> None:
    """Write some of the plan's outputs into contiguous tensors, each computed where it lives."""
    by_device: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, target in targets.items():
        by_device[str(target.device)][key] = target
    for name, own in by_device.items():
        device = choose_device(replace(plan.recipe.resources, device=name), plan.patches)
        patches = PatchIndex(plan.model.checkpoint.tensors, plan.patches)
        tiler = Tiler(patches, device.sizes, plan.recipe.rounding, plan.recipe.seed)
        run_tasks(_tasks(plan, own, tiler), device, monitor)


def _tasks(plan: Plan, targets: Mapping[str, Any], tiler: Tiler) -> Iterator[Task]:
    for key, target in targets.items():
        mosaic = plan.tensors[key]
        codes, start = tensor_codes(target.detach(), mosaic.dtype), 0
        for tile in tiler.tiles(key, mosaic):
            stop = start + tile.size * 8 // mosaic.dtype.bits
            yield Task(tile.size, partial(_fill, tile, codes[start:stop]))
            start = stop


def _fill(tile: Tile, out: Array, lane: Lane) -> list[tuple[str, Tally]]:
    tally = tile.fill(lane, out)
    return [(tile.key, tally)] if tally else []
