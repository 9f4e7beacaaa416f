"""Which file each output tensor goes to, and what goes beside them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import RefusalError
from ..geometry import Mosaic, Shape
from ..storage import Checkpoint, WeightSet
from ..storage.checkpoint import CONFIG
from ..storage.codecs import BlockCodec
from ..storage.folders import LIBRARY_STEMS, PICKLE_SUFFIXES
from ..storage.gguf_files.llama_names import is_language_model
from ..storage.json_files import json_bytes, read_json_object
from ..storage.parallel_shards import shard_metadata, shard_name
from ..storage.safetensors_format import SUFFIXES, make_header
from .casting import FP8_SCALED, Cast, matches
from .physical import Layer, layer_of, markers, size_of
from .plan import OutputFile
from .recipe import Recipe, Sharding

MAX_SHARDS = 4096


def is_one_file(output: Path) -> bool:
    return output.suffix.lower() in (*SUFFIXES, ".gguf")


def _check_name(output: Path, checkpoint: Checkpoint) -> None:
    if output.suffix.lower() in PICKLE_SUFFIXES:
        remedy = "End the name in .safetensors, .sft or .gguf, or give a folder's name."
        raise RefusalError("Tensorweld does not write torch files", file=output, remedy=remedy)
    if checkpoint.side_files and output.name in (f"{s}.safetensors" for s in LIBRARY_STEMS):
        homes = {file.path.parent.resolve() for file in checkpoint.files}
        if output.parent.resolve() in homes and not output.exists():
            problem = "loaders would load this file in place of the model in its folder"
            raise RefusalError(problem, file=output, remedy="Choose another name or folder.")


def lay_out(
    recipe: Recipe,
    cast: Cast,
    sets: Sequence[WeightSet],
    side_files: Mapping[str, Path],
    checkpoint: Checkpoint,
) -> tuple[list[OutputFile], dict[str, Path | bytes], list[str]]:
    """The output's safetensors files, its side files, and notes on them."""
    output = recipe.output
    _check_encodings(recipe, cast, sets[0])
    if output:
        _check_name(output, checkpoint)
    layers = _layers(cast, checkpoint)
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
        return [_file("", layers, _metadata(sets[0]))], {}, []

    notes = []

    files: list[OutputFile] = []
    sides: dict[str, Path | bytes] = dict(side_files)
    for weights, own in _by_set(layers, sets):
        folder = f"{weights.folder}/" if weights.folder else ""
        metadata = {**_metadata(weights), "format": "pt"}
        if _has_unread_scales(weights, cast):
            notes.append(
                f"No quantization_config describes the scales in {weights.folder or 'the folder'}, "
                "so from_pretrained would ignore them. For that, choose a wide dtype."
            )
        original = side_files.get(folder + CONFIG)
        if weights.config is None:
            sides.pop(folder + CONFIG, None)
        elif original is None or read_json_object(original) != weights.config:
            sides[folder + CONFIG] = json_bytes(weights.config)
        if recipe.sharding:
            files += _parallel_shards(folder, _mosaics(own), metadata, recipe.sharding)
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
    return files, sides, notes


def _check_encodings(recipe: Recipe, cast: Cast, weights: WeightSet) -> None:
    output = recipe.output
    codecs = (each.codec for each in cast.encodings.values())
    if blocks := next((codec for codec in codecs if isinstance(codec, BlockCodec)), None):
        raise RefusalError(
            f"only a GGUF file can hold {blocks.label} tensors",
            file=output,
            remedy="End the output's name in .gguf, or choose a dtype such as bf16.",
        )
    if output is None or is_one_file(output):
        return
    remedy = "End the output's name in .safetensors."
    if recipe.dtype == FP8_SCALED:
        problem = f"{FP8_SCALED} is ComfyUI's convention, which no library loads from a folder"
        raise RefusalError(problem, file=output, remedy=remedy)
    if weights.gguf and is_language_model(weights.gguf):
        problem = "a GGUF holds no config.json or tokenizer files to make a model's folder from"
        raise RefusalError(problem, file=output, remedy=remedy)


def _has_unread_scales(weights: WeightSet, cast: Cast) -> bool:
    is_scaled = any(key.startswith(weights.prefix) for key in cast.encodings)
    return is_scaled and "quantization_config" not in (weights.config or {})


def _metadata(weights: WeightSet) -> Mapping[str, str]:
    gguf_only = ("general.", "tokenizer.") if weights.gguf else ()
    return {key: text for key, text in weights.metadata.items() if not key.startswith(gguf_only)}


def _layers(cast: Cast, checkpoint: Checkpoint) -> list[Layer]:
    if not cast.encodings:
        return [{key: mosaic} for key, mosaic in cast.tensors.items()]
    layers = [
        layer_of(key, mosaic, cast.encodings.get(key), checkpoint.tensors)
        for key, mosaic in cast.tensors.items()
    ]
    layers += [{key: marker} for key, marker in markers(cast.encodings).items()]
    [(key, uses)] = Counter(key for layer in layers for key in layer).most_common(1)
    if uses > 1:
        raise RefusalError(f"{key} would be both a tensor and another's scale or marker")
    return layers


def _mosaics(layers: Sequence[Layer]) -> dict[str, Mosaic]:
    mosaics = {k: each for layer in layers for k, each in layer.items() if isinstance(each, Mosaic)}
    if len(mosaics) < sum(map(len, layers)):
        raise RefusalError(
            "quantised weights cannot be cut into tensor-parallel shards",
            remedy="Choose a dtype without scales, such as bf16 or fp8.",
        )
    return mosaics


def _file(name: str, layers: Sequence[Layer], metadata: Mapping[str, str]) -> OutputFile:
    # Wider types go first, which aligns every tensor for loaders that map the file. Scales take
    # their codes along where that upsets nothing, so that one reading of the weight serves both.
    by_width: dict[int, Layer] = defaultdict(dict)
    for layer in layers:
        widest = max(each.dtype.bits for each in layer.values()) if len(layer) > 1 else 0
        for key, each in layer.items():
            bits = each.dtype.bits
            follows = bits < widest and each.size * bits % widest == 0
            by_width[widest if follows else bits][key] = each
    ordered: Layer = {}
    for width in sorted(by_width, reverse=True):
        ordered |= by_width[width]
    entries = ((key, each.shape, each.dtype) for key, each in ordered.items())
    return OutputFile(name, make_header(entries, metadata), ordered)


def _by_set(
    layers: Sequence[Layer], sets: Sequence[WeightSet]
) -> Iterator[tuple[WeightSet, Sequence[Layer]]]:
    prefixes = tuple(each.prefix for each in sets)
    if stray := next((k for layer in layers for k in layer if not k.startswith(prefixes)), None):
        raise RefusalError(
            f"{stray} belongs to none of the pipeline's sub-folders",
            remedy=f"Start its name with one of: {', '.join(prefixes)}",
        )
    for weights in sets:
        prefix = weights.prefix
        own = [
            {key.removeprefix(prefix): each for key, each in layer.items()}
            for layer in layers
            if next(iter(layer)).startswith(prefix)
        ]
        if own:
            yield weights, own


def _by_size(layers: Sequence[Layer], limit: int | None) -> list[list[Layer]]:
    groups: list[list[Layer]] = [[]]
    used = 0
    for layer in layers:
        size = size_of(layer)
        if limit and used and used + size > limit:
            groups.append([])
            used = 0
        groups[-1].append(layer)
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
            folder + shard_name(shard),
            [{key: mosaic} for key, mosaic in own.items()],
            {**metadata, **shard_metadata(corners[shard], count)},
        )
        for shard, own in enumerate(parts)
    ]
