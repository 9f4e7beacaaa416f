"""Opening whatever a user names as a checkpoint."""

from __future__ import annotations

from dataclasses import replace
from os import PathLike
from pathlib import Path

from ..errors import RefusalError, naming_file, refusing_os_errors
from . import folders
from .checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint, WeightSet
from .codecs.conventions import fold_scales
from .gguf_files.header import MAGIC
from .gguf_files.opening import open_gguf
from .json_files import read_config, read_json_object
from .parallel_shards import SHARD_NAME, open_shards
from .safetensors_format import Contents, read_safetensors, read_start
from .tensors import InputFile, Stored

_ZIP = b"PK\x03\x04"
_OLD_TORCH_FILE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def open_checkpoint(location: str | PathLike[str]) -> Checkpoint:
    """Open a file, a shard index, a model's folder or a diffusers pipeline's folder."""
    path = Path(location)
    with refusing_os_errors(path, "open it"):
        return _open(path)


def _open(path: Path) -> Checkpoint:
    if path.name in (CONFIG, folders.PIPELINE, ADAPTER_CONFIG) or SHARD_NAME.fullmatch(path.name):
        path = InputFile.at(path).path.parent
    if not path.is_dir():
        if read_start(path).startswith(MAGIC):
            return open_gguf(path)
        folder = path.parent
        checkpoint = _open_weights(_index_of(path) or path)
        if checkpoint.sets[0].stem is None:
            return checkpoint
    elif (path / folders.PIPELINE).is_file():
        folder, checkpoint = path, _open_pipeline(path)
    elif found := _open_folder(path):
        folder, checkpoint = path, found
    else:
        raise RefusalError("the folder holds no model weights or shard index", file=path)
    if not folders.is_model_folder(folder):
        return checkpoint
    side_files = folders.side_files(folder, (file.path for file in checkpoint.files))
    return replace(checkpoint, side_files=side_files)


def _open_folder(folder: Path) -> Checkpoint | None:
    if shards := [each for each in folders.children(folder) if SHARD_NAME.fullmatch(each.name)]:
        return _folded(open_shards(folder, shards))
    weights = folders.find_weights(folder)
    return replace(_open_weights(weights, is_chosen=True), path=folder) if weights else None


def read_file(path: Path) -> Contents:
    """One weights file, whose format is told by its content."""
    start = read_start(path)
    # A safetensors header's length can spell a zip file's signature.
    if not start.startswith((_ZIP, _OLD_TORCH_FILE)) or start[8:10] == b'{"':
        return read_safetensors(path)
    from .pickles import read_pickle

    return read_pickle(path)


def _index_of(path: Path) -> Path | None:
    """The index that lists this shard. Fusing one shard alone would leave a broken model."""
    if not folders.LOOSE_SHARD.search(path.name) or not path.is_file():
        return None
    for index in folders.children(path.parent):
        if folders.INDEX.search(index.name) and path in folders.read_index(index).values():
            return index
    if not folders.SHARD.search(path.name):
        return None
    raise RefusalError(
        "this is one shard of a larger model, and no index beside it lists it",
        file=path,
        remedy="Download the model's .index.json file into the same folder.",
    )


def _folded(checkpoint: Checkpoint) -> Checkpoint:
    weights = checkpoint.sets[0]
    with naming_file(checkpoint.path):
        tensors = fold_scales(checkpoint.tensors, weights.metadata, weights.config)
    return replace(checkpoint, tensors=tensors)


def _open_weights(path: Path, *, is_chosen: bool = False) -> Checkpoint:
    """A file that `is_chosen` from a folder has that folder's config, whatever its name."""
    return _folded(_open_stored(path, is_chosen))


def _open_stored(path: Path, is_chosen: bool) -> Checkpoint:
    if (stem := path.name.split(".")[0]) in folders.LIBRARY_STEMS:
        weights = WeightSet(stem=stem, config=read_config(path.parent))
    elif is_chosen and (path.parent / CONFIG).is_file():
        config = read_config(path.parent)
        weights = WeightSet(stem=folders.stem_for(config), config=config)
    else:
        weights = WeightSet()
    if not folders.INDEX.search(path.name):
        file, tensors, metadata = read_file(path)
        return Checkpoint(path, tensors, (replace(weights, metadata=metadata),), (file,))

    index = InputFile.at(path)
    homes = folders.read_index(path)
    shards = [read_file(shard) for shard in sorted(set(homes.values()))]
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    for shard in shards:
        if twice := tensors.keys() & shard.tensors.keys():
            raise RefusalError(f"{min(twice)} is in another shard too", file=shard.file.path)
        tensors |= shard.tensors
        metadata = shard.metadata | metadata
    if missing := homes.keys() - tensors.keys():
        raise RefusalError(
            f"the index expects {min(missing)} here, but the shard does not hold it",
            file=homes[min(missing)],
            remedy="The shards are probably from different versions. Download them again.",
        )
    weights = replace(weights, metadata=metadata, largest_shard=max(s.file.size for s in shards))
    return Checkpoint(path, tensors, (weights,), (index, *(shard.file for shard in shards)))


def _open_pipeline(folder: Path) -> Checkpoint:
    listed = read_json_object(folder / folders.PIPELINE)
    tensors: dict[str, Stored] = {}
    sets: list[WeightSet] = []
    files: list[InputFile] = []
    for child in folders.children(folder):
        if child.name in listed and child.is_dir() and (part := _open_folder(child)):
            sets.append(replace(part.sets[0], folder=child.name))
            tensors |= {sets[-1].prefix + key: tensor for key, tensor in part.tensors.items()}
            files += part.files
    if not sets:
        raise RefusalError("none of the pipeline's sub-folders holds weights", file=folder)
    return Checkpoint(folder, tensors, tuple(sets), tuple(files))
