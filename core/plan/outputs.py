"""Which file each output tensor goes to, and what goes beside them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import RefusalError
from ..storage import Checkpoint, WeightSet
from ..storage.checkpoint import CONFIG
from ..storage.codecs import BlockCodec
from ..storage.codecs.conventions import QUANTISATION_CONFIG
from ..storage.folders import LIBRARY_STEMS, PICKLE_SUFFIXES
from ..storage.gguf_files.llama_names import is_language_model
from ..storage.json_files import json_bytes, read_json_object
from ..storage.safetensors_format import SUFFIXES, make_header
from .casting import FP8_SCALED, Cast
from .local_paths import shareable_side_files
from .physical import Layer, layer_of, markers, size_of
from .plan import OutputFile
from .recipe import Recipe
from .sharding import MAX_SHARDS, cut_shards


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
) -> tuple[list[OutputFile], dict[str, Path | bytes]]:
    """The output's safetensors files and its side files."""
    output = recipe.output
    _check_encodings(recipe, cast, sets[0])
    if output:
        _check_name(output, checkpoint)
    if recipe.sharding and recipe.max_shard_size:
        problem = "tensor-parallel shards are one file each, so their size cannot be limited"
        raise RefusalError(problem, file=output, remedy="Leave out --max-shard-size.")
    layers = _layers(cast, checkpoint)
    is_sharded = bool(recipe.sharding or recipe.max_shard_size)
    is_folder = not is_one_file(output) if output else bool(side_files) or is_sharded
    if not is_folder:
        if is_sharded:
            remedy = "Give the output a name without a file extension."
            raise RefusalError("shards are written to a folder", file=output, remedy=remedy)
        if sets[0].folder:
            raise RefusalError(
                "a pipeline holds several models, and no tool loads them from one file",
                file=output,
                remedy="Write a folder, or open one of the pipeline's sub-folders as the model.",
            )
        return [_file("", layers, _metadata(sets[0]))], {}

    files: list[OutputFile] = []
    sides: dict[str, Path | bytes] = dict(side_files)
    for weights, own in _by_set(layers, sets):
        if output:
            _check_scales_are_read(output, weights, cast, checkpoint)
        folder = f"{weights.folder}/" if weights.folder else ""
        original = side_files.get(folder + CONFIG)
        if weights.config is None:
            sides.pop(folder + CONFIG, None)
        elif original is None or read_json_object(original) != weights.config:
            sides[folder + CONFIG] = json_bytes(weights.config)
        own_files, index = _library_files(recipe, folder, weights, own)
        files += own_files
        sides |= index
    return files, shareable_side_files(sides)


def _library_files(
    recipe: Recipe, folder: str, weights: WeightSet, layers: Sequence[Layer]
) -> tuple[list[OutputFile], dict[str, bytes]]:
    """One model's weight files under the names that its library looks for, and any index."""
    metadata = {**_metadata(weights), "format": "pt"}
    if recipe.sharding:
        shards = cut_shards(layers, recipe.sharding)
        return [_file(folder + s.name, s.layers, metadata | s.metadata) for s in shards], {}
    groups = _by_size(layers, recipe.max_shard_size or weights.largest_shard)
    stem = folder + ("model" if weights.stem in (None, "pytorch_model") else str(weights.stem))
    if len(groups) == 1:
        return [_file(f"{stem}.safetensors", layers, metadata)], {}
    files = [
        _file(f"{stem}-{number:05}-of-{len(groups):05}.safetensors", group, metadata)
        for number, group in enumerate(groups, 1)
    ]
    index = {
        "metadata": {"total_size": sum(file.size - len(file.header) for file in files)},
        "weight_map": {k: file.name.removeprefix(folder) for file in files for k in file.tensors},
    }
    return files, {f"{stem}.safetensors.index.json": json_bytes(index)}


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


def _check_scales_are_read(
    output: Path, weights: WeightSet, cast: Cast, source: Checkpoint
) -> None:
    """A folder that came without a word on its scales has a loader of its own, as LightX2V's."""
    is_as_it_came = (weights.stem, weights.config) in [(s.stem, s.config) for s in source.sets]
    if is_as_it_came or QUANTISATION_CONFIG in (weights.config or {}):
        return
    if any(key.startswith(weights.prefix) for key in cast.encodings):
        raise RefusalError(
            "from_pretrained would load this folder without its weights' scales",
            file=output,
            remedy="Choose a wide dtype such as bf16, or end the output's name in .safetensors.",
        )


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
