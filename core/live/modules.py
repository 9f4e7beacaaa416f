"""Fusing into a live module, in place and reversibly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Unpack

import torch

from ..collector import collector_paused
from ..engine.cpu.lane import CpuLane
from ..engine.ledger import Ledger
from ..engine.values import load_adapter_tensor
from ..errors import RefusalError
from ..families import Model, open_model
from ..plan.match import match_adapter
from ..plan.patches import role_strengths
from ..plan.plan import Plan
from ..plan.planner import LoraSource, make_plan
from ..plan.recipe import LoraEntry, Recipe, Strength
from ..storage import Checkpoint
from ..storage.tensors import check_unchanged
from .jobs import LiveOptions, StateDict, fill, fits, open_job, output_layouts
from .memory import move, new_tensor, overlapping
from .originals import Originals
from .parameters import check_held, check_separate, tensors_of
from .saved import files_of, still_saved


def fuse_module(
    module: torch.nn.Module,
    loras: Iterable[LoraSource],
    *,
    checkpoint: str | PathLike[str] | None = None,
    keep_on_device: bool = False,
    **options: Unpack[LiveOptions],
) -> FusedModule:
    """Fuse in place. If this raises, the module is as it was.

    The original weights are kept on the host, or read again from `checkpoint` where it has them.
    `keep_on_device` keeps them beside the module instead, for the quickest changes of strength.
    """
    return FusedModule(module, loras, checkpoint, keep_on_device, options)


class FusedModule:
    """The handle of a fused module. Leaving it as a context manager restores the module."""

    def __init__(
        self,
        module: torch.nn.Module,
        loras: Iterable[LoraSource],
        checkpoint: str | PathLike[str] | None,
        keep_on_device: bool,
        options: LiveOptions,
    ) -> None:
        self._module, self._options = module, options
        with collector_paused():
            plan = self._prepare(loras, checkpoint, keep_on_device)
        self._is_fused = False
        self._apply(plan)
        self._originals.leave_gpu()

    def _prepare(
        self,
        loras: Iterable[LoraSource],
        checkpoint: str | PathLike[str] | None,
        keep_on_device: bool,
    ) -> Plan:
        """Match the LoRAs, set the originals aside, and plan the first fusing."""
        module, options = self._module, self._options
        self._recipe, stack = open_job(loras, options)
        self._entries = tuple(entry for entry, _ in stack)
        self._own = tensors_of(module)
        live = Model.of(Checkpoint.from_state_dict(self._own))
        self._matches = [match_adapter(live, adapter) for _, adapter in stack]

        # Everything that some strength could change, so that a strength of 0 can be raised later.
        uses_all = all(all(role_strengths(entry).values()) for entry in self._entries)
        at_one = tuple(entry.with_strength(1) for entry in self._entries)
        recipe = replace(self._recipe, loras=self._entries if uses_all else at_one)
        widest = make_plan(recipe, live, self._matches)
        self._keys = _rewritten(widest, self._own)
        check_separate(module, self._keys)
        check_held(module, {key: t for key, t in self._own.items() if key in self._keys})
        self._types = {key: self._own[key].dtype for key in self._keys & self._own.keys()}
        # An adapter changes one layer, so a weight that another layer shares is set aside.
        self._untied = self._keys & set().union(*overlapping(self._own))
        self._swapped: set[str] = set()

        overwritten = {
            k: t for k, t in self._own.items() if k in self._keys and k not in self._untied
        }
        saved = open_model(Path(checkpoint).absolute()) if checkpoint else None
        self._on_disk = still_saved(live, overwritten, saved) if saved else {}
        self._saved_in = set().union(*map(files_of, self._on_disk.values()))
        self._untouched = dict(self._own)
        unsaved = {key: t for key, t in overwritten.items() if key not in self._on_disk}
        self._originals = Originals(unsaved, keep_on_device)
        # Fusing checks the factors that it uses, and a GPU undoes its work sooner than this looks.
        if not (uses_all and self._originals.began_on_gpu):
            for _, adapter in stack:
                _check_finite(adapter.checkpoint)
        # Only its model holds tensors, unless that was edited or has scales.
        if uses_all and widest.model is live and not widest.encodings:
            return replace(widest, model=self._original())
        return self._plan(self._entries)

    @property
    def strengths(self) -> tuple[Strength, ...]:
        return tuple(
            {"*": e.strength, **e.component_strengths} if e.component_strengths else e.strength
            for e in self._entries
        )

    def set_strengths(self, strengths: Sequence[Strength]) -> None:
        """Fuse again from the original weights, so that nothing drifts."""
        if len(strengths) != len(self._entries):
            raise RefusalError(
                f"there are {len(self._entries)} LoRAs, but {len(strengths)} strengths"
            )
        self._follow_module()
        # Undoing a change that fails halfway would need the same files.
        check_unchanged(self._saved_in.union(*(m.adapter.checkpoint.files for m in self._matches)))
        self._apply(self._plan(tuple(map(LoraEntry.with_strength, self._entries, strengths))))

    def restore(self) -> None:
        """Put back the original weights, bit for bit. `set_strengths` fuses again."""
        if not self._is_fused:
            return
        self._follow_module()
        check_unchanged(self._saved_in)
        self._write(make_plan(Recipe(), self._original(), []), {})
        self._is_fused = False

    def wait(self) -> None:
        """Wait until the original weights that are on their way to the host have left the GPU."""
        self._originals.wait()

    def __enter__(self) -> FusedModule:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def _apply(self, plan: Plan) -> None:
        was_fused, self._is_fused = self._is_fused, True
        try:
            self._write(plan, self._options)
        except BaseException as error:
            self._fuse_as_before(error) if was_fused else self.restore()
            raise
        self._entries = plan.recipe.loras

    def _fuse_as_before(self, error: BaseException) -> None:
        try:
            self._write(self._plan(self._entries), {})
        except RefusalError:
            self.restore()
            error.add_note("The last strengths failed too, so the module has its original weights.")

    def _plan(self, entries: tuple[LoraEntry, ...]) -> Plan:
        return make_plan(replace(self._recipe, loras=entries), self._original(), self._matches)

    def _original(self) -> Model:
        """Made for each use, so that it holds no copy on the GPU that has since left it."""
        held = Checkpoint.from_state_dict(self._untouched | self._originals.tensors)
        return Model.of(replace(held, tensors={**held.tensors, **self._on_disk}))

    def _follow_module(self) -> None:
        """Moving a module replaces its buffers, and offloading or reloading it its parameters."""
        current = tensors_of(self._module)
        for key, dtype in self._types.items():
            tensor = current.get(key)
            if (
                tensor is None
                or tensor.is_meta
                or tensor.dtype != dtype
                or (key not in self._swapped and tensor.shape != self._own[key].shape)
            ):
                raise RefusalError(
                    f"{key} was cast, resized or offloaded after it was fused",
                    remedy="Undo that first. Next time, change the module before fusing.",
                )
        self._own |= {key: current[key] for key in self._types.keys() - self._swapped}
        for key in self._swapped & self._own.keys():  # the module cannot move what was set aside
            if self._own[key].device != current[key].device:
                move(self._own[key], current[key].device)

    def _write(self, plan: Plan, options: LiveOptions) -> None:
        layouts = output_layouts(plan)
        current = tensors_of(self._module) if self._swapped else {}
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
                with torch.inference_mode(beside.is_inference()):
                    targets[key] = swapped[key] = new_tensor(*layouts[key], beside.device)
        # Cells stay the same wherever the originals are, so the same strengths give the same bits.
        fill(plan, targets, options, roomy=self._originals.began_on_gpu)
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
            with torch.inference_mode(tensor.is_inference()):
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
        setattr(owner, name, tensor)


def _rewritten(plan: Plan, own: StateDict) -> set[str]:
    resized = (
        k for k, layout in output_layouts(plan).items() if k not in own or not fits(own[k], layout)
    )
    return {*(stored for key in plan.changed_by() for stored in plan.layer(key)), *resized}


def _check_finite(adapter: Checkpoint) -> None:
    with closing(CpuLane(Ledger())) as lane:
        for key, tensor in adapter.tensors.items():
            if tensor.dtype.is_weight:
                load_adapter_tensor(lane, key, tensor)
