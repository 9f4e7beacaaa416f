"""Which file each output tensor goes to, and what goes beside them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import RefusalError
from ..geometry import Mosaic, Shape
from ..storage import WeightSet
from ..storage.checkpoint import CONFIG
from ..storage.json_files import json_bytes, read_json_object
from ..storage.parallel_shards import shard_metadata, shard_name
from ..storage.safetensors_format import SUFFIXES, make_header
from .casting import matches
from .plan import OutputFile
from .recipe import Recipe, Sharding

MAX_SHARDS = 4096


def is_one_file(output: Path) -> bool:
    return output.suffix.lower() in (*SUFFIXES, ".gguf")


def lay_out(
    recipe: Recipe,
    tensors: Mapping[str, Mosaic],
    sets: Sequence[WeightSet],
    side_files: Mapping[str, Path],
) -> tuple[list[OutputFile], dict[str, Path | bytes]]:
    """The output's weight files and side files."""
    output = recipe.output
    if output and output.suffix.lower() == ".gguf":
        raise RefusalError("writing GGUF is not supported yet", file=output)
    if (
        is_one_file(output)
        if output
        else not (side_files or recipe.sharding or recipe.max_shard_size)
    ):
        if recipe.sharding or recipe.max_shard_size:
            remedy = "Give the output a name without a file extension."
            raise RefusalError("shards are written to a folder", file=output, remedy=remedy)
        if sets[0].folder:
            raise RefusalError(
                "a pipeline holds several models, and no tool loads them from one file",
                file=output,
                remedy="Write a folder, or open one of the pipeline's sub-folders as the model.",
            )
        return [_file("", tensors, sets[0].metadata)], {}

    files: list[OutputFile] = []
    sides: dict[str, Path | bytes] = dict(side_files)
    for weights, own in _by_set(tensors, sets):
        folder = f"{weights.folder}/" if weights.folder else ""
        metadata = {**weights.metadata, "format": "pt"}
        original = side_files.get(folder + CONFIG)
        if weights.config is None:
            sides.pop(folder + CONFIG, None)
        elif original is None or read_json_object(original) != weights.config:
            sides[folder + CONFIG] = json_bytes(weights.config)
        if recipe.sharding:
            files += _parallel_shards(folder, own, metadata, recipe.sharding)
            continue
        groups = _by_size(own, recipe.max_shard_size or weights.largest_shard)
        stem = folder + ("model" if weights.stem in (None, "pytorch_model") else str(weights.stem))
        if len(groups) == 1:
            files.append(_file(f"{stem}.safetensors", own, metadata))
            continue
        shards = [
            _file(f"{stem}-{number:05}-of-{len(groups):05}.safetensors", group, metadata)
            for number, group in enumerate(groups, 1)
        ]
        files += shards
        index = {
            "metadata": {"total_size": sum(shard.size - len(shard.header) for shard in shards)},
            "weight_map": {k: s.name.removeprefix(folder) for s in shards for k in s.tensors},
        }
        sides[f"{stem}.safetensors.index.json"] = json_bytes(index)
    return files, sides


def _file(name: str, tensors: Mapping[str, Mosaic], metadata: Mapping[str, str]) -> OutputFile:
    # Wider types go first, which aligns every tensor for loaders that map the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.bits))
    entries = ((key, mosaic.shape, mosaic.dtype) for key, mosaic in ordered.items())
    return OutputFile(name, make_header(entries, metadata), ordered)


def _by_set(
    tensors: Mapping[str, Mosaic], sets: Sequence[WeightSet]
) -> Iterator[tuple[WeightSet, Mapping[str, Mosaic]]]:
    prefixes = tuple(each.prefix for each in sets)
    if stray := next((key for key in tensors if not key.startswith(prefixes)), None):
        raise RefusalError(
            f"{stray} belongs to none of the pipeline's sub-folders",
            remedy=f"Start its name with one of: {', '.join(prefixes)}",
        )
    for weights in sets:
        prefix = weights.prefix
        if own := {k.removeprefix(prefix): m for k, m in tensors.items() if k.startswith(prefix)}:
            yield weights, own


def _by_size(tensors: Mapping[str, Mosaic], limit: int | None) -> list[dict[str, Mosaic]]:
    groups: list[dict[str, Mosaic]] = [{}]
    used = 0
    for key, mosaic in tensors.items():
        size = mosaic.dtype.nbytes(mosaic.size)
        if limit and used and used + size > limit:
            groups.append({})
            used = 0
        groups[-1][key] = mosaic
        used += size
    if len(groups) > MAX_SHARDS:
        problem = f"that size gives {len(groups):,} shards, over the limit of {MAX_SHARDS:,}"
        raise RefusalError(problem, remedy="Choose larger shards, such as 5GB.")
    return groups


def _parallel_shards(
    folder: str, tensors: Mapping[str, Mosaic], metadata: Mapping[str, str], sharding: Sharding
) -> list[OutputFile]:
    count = sharding.count
    if not 1 <= count <= MAX_SHARDS:
        raise RefusalError(f"the number of shards must be from 1 to {MAX_SHARDS:,}, not {count:,}")
    for pattern, _ in sharding.axes:
        if not any(matches(key, pattern) for key in tensors):
            raise RefusalError(f"no tensor matches the shard pattern {pattern!r}")
    parts: list[dict[str, Mosaic]] = [{} for _ in range(count)]
    corners: list[dict[str, Shape]] = [{} for _ in range(count)]
    for key, mosaic in tensors.items():
        rank = len(mosaic.shape)
        chosen = [axis for pattern, axis in sharding.axes if matches(key, pattern)]
        axis = chosen[-1] if chosen else 0 if rank >= 2 else None
        if axis is not None and not -rank <= axis < rank:
            raise RefusalError(f"{key} is {list(mosaic.shape)}, so it has no axis {axis} to cut")
        if axis is None or not mosaic.size:
            parts[0][key], corners[0][key] = mosaic, (0,) * rank
            continue
        axis %= rank
        whole = range(mosaic.shape[axis])
        step = -(-len(whole) // count)  # as torch.chunk and DTensor cut it
        for shard, start in enumerate(whole[::step]):
            parts[shard][key] = mosaic.slice(axis, whole[start : start + step])
            corners[shard][key] = tuple(start if each == axis else 0 for each in range(rank))
    return [
        _file(
            folder + shard_name(shard), own, {**metadata, **shard_metadata(corners[shard], count)}
        )
        for shard, own in enumerate(parts)
    ]
