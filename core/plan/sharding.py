"""Cutting outputs into tensor-parallel shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import RefusalError
from ..geometry import Mosaic, Shape
from ..storage.parallel_shards import shard_metadata, shard_name
from .casting import matches
from .physical import Layer
from .recipe import Sharding

MAX_SHARDS = 4096


class Shard(NamedTuple):
    """One rank's file. Its `metadata` says where its tensors lie in the whole ones."""

    name: str
    layers: list[Layer]
    metadata: dict[str, str]


def cut_shards(layers: Sequence[Layer], sharding: Sharding) -> list[Shard]:
    tensors, count = _mosaics(layers), sharding.count
    if not 1 <= count <= MAX_SHARDS:
        raise RefusalError(f"the number of shards must be from 1 to {MAX_SHARDS:,}, not {count:,}")
    for pattern, _ in sharding.axes:
        if not any(matches(key, pattern) for key in tensors):
            raise RefusalError(f"no tensor matches the shard pattern {pattern!r}")
    parts: list[list[Layer]] = [[] for _ in range(count)]
    corners: list[dict[str, Shape]] = [{} for _ in range(count)]
    for key, mosaic in tensors.items():
        for rank, (corner, part) in enumerate(_cut(mosaic, _axis(key, mosaic, sharding), count)):
            parts[rank].append({key: part})
            corners[rank][key] = corner
    return [
        Shard(shard_name(rank), parts[rank], shard_metadata(corners[rank], count))
        for rank in range(count)
    ]


def _mosaics(layers: Sequence[Layer]) -> dict[str, Mosaic]:
    mosaics = {k: each for layer in layers for k, each in layer.items() if isinstance(each, Mosaic)}
    if len(mosaics) < sum(map(len, layers)):
        raise RefusalError(
            "quantised weights cannot be cut into tensor-parallel shards",
            remedy="Choose a dtype without scales, such as bf16 or fp8.",
        )
    return mosaics


def _axis(key: str, mosaic: Mosaic, sharding: Sharding) -> int | None:
    """Matrices are cut by rows and the rest stay whole, unless a pattern says otherwise."""
    axes = len(mosaic.shape)
    usual = 0 if axes >= 2 else None
    chosen = (axis for pattern, axis in reversed(sharding.axes) if matches(key, pattern))
    if (axis := next(chosen, usual)) is None:
        return None
    if not -axes <= axis < axes:
        raise RefusalError(f"{key} is {list(mosaic.shape)}, so it has no axis {axis} to cut")
    return axis % axes


def _cut(mosaic: Mosaic, axis: int | None, count: int) -> list[tuple[Shape, Mosaic]]:
    """Each part with its corner, as torch.chunk and DTensor cut it: there may be too few."""
    origin = (0,) * len(mosaic.shape)
    if axis is None or not mosaic.size:
        return [(origin, mosaic)]
    whole = range(mosaic.shape[axis])
    step = -(-len(whole) // count)
    parts = []
    for start in whole[::step]:
        corner = (*origin[:axis], start, *origin[axis + 1 :])
        parts.append((corner, mosaic.slice(axis, whole[start : start + step])))
    return parts
