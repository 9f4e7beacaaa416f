"""Several LoRAs as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from ..adapters import Adapter, open_adapter
from ..engine.low_rank import Goal
from ..errors import RefusalError
from ..plan.recipe import LoraEntry
from ..plan.tool_jobs import Combine
from .exporting import Exporter, check_dialect
from .lanes import Running
from .lora_files import is_folder, write_lora
from .placing import OTHER_PARAMETERS, lora_file, place
from .reports import ToolReport
from .skeleton import NEEDS_MODEL

_DENSE_RANK, _DENSE_SHARE = 128, 0.99999
"""What a kind that is not low-rank gets, where the job sets no limit."""
_PEFT_DIALECTS = ("peft", "diffusers", "diffusers (old)")


def combine(job: Combine, *, dry_run: bool = False, **running: Unpack[Running]) -> ToolReport:
    goal = Goal(job.rank, job.share)
    goal.check(is_needed=False)
    entries = [entry for entry in job.loras if entry.enabled]
    if not entries:
        raise RefusalError("there is no LoRA to combine")
    adapters = [open_adapter(entry.path) for entry in entries]
    dialect = check_dialect(job.to or _usual_dialect(job, adapters))
    try:
        placed = place(job, entries, adapters, dialect)
    except RefusalError:
        if not _may_keep_names(job, entries, adapters):
            raise
        placed = place(job, entries, adapters, dialect, as_named=True)
    for patch in placed.attached.patches if job.model is None else ():
        if patch.operation.reads_weight:
            problem = f"what {patch.name} does depends on the model's weights"
            raise RefusalError(problem, file=entries[patch.lora].path, remedy=NEEDS_MODEL)
    attached = placed.attached
    exporter = Exporter(attached.model, attached.patches, dialect, job.seed, running.get("cancel"))
    steps = []
    for target in placed.targets:
        if not (landings := exporter.landings(target)):
            continue
        if all(each.overlaps for each in landings):
            steps.append(exporter.stacked(target, landings, goal))
        elif target.takes_factors:
            rank = job.rank or _DENSE_RANK + sum(each.rank for each in landings)
            share = job.share or (None if job.rank else _DENSE_SHARE)
            steps.append(exporter.sketched(target, Goal(rank, share)))
        else:
            steps.append(exporter.whole(target))
    words = dict.fromkeys(word for adapter in adapters for word in adapter.trigger_words)
    metadata = {"modelspec.trigger_phrase": ", ".join(words)} if words else {}
    return write_lora(lora_file(job, dialect, placed, exporter, steps, metadata), dry_run, running)


def _may_keep_names(
    job: Combine, entries: Sequence[LoraEntry], adapters: Sequence[Adapter]
) -> bool:
    """LoRAs from one trainer can be stacked under their own names, whatever their family."""
    if job.model or job.family or job.layout or job.to or is_folder(job):
        return False
    has_block_weights = any(entry.block_weights for entry in entries)
    return not has_block_weights and len({adapter.dialect for adapter in adapters}) == 1


def _usual_dialect(job: Combine, adapters: Sequence[Adapter]) -> str:
    first = adapters[0]
    has_differences = any(
        slot in (*OTHER_PARAMETERS, "diff", "w_norm", "scale")
        for adapter in adapters
        for layer in adapter.layers
        for slot in layer.tensors
    )
    if is_folder(job) or (first.dialect in _PEFT_DIALECTS and not has_differences):
        return "peft"
    return "kohya" if first.layers[0].address.flat else "comfy"
