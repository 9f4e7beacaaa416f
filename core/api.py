"""The library's jobs that write files."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from .adapters import open_adapter
from .collector import collector_paused
from .dtypes import dtype_label
from .engine.executor import execute, rehearse
from .engine.report import Report
from .engine.workers import Progress
from .errors import RefusalError, naming_file
from .families import Model
from .plan.block_presets import read_weights
from .plan.block_weights import NO_WEIGHTS, BlockWeights
from .plan.mapping import read_program
from .plan.model_edits import Components, Merge, MergeEntry, as_names
from .plan.plan import Plan
from .plan.planner import LoraSource, open_stack, plan_recipe
from .plan.recipe import AoaSource, Recipe, Resources, Sharding
from .plan.tool_documents import Job
from .plan.tool_jobs import Compare
from .storage import open_checkpoint
from .units import as_size

if TYPE_CHECKING:
    from .tools import Comparison, ToolReport

Location = str | PathLike[str]
ModelSource = (
    Location | tuple[Location, float | None] | tuple[Location, float | None, BlockWeights | str]
)
"""A path, alone, with a weight, or with block weights as well."""


class RunOptions(TypedDict, total=False):
    """Sizes are bytes, or text such as "256MB". docs/library.md describes each option."""

    device: str
    memory: int | str
    vram: int | str | None
    threads: int | None
    force: bool
    dry_run: bool
    progress: Callable[[Progress], object] | None
    cancel: threading.Event | None


class WriteOptions(RunOptions, total=False):
    """`metadata` sets entries, and removes those that are None."""

    dtype: str
    keep_wide: str | Sequence[str]
    rounding: str
    seed: int
    layout: str | None
    aoa: Location | AoaSource | None
    max_shard_size: int | str | None
    shards: int | None
    shard_axes: Mapping[str, int | None]
    metadata: Mapping[str, str | None]
    take: Mapping[str, Location]
    strip: str | Iterable[str]
    only: str | None
    component_dtypes: Mapping[str, str]


def fuse(
    model: Location,
    loras: Iterable[LoraSource],
    output: Location,
    *,
    skip_absent: bool = False,
    skip_unmatched: bool = False,
    **options: Unpack[WriteOptions],
) -> Report:
    """Write `model` with the LoRAs baked in. Raises `RefusalError` if it cannot be done right."""
    skips = {"skip_absent": skip_absent, "skip_unmatched": skip_unmatched}
    return _carry_out(lambda: plan_job(model, loras, output, options, None, **skips), options)


def convert(model: Location, output: Location, **options: Unpack[WriteOptions]) -> Report:
    """Write `model` in another layout, type or container."""
    return fuse(model, [], output, **options)


def remap(
    model: Location,
    program: Location,
    output: Location,
    *,
    reverse: bool = False,
    like: Location | None = None,
    **options: Unpack[WriteOptions],
) -> Report:
    """Write `model` through the AOA program in the file `program`."""
    options["aoa"] = read_program(Path(program), reverse=reverse, like=Path(like) if like else None)
    return fuse(model, [], output, **options)


def merge(
    models: Sequence[ModelSource],
    output: Location,
    *,
    method: str = "sum",
    base: Location | None = None,
    density: float = 0.5,
    skip_mismatched: bool = False,
    loras: Iterable[LoraSource] = (),
    skip_absent: bool = False,
    skip_unmatched: bool = False,
    **options: Unpack[WriteOptions],
) -> Report:
    """Write the models merged, with the first one's layout, and any LoRAs baked in."""
    first, merging = read_merge(models, method, base, density, skip_mismatched)
    skips = {"skip_absent": skip_absent, "skip_unmatched": skip_unmatched}
    return _carry_out(lambda: plan_job(first, loras, output, options, merging, **skips), options)


def read_merge(
    models: Sequence[ModelSource],
    method: str,
    base: Location | None,
    density: float,
    skip_mismatched: bool,
) -> tuple[Path, Merge]:
    """The recipe's model, and its merge."""
    if isinstance(models, str | PathLike) or not models:
        raise TypeError("models are given as a list: [(model, weight), ...]")
    entries = []
    for given in models:
        path, weight, *more = given if isinstance(given, tuple | list) else (given, None)
        [blocks] = more or [NO_WEIGHTS]
        blocks = read_weights(blocks) if isinstance(blocks, str) else blocks
        entries.append(MergeEntry(Path(path), weight, blocks))
    first, *others = entries
    if first.blocks:
        problem = "the first model takes what the others leave, so it has no block weights"
        raise RefusalError(problem, file=first.path, remedy="Give them to the others.")
    origin = Path(base) if base else None
    merging = Merge(tuple(others), method.lower(), first.weight, origin, density, skip_mismatched)
    return first.path, merging


def run(
    recipe: Location,
    output: Location | None = None,
    *,
    search: Iterable[Location] = (),
    allow_changed: bool = False,
    **options: Unpack[RunOptions],
) -> Report | ToolReport | Comparison:
    """Repeat the job in a TOML recipe or inside an earlier output.

    Inputs are also looked for under the `search` folders. One that has changed is refused.
    """
    job = job_again(recipe, output, options, search, allow_changed)
    if isinstance(job, Recipe):
        return _carry_out(lambda: plan_again(job), options)
    from .tools import run_tool

    running: Any = {name: options.get(name) for name in ("progress", "cancel")}
    return run_tool(job, dry_run=options.get("dry_run", False), **running)


@collector_paused()
def job_again(
    source: Location,
    output: Location | None,
    options: RunOptions,
    search: Iterable[Location] = (),
    allow_changed: bool = False,
) -> Job:
    from .library import Library, saved_folders
    from .recipes import open_job, output_after

    _check_names(options, RunOptions)
    if isinstance(search, str | PathLike):
        raise TypeError("folders are given as a list: search=[folder, ...]")
    source = Path(source)
    opened = open_job(source, Library([*map(Path, search), *saved_folders()]).paths())
    with naming_file(source):
        opened.check(allow_changed=allow_changed)
        job = opened.recipe
        if isinstance(job, Recipe) and job.model is None:
            raise RefusalError("the recipe names no model", remedy="Add a [model] with its path.")
    job = replace(job, resources=read_resources(options, job.resources))
    if isinstance(job, Compare):
        return job
    output = Path(output) if output else job.output or output_after(source)
    return replace(job, output=output, force=options.get("force", False))


def plan_again(recipe: Recipe) -> Plan:
    assert recipe.model
    with collector_paused():
        stack = [(entry, open_adapter(entry.path)) for entry in recipe.loras if entry.enabled]
        return plan_recipe(recipe, Model.of(open_checkpoint(recipe.model)), stack)


def plan_job(
    model: Location,
    loras: Iterable[LoraSource],
    output: Location,
    options: WriteOptions,
    merge: Merge | None = None,
    **skips: bool,
) -> Plan:
    recipe = replace(_recipe(model, output, options), merge=merge)
    with collector_paused():
        return plan_recipe(recipe, Model.of(open_checkpoint(model)), open_stack(loras, **skips))


def _carry_out(make: Callable[[], Plan], options: RunOptions) -> Report:
    with ExitStack() as pause:
        pause.enter_context(collector_paused())
        plan = make()
        # Such a job is short, and the collector's scans of its plan would be a fifth of it.
        if not plan.is_mostly_tiny:
            pause.close()
        if options.get("dry_run"):
            return rehearse(plan)
        report = execute(plan, progress=options.get("progress"), cancel=options.get("cancel"))
        del plan
        return report


def _check_names(options: RunOptions, known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected option {min(unknown)!r}")


def _recipe(model: Location, output: Location, options: WriteOptions) -> Recipe:
    _check_names(options, WriteOptions)
    aoa, shards, axes = options.get("aoa"), options.get("shards"), options.get("shard_axes", {})
    return Recipe(
        model=Path(model),
        output=Path(output),
        layout=options.get("layout"),
        aoa=aoa if aoa is None or isinstance(aoa, AoaSource) else read_program(Path(aoa)),
        dtype=dtype_label(options.get("dtype")),
        keep_wide=as_names(options.get("keep_wide", ())),
        rounding=options.get("rounding", "auto").lower(),
        seed=options.get("seed", 0),
        max_shard_size=as_size(options.get("max_shard_size")),
        sharding=Sharding(shards or 0, tuple(axes.items())) if shards is not None or axes else None,
        force=options.get("force", False),
        resources=read_resources(options, Resources()),
        metadata=dict(options.get("metadata", {})),
        components=Components.of(
            options.get("take", {}),
            as_names(options.get("strip", ())),
            options.get("only"),
            options.get("component_dtypes", {}),
        ),
    )


def read_resources(options: RunOptions, otherwise: Resources) -> Resources:
    return Resources(
        device=options.get("device", otherwise.device),
        memory=as_size(options.get("memory")) or otherwise.memory,
        vram=as_size(options.get("vram", otherwise.vram)),
        threads=options.get("threads", otherwise.threads),
    )
