"""A LoRA from the difference between a tuned model and its base."""

from __future__ import annotations

from functools import partial
from typing import Unpack

from ..engine.low_rank import Goal
from ..errors import RefusalError
from ..families import Model, open_model
from ..plan.counterparts import is_tied
from ..plan.merging import merge_patches
from ..plan.model_edits import Merge, MergeEntry
from ..plan.tool_jobs import Extract
from .exporting import MAX_WHOLE, Exporter, check_dialect
from .lanes import Running
from .lora_files import LoraFile, Step, is_folder, usual_type, write_lora
from .peft_settings import peft_settings
from .reports import ToolReport
from .targets import Target, find_targets

MOST_RANK = 256
"""Where the search for a share stops, unless the job gives a rank."""
_BYSTANDERS = ("vae", "other")


def extract(job: Extract, *, dry_run: bool = False, **running: Unpack[Running]) -> ToolReport:
    Goal(job.rank, job.share).check(is_needed=True)
    goal, base = Goal(job.rank or MOST_RANK, job.share), open_model(job.base)
    dialect = check_dialect(job.to or _usual_dialect(job, base))
    if job.differences and dialect == "peft":
        remedy = "Write a file in another dialect, such as --to comfy."
        raise RefusalError("peft's LoRA files cannot hold norm and bias differences", remedy=remedy)
    # All of the tuned model and none of the base: the merge's patches are the difference.
    whole_way = Merge((MergeEntry(job.tuned, 1.0),), skip_mismatched=job.skip_mismatched)
    merged = merge_patches(base, whole_way)
    tuned = merged.others[job.tuned]
    # No loader applies a LoRA to a VAE or to EMA weights, and a peft folder is for one model.
    wanted = [base.components[0]]
    if not is_folder(job):
        wanted += [each for each in base.components if each.role not in _BYSTANDERS]
    keys = frozenset(each.name for each in merged.patches if base.component_of(each.name) in wanted)
    targets = find_targets(base, keys, dialect, job.layout, is_folder=is_folder(job))
    if job.embeddings and is_tied(base) and is_tied(tuned):
        # A LoRA on the table does not reach the head that shares it.
        targets += [each._replace(name="lm_head.weight") for each in targets if each.is_table]
    exporter = Exporter(base, merged.patches, dialect, job.seed, running.get("cancel"))

    def step(target: Target) -> Step:
        if target.takes_factors and (job.embeddings or not target.is_table):
            return exporter.sketched(target, goal)
        if job.differences and not target.takes_factors and target.view.size <= MAX_WHOLE:
            return exporter.whole(target)
        return exporter.measured(target)

    rest = (
        Target("", each.name, each.frame, False) for each in merged.patches if each.name not in keys
    )
    steps = [*map(step, targets), *map(exporter.measured, rest)]
    lora = LoraFile(
        job=job,
        dialect=dialect,
        steps=steps,
        device=exporter.device(job.resources),
        inputs={job.base: base.checkpoint, job.tuned: tuned.checkpoint},
        usual_type=usual_type(tuned.checkpoint),
        settings=partial(peft_settings, targets, dialect),
        notes=merged.notes,
    )
    return write_lora(lora, dry_run, running)


def _usual_dialect(job: Extract, base: Model) -> str:
    if is_folder(job):
        return "peft"
    if job.differences:
        return "comfy"
    return "kohya" if base.components[0].role not in ("language", "other") else "peft"
