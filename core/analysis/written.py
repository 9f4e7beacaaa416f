"""The values that a job would write, from the engine's own tiles."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..adapters.kinds.tiling import TILE
from ..dtypes import DType
from ..engine.arrays import as_codes
from ..engine.devices import cpu_device
from ..engine.lane import Codes, Lane
from ..engine.quantised import decoding
from ..engine.tiles import Tile, Tiler
from ..engine.updates import PatchIndex
from ..plan.physical import Output, Piecework, Weight
from ..plan.plan import Plan
from ..storage.codecs import BlockCodec, ScaledCodec
from ..storage.codecs.scaled import SCALE, ZERO
from ..storage.tensors import CODES
from .working import spans


class Stretch(NamedTuple):
    """A row-major span of an output. Without a tile, its values are written as they are read."""

    span: range
    tile: Tile | None


class Written:
    def __init__(self, lane: Lane, plan: Plan, key: str, patches: PatchIndex) -> None:
        self._lane, self._mosaic = lane, plan.tensors[key]
        sizes = cpu_device(plan).sizes._replace(tile=TILE, band=TILE)
        self._tiler = Tiler(patches, sizes, plan.recipe.rounding, plan.recipe.seed)
        self._parts = {
            output.role if isinstance(output, Piecework) else CODES: (name, output)
            for name, output in reversed(plan.layer(key).items())
        }
        codes = self._parts[CODES][1]
        origin = codes.origin if isinstance(codes, Piecework) else None
        self._codec = origin.codec if isinstance(origin, Weight) else None
        is_cast = any(piece.casts for piece in self._mosaic.pieces)
        is_changed = self._mosaic.dtype.is_weight and (is_cast or patches.touches(self._mosaic))
        self._is_rounded = bool(self._codec) or (origin is None and is_changed)

    def stretches(self, row: int) -> Iterator[Stretch]:
        if not self._is_rounded:
            yield from (Stretch(span, None) for span in spans(self._mosaic.size, row, None))
            return
        (name, output), codec, start = self._parts[CODES], self._codec, 0
        for tile in self._tiler.tiles(name, output):
            if isinstance(codec, BlockCodec):
                count = tile.size // codec.size * codec.count
            else:
                count = tile.size * 8 // output.dtype.bits
            yield Stretch(range(start, start + count), tile)
            start += count

    def values(self, span: range, tile: Tile) -> np.ndarray:
        lane, codec = self._lane, self._codec
        if isinstance(codec, BlockCodec):
            out = lane.new(len(span))
            decoding.decode_blocks(lane, codec, self._filled(tile).reshape(-1, codec.size), out)
            return out
        out = self._numbers(tile, self._parts[CODES][1].dtype)
        if isinstance(codec, ScaledCodec):
            groups = codec.groups(self._mosaic.shape)
            bands = groups.bands(span)
            for role, grid in self._grids.items():
                own = grid.reshape(groups.grid)[bands.start : bands.stop]
                each = decoding.spread(lane, "view", own, groups, span)
                out = out - each if role == ZERO else out * decoding.multipliers(codec, each)
        return out

    @cached_property
    def _grids(self) -> dict[str, np.ndarray]:
        return {
            role: self._whole(*self._parts[role]) for role in (ZERO, SCALE) if role in self._parts
        }

    def _whole(self, name: str, output: Output) -> np.ndarray:
        tiles = self._tiler.tiles(name, output)
        return np.concatenate([self._numbers(tile, output.dtype) for tile in tiles])

    def _numbers(self, tile: Tile, dtype: DType) -> np.ndarray:
        codes = as_codes(self._filled(tile), dtype)
        return decoding.numbers(self._lane, Codes(codes, dtype), self._lane.new(len(codes)))

    def _filled(self, tile: Tile) -> np.ndarray:
        data = self._lane.host_bytes(tile.size)
        tile.fill(self._lane, data)
        return data
