"""Computing a LoRA layer by layer, and handing the result to the executor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod, sqrt
from pathlib import Path
from typing import NamedTuple

from ..adapters.peft_config import METADATA_ENTRY
from ..dtypes import DType
from ..engine.devices import Device
from ..engine.executor import execute
from ..engine.lane import Lane
from ..engine.workers import Monitor
from ..errors import RefusalError, refusing_os_errors
from ..plan.casting import FLOAT_TYPES
from ..plan.embedded import RECIPE, record_of
from ..plan.local_paths import shareable_side_files
from ..plan.outputs import is_one_file
from ..plan.planner import make_plan
from ..plan.recipe import Recipe
from ..plan.tool_jobs import LORA_DTYPES, Combine, ConvertLora, Extract, LoraJob, Resize
from ..storage import Checkpoint, FileTensor, InputFile, Stored, WeightSet
from ..storage.checkpoint import ADAPTER_CONFIG, ADAPTER_STEM
from ..storage.folders import PICKLE_SUFFIXES
from ..storage.json_files import json_bytes
from ..storage.staging import Destination
from ..storage.tensors import quantised_within
from .lanes import Running, map_on_lanes, plain_model
from .peft_settings import Settings, as_metadata
from .reports import LayerResult, ToolReport
from .spill import Spill, Spilled, scratch_file


class Made(NamedTuple):
    """One layer's tensors. Of the sum of squares `total` of its change, they lose `lost`."""

    tensors: Mapping[str, Spilled | Stored]
    rank: int | None = None
    total: float = 0.0
    lost: float = 0.0


class Step(NamedTuple):
    """`rank` and `values` are the most that `make` may need. `work` counts towards progress."""

    name: str
    keys: tuple[str, ...]
    rank: int | None
    values: int
    work: int
    make: Callable[[Lane, Spill], Made]
    is_layer: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraFile:
    """`settings` gives peft's configuration for each component, from the ranks by layer name."""

    job: Extract | Combine | Resize | ConvertLora
    dialect: str
    steps: Sequence[Step]
    device: Device
    inputs: Mapping[Path, Checkpoint]
    usual_type: DType
    settings: Callable[[Mapping[str, int]], Mapping[str, Settings]]
    metadata: Mapping[str, str] = field(default_factory=dict)
    side_files: Mapping[str, Path] = field(default_factory=dict)
    left_out: Sequence[str] = ()
    notes: Sequence[str] = ()


def is_folder(job: LoraJob) -> bool:
    return job.output is not None and not is_one_file(job.output)


def usual_type(*checkpoints: Checkpoint) -> DType:
    """The type that most of their values have. Factors are never narrower than 16 bits."""
    counts: Counter[DType] = Counter()
    for tensor in (each for checkpoint in checkpoints for each in checkpoint.tensors.values()):
        is_wide = tensor.dtype in (DType.BF16, DType.F32) and not quantised_within(tensor)
        counts[tensor.dtype if is_wide else DType.F16] += prod(tensor.shape)
    return counts.most_common(1)[0][0]


def write_lora(lora: LoraFile, dry_run: bool, running: Running) -> ToolReport:
    job = lora.job
    if job.dtype not in LORA_DTYPES:
        remedy = f"Choose from {', '.join(LORA_DTYPES)}."
        raise RefusalError(f"a LoRA cannot have the dtype {job.dtype!r}", remedy=remedy)
    asked = FLOAT_TYPES.get(job.dtype)
    size = (asked or lora.usual_type).nbytes(sum(step.values for step in lora.steps))
    steps = (step for step in lora.steps if step.values and step.is_layer)
    report = ToolReport(
        output=job.output.absolute() if job.output else None,
        dialect=lora.dialect,
        size=size,
        layers=tuple(LayerResult(step.name, step.keys, step.rank) for step in steps),
        left_out=tuple(lora.left_out),
        notes=tuple(lora.notes),
    )
    if dry_run and job.output is None:
        return report
    destination = _destination(lora, size)
    destination.check()
    if dry_run:
        return report
    monitor = Monitor(sum(step.work for step in lora.steps), **running)
    with scratch_file(destination) as path:
        with refusing_os_errors(destination.path, "write it"), path.open("xb") as stream:
            spill = Spill(stream, asked, lora.usual_type)
            works = ((step.work, partial(_make, step, spill)) for step in lora.steps)
            made = map_on_lanes(works, lora.device, monitor)
        size = _write(lora, made, InputFile.at(path), destination, monitor)
    return _measured(replace(report, size=size), lora.steps, made, monitor)


def _make(step: Step, spill: Spill, lane: Lane) -> Made:
    return step.make(lane, spill)


def _destination(lora: LoraFile, size: int) -> Destination:
    job = lora.job
    if job.output is None:
        raise RefusalError("the job has no output", remedy="Choose where to write it.")
    is_other_format = job.output.suffix.lower() in (".gguf", *PICKLE_SUFFIXES)
    if is_other_format or (is_folder(job) and lora.dialect != "peft"):
        raise RefusalError(
            f"a {lora.dialect} LoRA is a safetensors file",
            file=job.output,
            remedy="End the output's name in .safetensors.",
        )
    inputs = [file.path for each in lora.inputs.values() for file in each.files]
    inputs += [path for each in lora.inputs.values() for path in each.side_files.values()]
    names = [f"{ADAPTER_STEM}.safetensors", ADAPTER_CONFIG, *lora.side_files]
    return Destination(job.output, 2 * size, inputs, job.force, names if is_folder(job) else None)


def _write(
    lora: LoraFile, made: Sequence[Made], spill: InputFile, output: Destination, monitor: Monitor
) -> int:
    tensors: dict[str, Stored] = {
        key: FileTensor(each.shape, each.dtype, spill, each.offset)
        if isinstance(each, Spilled)
        else each
        for layer in made
        for key, each in layer.tensors.items()
    }
    if not tensors:
        if any(each.total for each in made):
            remedy = "Include them with --differences or --embeddings."
            raise RefusalError("only tensors that the LoRA leaves out have changed", remedy=remedy)
        raise RefusalError("no weight changes, so the LoRA would be empty")
    ranks = {s.name: each.rank for s, each in zip(lora.steps, made, strict=True) if each.rank}
    settings, job = lora.settings(ranks), lora.job
    metadata = {key: text for key, text in lora.metadata.items() if key != METADATA_ENTRY}
    metadata[RECIPE] = record_of(job, lora.inputs)
    sides: dict[str, Path | bytes] = {}
    if is_folder(job):
        sides = {**lora.side_files, ADAPTER_CONFIG: json_bytes(next(iter(settings.values())))}
    elif settings:
        metadata |= as_metadata(settings)
    files = tuple(file for each in lora.inputs.values() for file in each.files)
    # A full LoKr layer has no rank of its own, and may be scaled by the stated one.
    if not any(key.endswith(".lokr_w2") for key in tensors):
        metadata = _with_rank(metadata, ranks)
    sets = (WeightSet(stem=ADAPTER_STEM, metadata=metadata),)
    recipe = Recipe(
        output=job.output, force=job.force, resources=replace(job.resources, device="cpu")
    )
    plan = make_plan(recipe, plain_model(Checkpoint(None, tensors, sets, files)), [])
    plan = replace(plan, side_files=shareable_side_files(sides), inputs=tuple(output.inputs))
    return execute(plan, cancel=monitor.cancel).size


def _with_rank(metadata: dict[str, str], ranks: Mapping[str, int]) -> dict[str, str]:
    """kohya's entries for rank and alpha, which are stale once a rank has changed."""
    stated, distinct = metadata.get("ss_network_dim"), set(map(str, ranks.values()))
    if stated is None or distinct <= {stated}:
        return metadata
    rank = distinct.pop() if len(distinct) == 1 else "Dynamic"
    return metadata | {"ss_network_dim": rank, "ss_network_alpha": "Dynamic"}


def _measured(
    report: ToolReport, steps: Sequence[Step], made: Sequence[Made], monitor: Monitor
) -> ToolReport:
    pairs = list(zip(steps, made, strict=True))
    layers = tuple(
        LayerResult(step.name, step.keys, each.rank, *_share_and_error([each]))
        for step, each in pairs
        if each.tensors and step.is_layer
    )
    missed = [step.name for step, each in pairs if each.lost and not each.tensors]
    share, error = _share_and_error(made)
    notes = report.notes
    if missed:
        lost = sum(each.lost for each in made if not each.tensors) / sum(e.total for e in made)
        notes += (
            f"{lost:.1%} of the change is in tensors that were left out. --differences includes "
            "norms and biases, and --embeddings token tables.",
        )
    return replace(
        report,
        layers=layers,
        left_out=(*report.left_out, *missed),
        notes=notes,
        share=share,
        error=error,
        seconds=monitor.seconds,
        memory=monitor.ledger.use(),
    )


def _share_and_error(made: Sequence[Made]) -> tuple[float, float]:
    total = sum(each.total for each in made)
    lost = max(0.0, sum(each.lost for each in made) / total) if total else 0.0
    return 1 - lost, sqrt(lost)
