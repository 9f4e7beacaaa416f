"""Which files of a Hugging Face folder are the weights, and which go along with them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import RefusalError, refusing_os_errors
from .checkpoint import CONFIG
from .json_files import read_json_object
from .safetensors_format import SUFFIXES

INDEX = re.compile(r"\.index(\.\w+)?\.json$", re.IGNORECASE)
SHARD = re.compile(r"-\d{5}-of-\d{5,6}(?=\.)")
RANK = re.compile(r"shard-\d{5}-")
PIPELINE = "model_index.json"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
LIBRARY_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model", "adapter_model")
MAX_SIDE_FILES = 2_000

_OTHER_FORMATS = (".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel")
_WEIGHTS = (*SUFFIXES, *PICKLE_SUFFIXES, *_OTHER_FORMATS)
_NOT_COPIED = ("adapter_config.json", "trainer_state.json", "__pycache__")


def is_weights(name: str) -> bool:
    return name.lower().endswith(_WEIGHTS) or bool(INDEX.search(name))


def children(folder: Path) -> list[Path]:
    with refusing_os_errors(folder, "list it"):
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def find_weights(folder: Path) -> Path | None:
    """The file or shard index that the folder's own library would load."""
    names = [path.name for path in children(folder) if not SHARD.search(path.name)]
    for suffixes in (SUFFIXES, PICKLE_SUFFIXES):
        found = [name for name in names if INDEX.sub("", name).lower().endswith(suffixes)]
        usual = [name for name in found if name.split(".")[0] in LIBRARY_STEMS]
        # A variant such as model.fp16.safetensors serves only when it is all there is.
        plain = [name for name in usual if name.replace(".index.json", "").count(".") == 1]
        choices = plain or usual or found
        if len(choices) > 1:
            raise RefusalError(
                f"the folder holds several models: {', '.join(choices[:5])}",
                file=folder,
                remedy="Choose one of the files.",
            )
        if choices:
            return folder / choices[0]
    return None


def read_index(index: Path) -> dict[str, Path]:
    """Each tensor's shard. An index may only name files beside it."""
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise RefusalError("this is not a shard index: it has no weight_map", file=index)
    shards: dict[str, Path] = {}
    for name in weight_map.values():
        if isinstance(name, str) and name in shards:
            continue
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0]+", name) or name == "..":
            raise RefusalError(
                f"the index names {name!r}, which is not a file beside it", file=index
            )
        shards[name] = index.parent / name
    return {key: shards[name] for key, name in weight_map.items()}


def side_files(folder: Path, weights: Iterable[Path]) -> dict[str, Path]:
    """Configs, tokenizers, templates and code, by their names relative to the folder."""
    weights = list(weights)
    used = {path.parent for path in weights}
    # A cache keeps every file in one folder of blobs, so links may lead where the weights' do.
    homes = {folder.resolve(), *(path.resolve().parent for path in weights)}
    found: dict[str, Path] = {}
    for child in children(folder):
        paths = [child]
        if child.is_dir():
            paths = children(child)
            if child not in used and any(is_weights(path.name) for path in paths):
                continue  # another export of the model, or a training checkpoint
        for path in paths:
            if is_weights(path.name) or not path.is_file():
                continue
            if path.name in _NOT_COPIED or child.name in _NOT_COPIED:
                continue
            if homes.isdisjoint(path.resolve().parents):
                raise RefusalError(
                    "this is a link to a file outside the model's folder",
                    file=path,
                    remedy="Replace the link with the file itself, or remove it.",
                )
            found[path.relative_to(folder).as_posix()] = path
    if len(found) > MAX_SIDE_FILES:
        raise RefusalError(
            f"the folder holds over {MAX_SIDE_FILES:,} files besides its weights",
            file=folder,
            remedy="Move the model into a folder of its own.",
        )
    return found


def is_model_folder(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (CONFIG, PIPELINE, "adapter_config.json"))
