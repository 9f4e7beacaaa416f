"""Carrying out a plan into torch tensors instead of files, with the same tiles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ..errors import RefusalError
from ..plan.plan import Plan
from ..storage import MemoryTensor
from .arrays import Array, tensor_codes
from .cpu.lane import CpuLane
from .devices import Device, choose_device
from .gpu.batches import batches
from .lane import DeviceFullError, Lane
from .ledger import Ledger
from .rounding import Tally
from .tiles import Tile, Tiler
from .updates import PatchIndex
from .workers import Monitor, Ring, Task, run_tasks


class TensorFiller:
    """Makes a plan's outputs, a few at a time if wanted, each on the device that is to hold it.

    A recipe that names a device has that one compute the outputs that live on the host.
    """

    def __init__(self, plan: Plan, ledger: Ledger, *, roomy: bool = False) -> None:
        """`roomy` rounds inputs from elsewhere in the large cells of those on the GPU."""
        self._plan, self._ledger, self._roomy = plan, ledger, roomy
        self._patches = PatchIndex(plan.model.checkpoint.tensors, plan.patches)
        self._rings: dict[str, Ring] = {}

    def fill(self, targets: Mapping[str, Any], monitor: Monitor) -> None:
        """Targets are contiguous, have their outputs' shapes and types, and overlap no input."""
        by_place: dict[torch.device, dict[str, Any]] = defaultdict(dict)
        for key, target in targets.items():
            by_place[target.device][key] = target
        recipe = self._plan.recipe
        for place, own in by_place.items():
            ring = self._ring(str(place))
            tiler = Tiler(self._patches, ring.device.sizes, recipe.rounding, recipe.seed)
            try:
                run_tasks(self._tasks(own, tiler, ring.device), ring, monitor)
            except DeviceFullError:
                raise RefusalError(f"{ring.device.name} is out of memory") from None

    def close(self) -> None:
        for ring in self._rings.values():
            ring.close()

    def _ring(self, place: str) -> Ring:
        if place not in self._rings:
            asked = self._plan.recipe.resources.device
            name = asked if place == "cpu" and asked != "auto" else place
            home = torch.device(place)
            together = all(
                isinstance(source, MemoryTensor) and source.tensor.device == home
                for source in self._plan.model.checkpoint.tensors.values()
            )
            device = choose_device(
                self._plan, name, home=place if together else None, roomy=self._roomy
            )
            self._rings[place] = Ring(device, self._ledger)
        return self._rings[place]

    def _tasks(self, targets: dict[str, Any], tiler: Tiler, device: Device) -> Iterator[Task]:
        if device.lane is not CpuLane:
            yield from batches(self._plan.outputs, targets, tiler, device.lanes)
        for key, target in targets.items():
            mosaic = self._plan.outputs[key]
            codes, start = tensor_codes(target.detach(), mosaic.dtype), 0
            for tile in tiler.tiles(key, mosaic):
                stop = start + tile.size * 8 // mosaic.dtype.bits
                yield Task(tile.size, partial(_fill, tile, codes[start:stop]))
                start = stop


def _fill(tile: Tile, out: Array, lane: Lane) -> list[tuple[str, Tally]]:
    tally = tile.fill(lane, out)
    return [(tile.key, tally)] if tally else []
