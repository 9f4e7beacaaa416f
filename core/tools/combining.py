"""Several LoRAs as one, and one LoRA under other names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Unpack

from ..adapters import Adapter, Layer, open_adapter
from ..adapters.adapter import BUNDLE_PREFIX
from ..adapters.kinds.difference import Difference
from ..engine.lane import Lane
from ..errors import RefusalError
from ..families import Model, open_model
from ..plan.match import Match, match_adapter
from ..plan.patches import Attached, Patch, attach
from ..plan.recipe import LoraEntry
from ..plan.tool_jobs import Combine, ConvertLora
from .exporting import Exporter, check_dialect, peft_settings
from .lanes import Running
from .lora_files import LoraFile, Made, Spill, Step, is_folder, usual_type, write_lora
from .low_rank import Goal
from .reports import ToolReport
from .skeleton import NEEDS_MODEL, is_run_together, skeletons
from .targets import Target, find_targets

_DENSE_RANK, _DENSE_SHARE = 128, 0.99999
"""What a kind that is not low-rank gets, where the job sets no limit."""
_RENAMED_SLOTS = {
    **{slot: f"{slot}.weight" for slot in ("lora_up", "lora_down", "lora_mid")},
    **dict.fromkeys(("weight", "scale"), "set_weight"),
}
_OTHER_PARAMETERS = ("diff_b", "b_norm", "diff_m", "lora_bias", "bias")
_PEFT_DIALECTS = ("peft", "diffusers", "diffusers (old)")


class _Placed(NamedTuple):
    model: Model
    entries: Sequence[LoraEntry]
    matches: list[Match]
    attached: Attached
    targets: list[Target]


def combine(job: Combine, *, dry_run: bool = False, **running: Unpack[Running]) -> ToolReport:
    goal = Goal(job.rank, job.share)
    goal.check(is_needed=False)
    entries = [entry for entry in job.loras if entry.enabled]
    if not entries:
        raise RefusalError("there is no LoRA to combine")
    adapters = [open_adapter(entry.path) for entry in entries]
    dialect = check_dialect(job.to or _usual_dialect(job, adapters))
    try:
        placed = _place(job, entries, adapters, dialect)
    except RefusalError:
        # LoRAs from one trainer can be stacked under their own names, whatever their family.
        is_free = not (job.model or job.family or job.layout or job.to or is_folder(job))
        is_free = is_free and not any(entry.block_weights for entry in entries)
        if not is_free or len({adapter.dialect for adapter in adapters}) > 1:
            raise
        placed = _place(job, entries, adapters, dialect, as_named=True)
    for patch in placed.attached.patches if job.model is None else ():
        if patch.operation.reads_weight:
            problem = f"what {patch.name} does depends on the model's weights"
            raise RefusalError(problem, file=entries[patch.lora].path, remedy=NEEDS_MODEL)
    attached = placed.attached
    exporter = Exporter(attached.model, attached.patches, dialect, job.seed, running.get("cancel"))
    steps = []
    for target in placed.targets:
        found = [(patch, own) for patch, own in exporter.patches_on(target) if own != []]
        if not found:
            continue
        if all(own for _, own in found):
            steps.append(exporter.stacked(target, goal))
        elif target.takes_factors:
            rank = job.rank or _DENSE_RANK + sum(patch.operation.rank or 0 for patch, _ in found)
            share = job.share or (None if job.rank else _DENSE_SHARE)
            steps.append(exporter.sketched(target, Goal(rank, share)))
        else:
            steps.append(exporter.whole(target))
    words = dict.fromkeys(word for adapter in adapters for word in adapter.trigger_words)
    metadata = {"modelspec.trigger_phrase": ", ".join(words)} if words else {}
    return write_lora(_file(job, dialect, placed, exporter, steps, metadata), dry_run, running)


def convert_lora(
    job: ConvertLora, *, dry_run: bool = False, **running: Unpack[Running]
) -> ToolReport:
    """Exactly, or not at all."""
    dialect, adapter = check_dialect(job.to), open_adapter(job.lora)
    entry = LoraEntry(job.lora, skip_absent=job.skip_absent, skip_unmatched=job.skip_unmatched)
    placed = _place(job, [entry], [adapter], dialect)
    exporter = Exporter(placed.attached.model, placed.attached.patches, dialect, 0, None)
    layers = {layer.name: layer for layer in adapter.layers}
    steps = []
    for target in placed.targets:
        found = [(patch, own) for patch, own in exporter.patches_on(target) if own != []]
        if not found:
            continue
        patches, layer = [patch for patch, _ in found], layers[found[0][0].name]
        if all(own for _, own in found):
            steps.append(exporter.stacked(target, Goal()))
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
        steps.append(Step("bundle_emb", (), None, 1, 1, lambda *_: Made(bundled)))
    metadata = adapter.checkpoint.metadata
    return write_lora(_file(job, dialect, placed, exporter, steps, metadata), dry_run, running)


def _usual_dialect(job: Combine, adapters: Sequence[Adapter]) -> str:
    first = adapters[0]
    has_differences = any(
        slot in (*_OTHER_PARAMETERS, "diff", "w_norm", "scale")
        for adapter in adapters
        for layer in adapter.layers
        for slot in layer.tensors
    )
    if is_folder(job) or (first.dialect in _PEFT_DIALECTS and not has_differences):
        return "peft"
    return "kohya" if first.layers[0].address.flat else "comfy"


def _place(
    job: Combine | ConvertLora,
    entries: Sequence[LoraEntry],
    adapters: Sequence[Adapter],
    dialect: str,
    *,
    as_named: bool = False,
) -> _Placed:
    def on(model: Model) -> _Placed:
        matches = [match_adapter(model, adapter) for adapter in adapters]
        attached = attach(model, list(zip(entries, matches, strict=True)))
        keys = frozenset(key for patch in attached.patches for key in patch.frame.sources)
        targets = find_targets(attached.model, keys, dialect, job.layout, is_folder=is_folder(job))
        return _Placed(model, entries, matches, attached, targets)

    if job.model:
        return on(open_model(job.model))
    for entry in entries:
        weights = entry.block_weights
        if weights.numbers or any("%" in selector for selector, _ in weights.rules):
            problem = "these block weights count the model's blocks, and a LoRA may lack some"
            raise RefusalError(problem, file=entry.path, remedy=NEEDS_MODEL)
    options, faults = [], []
    for model in skeletons(adapters, job.family, as_named=as_named):
        try:
            options.append(on(model))
        except RefusalError as refusal:
            faults.append(refusal)
    if not options:
        raise RefusalError(faults[0].problem, file=faults[0].file, remedy=NEEDS_MODEL)
    if job.to is None:  # a family in which no name changes is right whichever is meant
        names = {layer.name for adapter in adapters for layer in adapter.layers}
        options = [o for o in options if {t.layer for t in o.targets} <= names][:1] or options
    outcomes = [{(t.layer, t.view.shape) for t in each.targets} for each in options]
    if any(outcome != outcomes[0] for outcome in outcomes):
        families = (each.model.components[0].family for each in options)
        raise RefusalError(
            "it may be made for families whose layers are named differently: "
            + ", ".join(family.name for family in families if family),
            file=entries[0].path,
            remedy="Choose one with --family, or name the model with --model.",
        )
    for target in options[0].targets if dialect != "kohya" else ():
        if is_run_together(target.name):
            problem = f"the name {target.module} does not show where its dots belong"
            raise RefusalError(problem, file=entries[0].path, remedy=NEEDS_MODEL)
    return options[0]


def _only_renames(layer: Layer, patches: Sequence[Patch], target: Target) -> bool:
    """Whether the target is the very weight that the layer was made for, under ComfyUI's rules."""
    is_same = all(
        patch.name == layer.name and patch.frame.reshape(target.view.shape) == target.view
        for patch in patches
        if patch.frame.size == target.view.size
    ) and all(patch.frame.size == target.view.size for patch in patches)
    is_weight = target.name.endswith((".weight", ".scale"))
    return is_same and is_weight and not layer.config and "magnitude" not in layer.tensors


def _renamed(layer: Layer, target: Target) -> Step:
    tensors = {
        f"{target.layer}.{_RENAMED_SLOTS.get(slot, tensor.key[len(layer.name) + 1 :])}": tensor
        for slot, tensor in layer.tensors.items()
        if slot not in _OTHER_PARAMETERS
    }

    def make(_: Lane, spill: Spill) -> Made:
        numbers = {f"{target.layer}.{slot}": spill.number(n) for slot, n in layer.numbers.items()}
        return Made({name: tensor.stored for name, tensor in tensors.items()} | numbers)

    values = sum(tensor.size for tensor in tensors.values())
    return Step(target.layer, target.view.sources, None, values, values, make)


def _file(
    job: Combine | ConvertLora,
    dialect: str,
    placed: _Placed,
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
