"""Fusing tensors that are already in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Unpack

import torch

from ..collector import collector_paused
from ..errors import RefusalError
from ..families import Model
from ..plan.planner import LoraSource, plan_recipe
from ..storage import Checkpoint
from ..storage.plain import check_plain, is_plain
from .jobs import Layouts, LiveOptions, StateDict, fill, fits, open_job, output_layouts
from .memory import new_tensor, overlapping


def fuse_state_dict(
    state_dict: Mapping[str, torch.Tensor],
    loras: Iterable[LoraSource],
    dtype: str | torch.dtype | None = None,
    out: StateDict | None = None,
    *,
    device: str | torch.device | None = None,
    **options: Unpack[LiveOptions],
) -> StateDict:
    """The fused tensors, each on its input's device. The inputs are neither changed nor shared.

    `out` is an earlier result, or any dict of tensors to write into; it is updated and returned.
    `device` names a GPU to compute the tensors that live on the host.
    """
    # A card is soon done, and by then the plan is gone: the collector never has to scan it.
    on_card = any(getattr(tensor, "is_cuda", False) for tensor in islice(state_dict.values(), 1))
    with collector_paused() if on_card else nullcontext():
        targets = _fused(state_dict, loras, dtype, out or {}, device, options)
    if out is None:
        return targets
    out.clear()
    out.update(targets)
    return out


def _fused(
    state_dict: Mapping[str, torch.Tensor],
    loras: Iterable[LoraSource],
    dtype: str | torch.dtype | None,
    out: StateDict,
    device: str | torch.device | None,
    options: LiveOptions,
) -> StateDict:
    check_plain(state_dict)
    with collector_paused():
        recipe, stack = open_job(loras, options, dtype, device)
        plan = plan_recipe(recipe, Model.of(Checkpoint.from_state_dict(state_dict)), stack)
    layouts = output_layouts(plan)
    reusable = _reusable(state_dict, out, layouts)
    targets = {
        key: reusable[key] if key in reusable else new_tensor(*layout, _home(key, state_dict))
        for key, layout in layouts.items()
    }
    fill(plan, targets, options)
    return targets


def _home(key: str, state_dict: Mapping[str, torch.Tensor]) -> torch.device:
    """A tensor that the job adds goes beside its layer's weight."""
    if key in state_dict:
        return state_dict[key].device
    weight = f"{key.rpartition('.')[0]}.weight"
    return state_dict[weight if weight in state_dict else next(iter(state_dict))].device


def _reusable(inputs: Mapping[str, torch.Tensor], out: StateDict, layouts: Layouts) -> StateDict:
    usable = {
        key: tensor
        for key, tensor in out.items()
        if key in layouts
        and is_plain(tensor)
        and not tensor.is_meta
        and fits(tensor, layouts[key])
        and tensor.is_contiguous()
    }
    if not usable:
        return usable
    both = {f"<{k}": t for k, t in inputs.items()} | {f">{k}": t for k, t in usable.items()}
    for group in overlapping(both):
        written = sorted(name[1:] for name in group if name[0] == ">")
        if written and len(written) < len(group):
            raise RefusalError(
                f"out[{written[0]!r}] shares memory with the input, which has to stay as it is",
                remedy="Pass an earlier result as out, or use fuse_module to work in place.",
            )
        for key in written[1:]:  # tied in out, but the results may differ
            del usable[key]
    return usable
