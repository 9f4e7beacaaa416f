"""Original weights that need no copy, because a checkpoint still has them."""

from __future__ import annotations

import torch

from ..families import Model
from ..plan.planner import make_plan
from ..plan.recipe import Recipe
from ..storage import AssembledTensor, Checkpoint, FileTensor, InputFile, MemoryTensor, Stored
from ..storage.tensors import quantised_within
from .jobs import StateDict, fill


def still_saved(model: Model, tensors: StateDict, saved: Model) -> dict[str, Stored]:
    """The checkpoint's counterparts that have the very bits of these tensors.

    The module may have been changed since it was loaded, and restoring must be exact.
    """
    live = model.checkpoint.tensors
    plain = (key for key in tensors if isinstance(live.get(key), MemoryTensor))
    found = {key: each for key in plain if (each := _counterpart(key, model, saved))}
    if not found:
        return {}
    reading = make_plan(Recipe(), Model.of(Checkpoint(None, found)), [])

    def is_same(key: str) -> bool:
        tensor = tensors[key].detach().contiguous()
        read = torch.empty_like(tensor)
        fill(reading, {key: read}, {})
        return torch.equal(read.view(-1).view(torch.uint8), tensor.view(-1).view(torch.uint8))

    return {key: each for key, each in found.items() if is_same(key)}


def _counterpart(key: str, model: Model, saved: Model) -> Stored | None:
    """The checkpoint's tensor for a key of the module, in whichever layout it is."""
    ours, wanted, stored = (
        model.component_of(key),
        model.checkpoint.tensors[key],
        saved.checkpoint.tensors,
    )
    relatives = (each for each in saved.components if ours.family and each.family is ours.family)
    views = (each.view(ours.layout).get(key.removeprefix(ours.prefix)) for each in relatives)
    candidates = [
        stored.get(key),
        *(AssembledTensor(view, {s: stored[s] for s in view.sources}) for view in views if view),
    ]
    for each in candidates:
        if (
            each
            and (each.shape, each.dtype) == (wanted.shape, wanted.dtype)
            and not quantised_within(each)
        ):
            return each
    return None


def files_of(tensor: Stored) -> set[InputFile]:
    if isinstance(tensor, AssembledTensor):
        return set().union(*map(files_of, tensor.parts.values()))
    return {tensor.file} if isinstance(tensor, FileTensor) else set()
