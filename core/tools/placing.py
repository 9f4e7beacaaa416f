"""LoRAs on their model, or on as much of it as they reveal, ready to be written under new names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ..adapters import Adapter
from ..adapters.dialects import is_encoder_name
from ..errors import RefusalError
from ..families import Model, open_model
from ..plan.match import Match, match_adapter
from ..plan.patches import Attached, attach
from ..plan.recipe import LoraEntry
from ..plan.tool_jobs import Combine, ConvertLora
from .exporting import Exporter
from .lora_files import LoraFile, Step, is_folder, usual_type
from .peft_settings import peft_settings
from .skeleton import NEEDS_MODEL, is_run_together, skeletons
from .targets import Target, find_targets

OTHER_PARAMETERS = ("diff_b", "b_norm", "diff_m", "lora_bias", "bias")
"""Slots that change something other than the layer's weight."""


class Placed(NamedTuple):
    model: Model
    entries: Sequence[LoraEntry]
    matches: list[Match]
    attached: Attached
    targets: list[Target]


def place(
    job: Combine | ConvertLora,
    entries: Sequence[LoraEntry],
    adapters: Sequence[Adapter],
    dialect: str,
    *,
    as_named: bool = False,
) -> Placed:
    def on(model: Model) -> Placed:
        matches = [match_adapter(model, adapter) for adapter in adapters]
        attached = attach(model, list(zip(entries, matches, strict=True)))
        keys = frozenset(key for patch in attached.patches for key in patch.frame.sources)
        targets = find_targets(attached.model, keys, dialect, job.layout, is_folder=is_folder(job))
        if dialect == "peft":
            targets = _as_configured(targets, attached, adapters)
        return Placed(model, entries, matches, attached, targets)

    if job.model:
        return on(open_model(job.model))
    for entry in entries:
        weights = entry.block_weights
        if weights.numbers or any("%" in selector for selector, _ in weights.rules):
            problem = "these block weights count the model's blocks, and a LoRA may lack some"
            raise RefusalError(problem, file=entry.path, remedy=NEEDS_MODEL)
    options, faults = [], []
    for model in skeletons(adapters, job.family, job.layout, as_named=as_named):
        try:
            options.append(on(model))
        except RefusalError as refusal:
            faults.append(refusal)
    if not options:
        raise RefusalError(faults[0].problem, file=faults[0].file, remedy=NEEDS_MODEL)
    names = {layer.name for adapter in adapters for layer in adapter.layers}
    # A family in which no name changes is right whichever is meant.
    unchanged = [each for each in options if all(t.layer in names for t in each.targets)]
    return _only_outcome(unchanged[:1] if unchanged and job.to is None else options, dialect)


def _as_configured(
    targets: Sequence[Target], attached: Attached, adapters: Sequence[Adapter]
) -> list[Target]:
    """With no family to say which weights are stored transposed, peft's configuration does."""
    named = {
        (index, layer.name)
        for index, adapter in enumerate(adapters)
        for layer in adapter.layers
        if layer.says_transposed
    }
    turned = {
        key
        for patch in attached.patches
        if (patch.lora, patch.name) in named
        for key in patch.frame.sources
        if attached.model.component_of(key).family is None
    }
    return [
        each._replace(view=each.view.permute((1, 0)), turned=True)
        if len(each.view.shape) == 2 and not turned.isdisjoint(each.view.sources)
        else each
        for each in targets
    ]


def _only_outcome(options: Sequence[Placed], dialect: str) -> Placed:
    """Refused unless every possible family gives the same names, and they are complete."""
    file = options[0].entries[0].path
    outcomes = [{(t.layer, t.view.shape) for t in each.targets} for each in options]
    if any(outcome != outcomes[0] for outcome in outcomes):
        families = (each.model.components[0].family for each in options)
        raise RefusalError(
            "it may be made for families whose layers are named differently: "
            + ", ".join(family.name for family in families if family),
            file=file,
            remedy="Choose one with --family, or name the model with --model.",
        )
    for target in options[0].targets if dialect != "kohya" else ():
        if is_run_together(target.name):
            problem = f"the name {target.module} does not show where its dots belong"
            raise RefusalError(problem, file=file, remedy=NEEDS_MODEL)
    if dialect == "kohya" and options[0].model.components[0].role == "other":
        for target in options[0].targets:
            if target.prefix == "lora_unet_" and is_encoder_name(target.module):
                problem = f"{target.module} looks like a text encoder's, and kohya must know which"
                raise RefusalError(problem, file=file, remedy=NEEDS_MODEL)
    return options[0]


def lora_file(
    job: Combine | ConvertLora,
    dialect: str,
    placed: Placed,
    exporter: Exporter,
    steps: Sequence[Step],
    metadata: Mapping[str, str],
) -> LoraFile:
    checkpoints = [match.adapter.checkpoint for match in placed.matches]
    inputs = {entry.path: each for entry, each in zip(placed.entries, checkpoints, strict=True)}
    notes = [
        f"{match.adapter.name} bundles prompt embeddings, which are left out: "
        f"{', '.join(match.adapter.embeddings)}."
        for match in placed.matches
        if match.adapter.embeddings and isinstance(job, Combine)
    ]
    if placed.model.components[0].family is None and placed.model.components[0].role == "denoiser":
        notes.append("The model's layouts are not known, so the layers keep theirs.")
    return LoraFile(
        job=job,
        dialect=dialect,
        steps=steps,
        device=exporter.device(job.resources),
        inputs=inputs | ({job.model: placed.model.checkpoint} if job.model else {}),
        usual_type=usual_type(*checkpoints),
        settings=partial(peft_settings, placed.targets, dialect),
        metadata=metadata,
        left_out=[each.name for match in placed.matches for each in match.unplaced],
        notes=notes,
    )
