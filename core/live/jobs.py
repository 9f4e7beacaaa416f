"""What the jobs on tensors in memory have in common."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TypedDict

import torch

from ..adapters import Adapter
from ..dtypes import dtype_label
from ..engine.in_memory import TensorFiller
from ..engine.workers import Monitor, Progress
from ..plan.model_edits import as_names
from ..plan.plan import Plan
from ..plan.planner import LoraSource, open_stack
from ..plan.recipe import LoraEntry, Recipe, Resources

StateDict = dict[str, torch.Tensor]
Layouts = dict[str, tuple[tuple[int, ...], torch.dtype]]


class LiveOptions(TypedDict, total=False):
    rounding: str
    seed: int
    keep_wide: str | Sequence[str]
    skip_absent: bool
    skip_unmatched: bool
    progress: Callable[[Progress], object] | None
    cancel: threading.Event | None


def open_job(
    loras: Iterable[LoraSource],
    options: LiveOptions,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
) -> tuple[Recipe, list[tuple[LoraEntry, Adapter]]]:
    if unknown := options.keys() - LiveOptions.__annotations__.keys():
        raise TypeError(f"unexpected option {min(unknown)!r}")
    recipe = Recipe(
        dtype=dtype_label(dtype),
        keep_wide=as_names(options.get("keep_wide", ())),
        rounding=options.get("rounding", "auto"),
        seed=options.get("seed", 0),
        resources=Resources(device=str(device or "auto")),
    )
    skip_absent, skip_unmatched = options.get("skip_absent"), options.get("skip_unmatched")
    return recipe, open_stack(
        loras, skip_absent=bool(skip_absent), skip_unmatched=bool(skip_unmatched), absolute=True
    )


def output_layouts(plan: Plan) -> Layouts:
    return {k: (m.shape, getattr(torch, m.dtype.torch_name)) for k, m in plan.outputs.items()}


def fits(tensor: torch.Tensor, layout: tuple[tuple[int, ...], torch.dtype]) -> bool:
    return (tuple(tensor.shape), tensor.dtype) == layout


def fill(
    plan: Plan, targets: Mapping[str, torch.Tensor], options: LiveOptions, *, roomy: bool = False
) -> None:
    total = sum(target.nbytes for target in targets.values())
    monitor = Monitor(total, options.get("progress"), options.get("cancel"))
    wait_for_gpus()
    with closing(TensorFiller(plan, monitor.ledger, roomy=roomy)) as filler:
        filler.fill(targets, monitor)
    # The kernels write behind torch's back, and autocast keeps its casts of the old values.
    torch.autograd.graph.increment_version(targets.values())
    torch.clear_autocast_cache()


def wait_for_gpus() -> None:
    """Lanes have streams of their own, which do not wait for the caller's work."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)
