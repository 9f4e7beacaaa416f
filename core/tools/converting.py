"""One LoRA under another dialect's names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from ..adapters import Layer, open_adapter
from ..adapters.adapter import BUNDLE_PREFIX
from ..adapters.kinds.difference import Difference
from ..engine.low_rank import Goal
from ..errors import RefusalError
from ..plan.patches import Patch
from ..plan.recipe import LoraEntry
from ..plan.tool_jobs import ConvertLora
from .copying import copied
from .exporting import Exporter, check_dialect
from .lanes import Running
from .lora_files import Made, Step, write_lora
from .placing import OTHER_PARAMETERS, lora_file, place
from .reports import ToolReport
from .targets import Target

_RENAMED_SLOTS = {
    **{slot: f"{slot}.weight" for slot in ("lora_up", "lora_down", "lora_mid")},
    **dict.fromkeys(("weight", "scale"), "set_weight"),
}


def convert_lora(
    job: ConvertLora, *, dry_run: bool = False, **running: Unpack[Running]
) -> ToolReport:
    """Exactly, or not at all."""
    dialect, adapter = check_dialect(job.to), open_adapter(job.lora)
    entry = LoraEntry(job.lora, skip_absent=job.skip_absent, skip_unmatched=job.skip_unmatched)
    placed = place(job, [entry], [adapter], dialect)
    exporter = Exporter(placed.attached.model, placed.attached.patches, dialect, 0, None)
    layers = {layer.name: layer for layer in adapter.layers}
    steps = []
    for target in placed.targets:
        if not (landings := exporter.landings(target)):
            continue
        patches = [each.applied.patch for each in landings]
        layer = layers[patches[0].name]
        if job.dtype == "keep" and (step := exporter.renamed(target, landings)):
            steps.append(step)
        elif all(each.overlaps for each in landings):
            steps.append(exporter.stacked(target, landings, Goal()))
        elif dialect != "peft" and _only_renames(layer, patches, target):
            steps.append(_renamed(layer, target))
        elif all(isinstance(patch.operation, Difference) for patch in patches):
            steps.append(exporter.whole(target))
        else:
            raise RefusalError(
                f"{layer.name} ({', '.join(adapter.kinds)}) has no exact form as {target.layer}",
                file=job.lora,
                remedy="`tensorweld lora merge` makes a plain LoRA of it, and reports the error.",
            )
    if adapter.embeddings:
        tensors = adapter.checkpoint.tensors
        bundled = {key: each for key, each in tensors.items() if key.startswith(BUNDLE_PREFIX)}
        if dialect == "peft":
            problem = "it bundles prompt embeddings, which diffusers does not load"
            raise RefusalError(problem, file=job.lora, remedy="`tensorweld lora merge` drops them.")
        steps.append(Step("bundle_emb", (), None, 1, 1, lambda *_: Made(bundled), is_layer=False))
    metadata = adapter.checkpoint.metadata
    return write_lora(lora_file(job, dialect, placed, exporter, steps, metadata), dry_run, running)


def _only_renames(layer: Layer, patches: Sequence[Patch], target: Target) -> bool:
    """Whether the target is the very weight that the layer was made for, under ComfyUI's rules."""
    is_same = all(
        patch.name == layer.name
        and patch.frame.size == target.view.size
        and patch.frame.reshape(target.view.shape) == target.view
        for patch in patches
    )
    is_weight = target.name.endswith((".weight", ".scale"))
    return is_same and is_weight and not layer.config and "magnitude" not in layer.tensors


def _renamed(layer: Layer, target: Target) -> Step:
    tensors = {
        _RENAMED_SLOTS.get(slot, tensor.key[len(layer.name) + 1 :]): tensor
        for slot, tensor in layer.tensors.items()
        if slot not in OTHER_PARAMETERS
    }
    return copied(target, tensors, layer.numbers)
