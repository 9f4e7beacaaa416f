"""Running a tool's work on the CPU's lanes, within the memory budget."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypedDict, TypeVar

from ..dtypes import DType
from ..engine.devices import Device, check_resources, cpu_device
from ..engine.lane import Lane
from ..engine.rounding import Tally
from ..engine.workers import Monitor, Progress, Ring, Task, run_tasks
from ..errors import RefusalError
from ..families import NATIVE, Component, Model
from ..geometry import Mosaic
from ..plan.planner import make_plan
from ..plan.recipe import Recipe, Resources
from ..storage import AssembledTensor, Checkpoint
from ..units import format_size

_Result = TypeVar("_Result")


class Running(TypedDict, total=False):
    progress: Callable[[Progress], object] | None
    cancel: threading.Event | None


def plain_model(checkpoint: Checkpoint) -> Model:
    """Of no family, whatever its names suggest."""
    rest = Component(checkpoint, "other", None, NATIVE, "", tuple(checkpoint.tensors))
    return Model(checkpoint, (rest,))


def cpu_lanes(resources: Resources, lane_bytes: int = 1) -> Device:
    check_resources(resources)
    if lane_bytes > resources.memory:
        raise RefusalError(
            f"the largest layer needs {format_size(lane_bytes)} at this rank, and the memory "
            f"budget is {format_size(resources.memory)}",
            remedy="Allow more with --memory, or choose a lower rank.",
        )
    # A job with nothing to compute gets as many lanes as the cores and the options allow.
    nothing = Checkpoint(None, {"": AssembledTensor(Mosaic((0,), DType.F32, ()), {})})
    idle = make_plan(Recipe(resources=resources), plain_model(nothing), [])
    device = cpu_device(idle)
    return replace(device, lanes=min(device.lanes, resources.memory // lane_bytes))


def map_on_lanes(
    works: Iterable[tuple[int, Callable[[Lane], _Result]]], device: Device, monitor: Monitor
) -> list[_Result]:
    """The results, in order, of functions that each count for so many bytes of progress."""
    results: dict[int, _Result] = {}

    def run(index: int, work: Callable[[Lane], _Result], lane: Lane) -> list[tuple[str, Tally]]:
        results[index] = work(lane)
        return []

    tasks = (Task(size, partial(run, index, work)) for index, (size, work) in enumerate(works))
    with closing(Ring(device, monitor.ledger)) as ring:
        run_tasks(tasks, ring, monitor)
    return [results[index] for index in range(len(results))]
