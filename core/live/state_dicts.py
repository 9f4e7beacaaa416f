"""Fusing tensors that are already in memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..engine.in_memory import fill_tensors
from ..engine.workers import Monitor, Progress
from ..errors import RefusalError
from ..families import Model
from ..geometry import Mosaic
from ..plan.planner import LoraSource, open_stack, plan_recipe
from ..plan.recipe import Recipe
from ..storage import Checkpoint

StateDict = dict[str, torch.Tensor]


def fuse_state_dict(
    state_dict: Mapping[str, torch.Tensor],
    loras: Iterable[LoraSource],
    dtype: str | torch.dtype | None = None,
    out: StateDict | None = None,
    *,
    rounding: str = "auto",
    seed: int = 0,
    skip_absent: bool = False,
    skip_unmatched: bool = False,
    progress: Callable[[Progress], object] | None = None,
    cancel: threading.Event | None = None,
) -> StateDict:
    stack = open_stack(loras, skip_absent=skip_absent, skip_unmatched=skip_unmatched)
    recipe = Recipe(dtype=dtype_option(dtype), rounding=rounding, seed=seed)
    plan = plan_recipe(recipe, Model.of(Checkpoint.from_state_dict(state_dict)), stack)
    home = next(iter(state_dict.values())).device
    targets = {
        key: empty_like(mosaic, state_dict[key].device if key in state_dict else home)
        for key, mosaic in plan.tensors.items()
    }
    fill_tensors(plan, targets, Monitor(plan.size, progress, cancel))
    return targets


def dtype_option(dtype: str | torch.dtype | None) -> str:
    from ..dtypes import BY_TORCH_NAME

    if isinstance(dtype, torch.dtype):
        return BY_TORCH_NAME[str(dtype).removeprefix("torch.")].label
    return (dtype or "keep").lower()


def empty_like(mosaic: Mosaic, device: Any) -> torch.Tensor:
    return torch.empty(mosaic.shape, dtype=getattr(torch, mosaic.dtype.torch_name), device=device)
