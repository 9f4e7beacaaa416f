"""Choices about the output that the window makes or offers."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection, Iterator
from itertools import chain, count
from pathlib import Path

from ....core.families import NATIVE, Model
from ....core.plan.casting import FP8_SCALED, matches
from ....core.plan.recipe import AoaSource, Recipe
from ....core.storage import Checkpoint
from ....core.storage.codecs import WRITABLE_BLOCKS
from .keys import Node
from .slices import SliceMap

_FILE_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")


def suggest_output(
    recipe: Recipe, checkpoint: Checkpoint, taken: Collection[Path] = (), folder: Path | None = None
) -> Path:
    """A free name, by default beside the model: a folder for a folder, and else a file."""
    place = (checkpoint.path or Path("model")).absolute()
    in_folder = bool(checkpoint.side_files) or place.is_dir()
    if in_folder and not place.is_dir():
        place = place.parent
    if place.parent.name == "snapshots":
        # Hugging Face's cache is no place for an output, and a commit's hash is no name.
        place = Path.home() / place.parent.parent.name.rpartition("--")[2]
    if recipe.dtype in WRITABLE_BLOCKS or (recipe.dtype == "keep" and checkpoint.sets[0].gguf):
        suffix = ".gguf"
    elif recipe.max_shard_size or recipe.sharding or (in_folder and recipe.dtype != FP8_SCALED):
        suffix = ""
    else:
        suffix = ".safetensors"
    stem = place.name if in_folder else place.stem.removesuffix(".safetensors.index")
    job = "merged" if recipe.merge else "fused" if recipe.loras else "converted"
    stem += f"-{recipe.components.only or job}"
    return free_path(folder or place.parent, stem, suffix, taken)


def free_path(folder: Path, stem: str, suffix: str, taken: Collection[Path]) -> Path:
    stems = chain([stem], (f"{stem}-{number}" for number in count(2)))
    paths = (folder / f"{each}{suffix}" for each in stems)
    return next(path for path in paths if path not in taken and not os.path.lexists(path))


def split_name(path: Path) -> tuple[str, str]:
    """Stem and suffix. A dot in a folder's name, as in Wan2.2, starts no suffix."""
    return (path.stem, path.suffix) if path.suffix.lower() in _FILE_SUFFIXES else (path.name, "")


def recipe_beside(output: Path) -> Path:
    return output.parent / f"{split_name(output)[0]}.recipe.toml"


def is_kept_wide(key: str, recipe: Recipe, slices: SliceMap | None) -> bool:
    names = slices.outputs_of(key) if slices else (key,)
    return any(matches(name, pattern) for pattern in recipe.keep_wide for name in names)


def toggled_wide(nodes: Collection[Node], recipe: Recipe, slices: SliceMap) -> tuple[str, ...]:
    """The patterns with these rows added, or taken out if all are in. They name outputs."""
    outputs = {node: [n for key in node.keys for n in slices.outputs_of(key)] for node in nodes}
    if all(is_kept_wide(node.keys[0], recipe, slices) for node in nodes):
        names = [name for each in outputs.values() for name in each]
        return tuple(p for p in recipe.keep_wide if not any(matches(name, p) for name in names))
    patterns = list(recipe.keep_wide)
    for node, names in outputs.items():
        keeps_names = names == list(node.keys)
        patterns += map(glob.escape, [node.path.rstrip(".")] if keeps_names else names)
    return tuple(dict.fromkeys(patterns))


def starting_programs(model: Model) -> Iterator[tuple[str, AoaSource]]:
    """The family's programs that apply to this model, by title."""
    main = model.components[0]
    if main.family is None:
        return
    for name in main.family.layouts:
        if not (text := main.family.program(name)) or main.layout not in (NATIVE, name):
            continue
        reverse = main.layout == name
        if main.prefix:
            prefixed = f"{main.prefix}**"
            text = f"{text}** -> {prefixed}\n" if reverse else f"{prefixed} -> **\n{text}"
        title = f"{main.family.title}: {main.layout} → {name if main.layout == NATIVE else NATIVE}"
        yield title, AoaSource(text, reverse=reverse)
