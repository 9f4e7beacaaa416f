"""The output's names and layout: a family's conversion, then the user's AOA program."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from .. import aoa
from ..errors import RefusalError
from ..families import Model, convert
from ..geometry import Mosaic, Shape
from ..storage import Checkpoint, WeightSet
from ..storage.checkpoint import CONFIG
from ..storage.folders import DIFFUSERS_STEM
from ..storage.parallel_shards import shard_count
from ..user_files import read_text
from .recipe import AoaSource, Recipe

RECORDED_SHAPES = "tensorweld.aoa_shapes"
MAX_PROGRAM_BYTES = 64_000_000


@dataclass(frozen=True, slots=True)
class Mapped:
    tensors: Mapping[str, Mosaic]
    sets: tuple[WeightSet, ...]
    side_files: Mapping[str, Path]
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    remap: aoa.Remap | None = None


def read_program(path: Path, *, reverse: bool = False, like: Path | None = None) -> AoaSource:
    return AoaSource(read_text(path, MAX_PROGRAM_BYTES), path.name, reverse, like, path)


def map_tensors(model: Model, recipe: Recipe, like: Checkpoint | None) -> Mapped:
    checkpoint = model.checkpoint
    mapped = Mapped(checkpoint.mosaics, checkpoint.sets, checkpoint.side_files)
    if recipe.layout:
        mapped = _converted(mapped, model, recipe.layout)
    if recipe.aoa:
        degree = recipe.sharding.count if recipe.sharding else 1
        mapped = _remapped(mapped, checkpoint, recipe.aoa, like, degree)
    return mapped


def _converted(mapped: Mapped, model: Model, layout: str) -> Mapped:
    converted = convert(model, layout)
    main = model.components[0]
    old = model.checkpoint.set_of(main.keys[0]) or mapped.sets[0]
    if layout == main.layout and (old.stem or not (converted.config or converted.notes)):
        return mapped
    stem = DIFFUSERS_STEM if main.role in ("denoiser", "vae") else "model"
    # The source's config describes the source's layout.
    sides = {name: path for name, path in mapped.side_files.items() if name != CONFIG}
    weights = replace(old, folder="", stem=stem, config=converted.config)
    return Mapped(
        converted.tensors,
        (weights,),
        {} if old.folder else sides,
        converted.dropped,
        converted.notes,
    )


def _remapped(
    mapped: Mapped, checkpoint: Checkpoint, source: AoaSource, like: Checkpoint | None, degree: int
) -> Mapped:
    def source_degree(key: str, axis: int) -> int:
        return shard_count(checkpoint.tensors[key], axis) if key in checkpoint.tensors else 1

    recorded = None
    with suppress(KeyError, msgspec.DecodeError):
        recorded = msgspec.json.decode(checkpoint.metadata[RECORDED_SHAPES], type=dict[str, Shape])
    remap = aoa.evaluate(
        aoa.parse(source.text, source.name),
        mapped.tensors,
        reverse=source.reverse,
        like=like.tensors if like else None,
        recorded_shapes=recorded,
        source_degree=source_degree,
        destination_degree=degree,
    )
    if not remap.tensors:
        raise RefusalError("the program leaves no tensors", file=source.name)
    record = {RECORDED_SHAPES: msgspec.json.encode(remap.shapes_to_record).decode()}
    sets = []
    for weights in mapped.sets:
        metadata = {k: v for k, v in weights.metadata.items() if k != RECORDED_SHAPES}
        sets.append(
            replace(weights, metadata=metadata | (record if remap.shapes_to_record else {}))
        )
    notes = list(mapped.notes)
    for names, fate in (
        (remap.partly_dropped, "Partly dropped"),
        (remap.overwritten, "Overwritten"),
    ):
        if names:
            notes.append(f"{fate} by {source.name} ({len(names):,}): {', '.join(names[:20])}.")
    if remap.idle_lines:
        lines = ", ".join(map(str, remap.idle_lines[:20]))
        notes.append(f"Lines of {source.name} that matched no tensor: {lines}.")
    dropped = (*mapped.dropped, *remap.dropped)
    return Mapped(remap.tensors, tuple(sets), mapped.side_files, dropped, tuple(notes), remap)
