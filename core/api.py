"""The library's jobs that write files."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TypedDict, Unpack

from .aoa import collector_paused
from .engine.executor import execute, rehearse
from .engine.report import Report
from .engine.workers import Progress
from .families import open_model
from .plan.mapping import read_program
from .plan.plan import Plan
from .plan.planner import LoraSource, open_stack, plan_recipe
from .plan.recipe import DEFAULT_MEMORY, AoaSource, Recipe, Resources, Sharding
from .units import as_size

Location = str | PathLike[str]


class WriteOptions(TypedDict, total=False):
    """Sizes are bytes, or text such as "256MB". docs/library.md describes each option."""

    dtype: str
    keep_wide: Sequence[str]
    rounding: str
    seed: int
    layout: str | None
    aoa: Location | AoaSource | None
    max_shard_size: int | str | None
    shards: int | None
    shard_axes: Mapping[str, int | None]
    device: str
    memory: int | str
    vram: int | str | None
    threads: int | None
    force: bool
    dry_run: bool
    progress: Callable[[Progress], object] | None
    cancel: threading.Event | None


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
    plan = plan_job(model, loras, output, options, **skips)
    if options.get("dry_run"):
        return rehearse(plan)
    return execute(plan, progress=options.get("progress"), cancel=options.get("cancel"))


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


def _recipe(model: Location, output: Location, options: WriteOptions) -> Recipe:
    if unknown := options.keys() - WriteOptions.__annotations__.keys():
        raise TypeError(f"unexpected option {min(unknown)!r}")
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
        resources=Resources(
            device=options.get("device", "auto"),
            memory=as_size(options.get("memory")) or DEFAULT_MEMORY,
            vram=as_size(options.get("vram")),
            threads=options.get("threads"),
        ),
    )
