"""Fusing into a live module, in place and reversibly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Unpack

import torch

from ..engine.cpu.lane import CpuLane
from ..engine.ledger import Ledger
from ..engine.values import load_adapter_tensor
from ..errors import RefusalError
from ..families import Model, open_model
from ..plan.match import match_adapter
from ..plan.plan import Plan
from ..plan.planner import LoraSource, make_plan, plan_recipe
from ..plan.recipe import LoraEntry, Recipe
from ..storage import AssembledTensor, Checkpoint, MemoryTensor, Stored
from .jobs import LiveOptions, StateDict, fill, fits, open_job, output_layouts
from .memory import overlapping
from .state_dicts import new_tensor


def fuse_module(
    module: torch.nn.Module,
    loras: Iterable[LoraSource],
    *,
    checkpoint: str | PathLike[str] | None = None,
    **options: Unpack[LiveOptions],
) -> FusedModule:
    """Fuse in place. If this raises, the module is as it was.

    The original weights are kept on the host, or read again from `checkpoint` where it has them.
    """
    return FusedModule(module, loras, checkpoint, options)


class FusedModule:
    """The handle of a fused module. Leaving it as a context manager restores the module."""

    def __init__(
        self,
        module: torch.nn.Module,
        loras: Iterable[LoraSource],
        checkpoint: str | PathLike[str] | None,
        options: LiveOptions,
    ) -> None:
        self._module, self._options = module, options
        self._recipe, stack = open_job(loras, options)
        self._entries = tuple(entry for entry, _ in stack)
        for _, adapter in stack:
            _check_finite(adapter.checkpoint)
        self._own: StateDict = dict(module.state_dict(keep_vars=True))
        live = Checkpoint.from_state_dict(self._own)

        # Everything that some strength could change, so that a strength of 0 can be raised later.
        at_one = [(replace(e, strength=1, component_strengths={}), a) for e, a in stack]
        widest = plan_recipe(self._recipe, Model.of(live), at_one)
        self._keys = _rewritten(widest, self._own)
        # An adapter changes one layer, so a weight that another layer shares is set aside.
        self._untied = self._keys & set().union(*overlapping(self._own))
        self._overwritten = [key for key in self._keys - self._untied if key in self._own]
        self._swapped: set[str] = set()

        originals = _originals(live, self._own, self._overwritten, checkpoint)
        self._model = Model.of(replace(live, tensors={**live.tensors, **originals}))
        self._matches = [match_adapter(self._model, adapter) for _, adapter in stack]
        self._fused: Plan | None = None
        self._apply(self._entries)

    @property
    def strengths(self) -> tuple[float, ...]:
        return tuple(entry.strength for entry in self._entries)

    def set_strengths(self, strengths: Sequence[float]) -> None:
        """Fuse again from the original weights, so that nothing drifts."""
        if len(strengths) != len(self._entries):
            raise RefusalError(
                f"there are {len(self._entries)} LoRAs, but {len(strengths)} strengths"
            )
        pairs = zip(self._entries, strengths, strict=True)
        self._apply(tuple(replace(entry, strength=float(strength)) for entry, strength in pairs))

    def restore(self) -> None:
        """Put back the original weights, bit for bit. `set_strengths` fuses again."""
        self._write(make_plan(Recipe(), self._model, []), {})
        self._fused = None

    def __enter__(self) -> FusedModule:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def _apply(self, entries: tuple[LoraEntry, ...]) -> None:
        plan = make_plan(replace(self._recipe, loras=entries), self._model, self._matches)
        try:
            self._write(plan, self._options)
        except BaseException:
            self._write(self._fused, {}) if self._fused else self.restore()
            raise
        self._fused, self._entries = plan, entries

    def _write(self, plan: Plan, options: LiveOptions) -> None:
        layouts = output_layouts(plan)
        current = self._module.state_dict(keep_vars=True)
        targets, swapped = {}, {}
        for key in (key for key in layouts if key in self._keys):
            own = self._own.get(key)
            if (
                own is not None
                and fits(own, layouts[key])
                and not (plan.patches and key in self._untied)
            ):
                if key not in self._untied:
                    targets[key] = own if own.is_contiguous() else own.detach().contiguous()
            elif key in self._swapped and fits(current[key], layouts[key]):
                targets[key] = swapped[key] = current[key]
            else:
                beside = own if own is not None else self._own[f"{key.rpartition('.')[0]}.weight"]
                targets[key] = swapped[key] = new_tensor(*layouts[key], beside.device)
        fill(plan, targets, options)
        with torch.inference_mode():
            for key, target in targets.items():
                if key not in swapped and target is not self._own[key]:
                    self._own[key].copy_(target)
        for key in self._swapped | swapped.keys():
            self._set(key, swapped.get(key, self._own.get(key)))
        self._swapped = set(swapped)

    def _set(self, key: str, tensor: torch.Tensor | None) -> None:
        path, _, name = key.rpartition(".")
        owner = self._module.get_submodule(path)
        is_buffer = name in dict(owner.named_buffers(recurse=False))
        if tensor is not None and not is_buffer and not isinstance(tensor, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        setattr(owner, name, tensor)


def _rewritten(plan: Plan, own: StateDict) -> set[str]:
    resized = (
        k for k, layout in output_layouts(plan).items() if k not in own or not fits(own[k], layout)
    )
    return {*plan.changed_by(), *resized}


def _check_finite(adapter: Checkpoint) -> None:
    with closing(CpuLane(Ledger())) as lane:
        for key, tensor in adapter.tensors.items():
            if tensor.dtype.is_weight:
                load_adapter_tensor(lane, key, tensor)


def _originals(
    live: Checkpoint, own: StateDict, keys: Sequence[str], checkpoint: str | PathLike[str] | None
) -> dict[str, Stored]:
    stored = _in_checkpoint(live, keys, open_model(checkpoint)) if checkpoint else {}
    reading = make_plan(Recipe(), Model.of(Checkpoint(None, stored)), []) if stored else None
    originals: dict[str, Stored] = {}
    for key in keys:
        tensor = own[key].detach()
        if reading and key in stored:
            # The module may have been changed since it was loaded, and restoring must be exact.
            read = new_tensor(tuple(tensor.shape), tensor.dtype, tensor.device)
            fill(reading, {key: read}, {})
            if torch.equal(read.view(torch.uint8), tensor.contiguous().view(torch.uint8)):
                originals[key] = stored[key]
                continue
        copy = new_tensor(tuple(tensor.shape), tensor.dtype, torch.device("cpu"))
        originals[key] = MemoryTensor.of(key, copy.copy_(tensor))
    return originals


def _in_checkpoint(live: Checkpoint, keys: Sequence[str], saved: Model) -> dict[str, Stored]:
    """The checkpoint's counterparts of the module's tensors, in whichever layout it is."""
    model, tensors, found = Model.of(live), saved.checkpoint.tensors, {}
    for key in keys:
        ours = model.component_of(key)
        candidates = [tensors[key]] if key in tensors else []
        for theirs in saved.components:
            if ours.family and theirs.family is ours.family:
                if view := theirs.view(ours.layout).get(key.removeprefix(ours.prefix)):
                    candidates.append(AssembledTensor(view, tensors))
        wanted = live.tensors[key]
        for candidate in candidates:
            if candidate.shape and (candidate.shape, candidate.dtype) == (
                wanted.shape,
                wanted.dtype,
            ):
                found.setdefault(key, candidate)
    return found
