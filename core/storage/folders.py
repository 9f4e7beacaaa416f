"""Which files of a Hugging Face folder are the weights, and which go along with them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import RefusalError, refusing_os_errors
from .checkpoint import ADAPTER_CONFIG, ADAPTER_STEM, CONFIG
from .json_files import read_config, read_json_object
from .safetensors_format import SUFFIXES, read_start

INDEX = re.compile(r"\.index(\.\w+)?\.json$", re.IGNORECASE)
SHARD = re.compile(r"-\d{5}-of-\d{5,6}(?=\.)")
LOOSE_SHARD = re.compile(r"[-_]\d+-of-\d+(?=\.)")
"""Some publishers pad no zeros, and some people number whole models so."""
RANK = re.compile(r"shard-\d{5}-")
PIPELINE = "model_index.json"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
DIFFUSERS_STEM = "diffusion_pytorch_model"
LIBRARY_STEMS = ("model", DIFFUSERS_STEM, "pytorch_model", ADAPTER_STEM)
NAMED_WEIGHTS = "transformers_weights"
MAX_SIDE_FILES = 2_000

_WEIGHT_SUFFIXES = (*SUFFIXES, *PICKLE_SUFFIXES)
_SIDE_FILE = re.compile(
    r"""
    ((generation|tokenizer|(pre|video_pre)?processor|scheduler|sentence_bert|hf_quant)_)?
    config\.json
    | (model_index|modular_model_index|modules|config_sentence_transformers|params)\.json
    | (tokenizer|special_tokens_map|added_tokens|chat_template|normalizer|tekken)\.json
    | (\w+_)?(vocab|merges)([-_]\w+)?\.(json|txt) | bpe\.codes
    | .+\.(jinja|model|spm|tiktoken) | tokenizer\.model\.v\w+
    | (LICEN[CS]E|NOTICE|USE_POLICY)(\.md|\.txt)?
    """,
    re.VERBOSE,
)
_SUB_FOLDER = re.compile(r"additional_chat_templates|\d+_(Pooling|Dense|LayerNorm)")
"""The numbered ones are sentence-transformers' last layers, which may have weights too."""


def is_weights(name: str) -> bool:
    return name.lower().endswith((*_WEIGHT_SUFFIXES, ".gguf")) or bool(INDEX.search(name))


def children(folder: Path) -> list[Path]:
    with refusing_os_errors(folder, "list it"):
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def find_weights(folder: Path) -> Path | None:
    """The file or shard index that the folder's own library would load."""
    if named := (read_config(folder) or {}).get(NAMED_WEIGHTS):
        return _beside(folder / CONFIG, named)
    names = [path.name for path in children(folder) if not SHARD.search(path.name)]
    names = [name for name in names if INDEX.sub("", name).lower().endswith(_WEIGHT_SUFFIXES)]
    if not names:
        return None
    best = min(map(_precedence, names))
    choices = [name for name in names if _precedence(name) == best]
    if len(choices) == 2 and choices[1] == f"{choices[0]}.index.json":
        # Where a model was saved twice, diffusers takes the shards and transformers the one file.
        return folder / choices[choices[0].startswith(DIFFUSERS_STEM)]
    if len(choices) > 1:
        raise RefusalError(
            f"the folder holds several models: {', '.join(choices[:5])}",
            file=folder,
            remedy="Choose one of the files.",
        )
    return folder / choices[0]


def stem_for(config: Mapping[str, object] | None) -> str:
    """The name under which the library that wrote this config.json looks for the weights."""
    return DIFFUSERS_STEM if "_class_name" in (config or ()) else "model"


def _precedence(name: str) -> tuple[bool, bool, bool]:
    """A library's own name first, then one that is no variant such as .fp16, then safetensors."""
    is_usual = name.split(".")[0] in LIBRARY_STEMS
    is_variant = is_usual and name.removesuffix(".index.json").count(".") > 1
    return not is_usual, is_variant, not INDEX.sub("", name).lower().endswith(SUFFIXES)


def _beside(listing: Path, name: object) -> Path:
    if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0]+", name) or name == "..":
        raise RefusalError(f"it names {name!r}, which is not a file beside it", file=listing)
    return listing.parent / name


def read_index(index: Path) -> dict[str, Path]:
    """Each tensor's shard. An index may only name files beside it."""
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise RefusalError("this is not a shard index: it has no weight_map", file=index)
    shards: dict[str, Path] = {}
    for name in weight_map.values():
        if not isinstance(name, str) or name not in shards:
            shards[name] = _beside(index, name)
    return {key: shards[name] for key, name in weight_map.items()}


def side_files(folder: Path, weights: Iterable[Path]) -> dict[str, Path]:
    """Configs, tokenizers, templates, licences and code, by their names relative to the folder.

    Only names that loaders read are taken: the folder may be someone's Downloads.
    """
    # A cache keeps every file in one folder of blobs, so links may lead where the weights' do.
    homes = {folder.resolve(), *(path.resolve().parent for path in weights)}
    listed = read_json_object(folder / PIPELINE) if (folder / PIPELINE).is_file() else {}
    parts = (c for c in children(folder) if c.name in listed or _SUB_FOLDER.fullmatch(c.name))
    found: dict[str, Path] = {}
    for place in (folder, *filter(Path.is_dir, parts)):
        paths = [path for path in children(place) if path.is_file()]
        has_code = bool(listed) or any(map(_names_code, paths))
        for path in paths:
            is_code = has_code and path.suffix == ".py"
            is_layer = place != folder and place.name not in listed and is_weights(path.name)
            if not (_SIDE_FILE.fullmatch(path.name) or is_code or is_layer):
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


def _names_code(path: Path) -> bool:
    is_config = path.name.endswith(CONFIG) and _SIDE_FILE.fullmatch(path.name)
    return bool(is_config) and b'"auto_map"' in read_start(path, 1 << 24)


def is_model_folder(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (CONFIG, PIPELINE, ADAPTER_CONFIG))
