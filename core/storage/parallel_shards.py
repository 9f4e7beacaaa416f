"""Tensor-parallel shards in torch.distributed.checkpoint's safetensors format."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from pathlib import Path

import msgspec

from ..errors import RefusalError
from ..geometry import Mosaic, Shape
from .checkpoint import Checkpoint, WeightSet
from .folders import stem_for
from .json_files import read_config
from .safetensors_format import read_safetensors
from .tensors import AssembledTensor, Stored

SHARD_NAME = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_PLACES, _VERSION, _COUNT = "DCP_SHARDING_INFO", "DCP_VERSION", "tensorweld.shard_count"


class _Place(msgspec.Struct):
    saved_offsets: tuple[int, ...]


def shard_name(rank: int) -> str:
    return f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"


def shard_metadata(corners: Mapping[str, Shape], count: int) -> dict[str, str]:
    places = msgspec.json.encode({key: _Place(corner) for key, corner in corners.items()})
    # torch records no count, so it cannot tell when the last shard is missing. We can.
    return {_PLACES: places.decode(), _VERSION: "1.0", _COUNT: str(count)}


def open_shards(folder: Path, paths: Sequence[Path]) -> Checkpoint:
    shards = [read_safetensors(path) for path in paths]
    chunks: dict[str, dict[Shape, Stored]] = defaultdict(dict)
    for file, tensors, metadata in shards:
        if metadata.get(_COUNT, str(len(shards))) != str(len(shards)):
            expected = metadata[_COUNT]
            raise RefusalError(f"it holds {len(shards)} of the {expected} shards", file=folder)
        try:
            places = msgspec.json.decode(metadata[_PLACES], type=dict[str, _Place])
            for key, tensor in tensors.items():
                chunks[key].setdefault(places[key].saved_offsets, tensor)
        except (KeyError, msgspec.DecodeError) as error:
            problem = f"the shard does not say where its tensors belong ({error})"
            raise RefusalError(problem, file=file.path) from None
    metadata = {k: v for k, v in shards[0].metadata.items() if k not in (_PLACES, _VERSION, _COUNT)}
    config = read_config(folder)
    return Checkpoint(
        folder,
        {key: _assemble(folder, key, parts) for key, parts in chunks.items()},
        (WeightSet(stem=stem_for(config), metadata=metadata, config=config),),
        tuple(shard.file for shard in shards),
    )


def shard_count(tensor: Stored, axis: int) -> int:
    """How many shards a tensor was saved in along an axis."""
    if not isinstance(tensor, AssembledTensor):
        return 1
    return len({piece.start[axis] for piece in tensor.mosaic.pieces}) or 1


def _assemble(folder: Path, key: str, chunks: Mapping[Shape, Stored]) -> Stored:
    first = next(iter(chunks.values()))
    filled = {corner: chunk for corner, chunk in chunks.items() if prod(chunk.shape)}
    if not filled:
        return first
    broken = RefusalError(
        f"the shards of {key} do not fit together",
        file=folder,
        remedy="A shard is missing, or belongs to another checkpoint.",
    )
    rank = len(first.shape)
    for corner, chunk in filled.items():
        if len(corner) != rank or len(chunk.shape) != rank or chunk.dtype is not first.dtype:
            raise broken
    starts, shape = [], []
    for axis in range(rank):
        spans = sorted({(corner[axis], chunk.shape[axis]) for corner, chunk in filled.items()})
        ends = [start + length for start, length in spans]
        starts.append([start for start, _ in spans])
        if starts[-1] != [0, *ends[:-1]]:
            raise broken
        shape.append(ends[-1])
    if prod(map(len, starts)) != len(filled):
        raise broken
    if len(filled) == 1:
        return next(iter(filled.values()))
    parts = {str(corner): filled[corner] for corner in product(*starts)}
    pieces = tuple(
        Mosaic.whole(str(corner), chunk.shape, chunk.dtype).pieces[0]._replace(start=corner)
        for corner, chunk in filled.items()
    )
    return AssembledTensor(Mosaic(tuple(shape), first.dtype, pieces), parts)
