"""The library's jobs that write files."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TypedDict, Unpack

from .adapters import open_adapter
from .aoa import collector_paused
from .engine.executor import execute, rehearse
from .engine.report import Report
from .engine.workers import Progress
from .errors import RefusalError, naming_file
from .families import open_model
from .plan.mapping import read_program
from .plan.plan import Plan
from .plan.planner import LoraSource, open_stack, plan_recipe
from .plan.recipe import AoaSource, Recipe, Resources, Sharding
from .units import as_size

Location = str | PathLike[str]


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
    keep_wide: Sequence[str]
    rounding: str
    seed: int
    layout: str | None
    aoa: Location | AoaSource | None
    max_shard_size: int | str | None
    shards: int | None
    shard_axes: Mapping[str, int | None]
    metadata: Mapping[str, str | None]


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
    return _carry_out(plan_job(model, loras, output, options, **skips), options)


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


def run(
    recipe: Location,
    output: Location | None = None,
    *,
    search: Iterable[Location] = (),
    allow_changed: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Repeat the job in a TOML recipe or inside an earlier output.

    Inputs are also looked for under the `search` folders. One that has changed is refused.
    """
    return _carry_out(plan_again(recipe, output, options, search, allow_changed), options)


def plan_again(
    source: Location,
    output: Location | None,
    options: RunOptions,
    search: Iterable[Location] = (),
    allow_changed: bool = False,
) -> Plan:
    from .library import Library, saved_folders
    from .recipes import open_recipe, output_after

    _check_names(options, RunOptions)
    if isinstance(search, str | PathLike):
        raise TypeError("folders are given as a list: search=[folder, ...]")
    source = Path(source)
    opened = open_recipe(source, Library([*map(Path, search), *saved_folders()]).paths())
    with naming_file(source):
        opened.check(allow_changed=allow_changed)
        recipe, model = opened.recipe, opened.recipe.model
        if model is None:
            raise RefusalError("the recipe names no model", remedy="Add a [model] with its path.")
    recipe = replace(
        recipe,
        output=Path(output) if output else recipe.output or output_after(source),
        force=options.get("force", False),
        resources=_resources(options, recipe.resources),
    )
    with collector_paused():
        stack = [(entry, open_adapter(entry.path)) for entry in recipe.loras if entry.enabled]
        return plan_recipe(recipe, open_model(model), stack)


def plan_job(
    model: Location,
    loras: Iterable[LoraSource],
    output: Location,
    options: WriteOptions,
    **skips: bool,
) -> Plan:
    recipe = _recipe(model, output, options)
    with collector_paused():
        return plan_recipe(recipe, open_model(model), open_stack(loras, **skips))


def _carry_out(plan: Plan, options: RunOptions) -> Report:
    if options.get("dry_run"):
        return rehearse(plan)
    return execute(plan, progress=options.get("progress"), cancel=options.get("cancel"))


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
        dtype=options.get("dtype", "keep").lower(),
        keep_wide=tuple(options.get("keep_wide", ())),
        rounding=options.get("rounding", "auto").lower(),
        seed=options.get("seed", 0),
        max_shard_size=as_size(options.get("max_shard_size")),
        sharding=Sharding(shards or 0, tuple(axes.items())) if shards is not None or axes else None,
        force=options.get("force", False),
        resources=_resources(options, Resources()),
        metadata=dict(options.get("metadata", {})),
    )


def _resources(options: RunOptions, otherwise: Resources) -> Resources:
    return Resources(
        device=options.get("device", otherwise.device),
        memory=as_size(options.get("memory")) or otherwise.memory,
        vram=as_size(options.get("vram", otherwise.vram)),
        threads=options.get("threads", otherwise.threads),
    )
