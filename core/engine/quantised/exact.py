"""A quantised output before it is rounded: its base and its update, cell by cell."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import gcd
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...dtypes import DType
from ...plan.physical import Weight
from ...storage import QuantisedTensor
from ...storage.codecs import BlockCodec, ScaledCodec
from ...storage.codecs.scaled import SCALE, ZERO, scaled_matrix
from ...storage.tensors import CODES, storage_size
from ..arrays import Array
from ..lane import Codes, Lane, Product, expanded
from ..noise import first_counter
from ..segments import Segment, segments
from ..values import TILE_SLOT, read_codes, read_mosaic
from .decoding import host_floats, multipliers, numbers, read_grid, unscale

if TYPE_CHECKING:
    from ..tiles import Tiler

Cells = Sequence[range]


class Base(NamedTuple):
    """Floating-point codes, and what to multiply them by."""

    codes: Codes
    factor: float = 1.0


class Exact:
    """Cells are whole rows and whole blocks. They follow from shapes alone; `tiles` group them."""

    def __init__(self, weight: Weight, tiler: Tiler) -> None:
        self.weight, self.tiler, self.tensors = weight, tiler, tiler.patches.tensors
        mosaic = weight.mosaic
        self._segments = list(segments(mosaic, tiler.patches.on(mosaic.sources)))
        self._starts = [segment.start for segment in self._segments]
        self.row = scaled_matrix(mosaic.shape)[1]

        is_plain_run = mosaic.is_run and len(mosaic.pieces[0].casts) <= 1
        self._source = source = self.tensors[mosaic.sources[0]] if is_plain_run else None
        self.stored = source
        if isinstance(source, QuantisedTensor):
            self.stored = source.parts[CODES] if isinstance(source.codec, ScaledCodec) else None

        block = weight.codec.count if isinstance(weight.codec, BlockCodec) else 1
        grain = self.row * block // gcd(self.row, block)
        count = _parts(mosaic.size // grain, tiler.sizes.cell // grain)
        edges = [mosaic.size // grain * index // count * grain for index in range(count + 1)]
        cells = [range(start, stop) for start, stop in pairwise(edges)]
        width = storage_size(source) / max(1, np.prod(source.shape)) if source else 4
        count = _parts(len(cells), int(tiler.sizes.tile / max(1, width) / len(cells[0])))
        ends = [len(cells) * index // count for index in range(count + 1)]
        self.tiles: list[Cells] = [cells[start:stop] for start, stop in pairwise(ends)]

    @property
    def is_scaled_run(self) -> bool:
        """Whether the base is one stretch of scaled codes, with no zero points."""
        source = self._source
        if not isinstance(source, QuantisedTensor):
            return False
        return isinstance(source.codec, ScaledCodec) and ZERO not in source.parts

    def counter(self, cell: range) -> int:
        return (first_counter(self.tiler.seed, self.weight.key) + cell.start) % 2**32

    def read(self, lane: Lane, cells: Cells) -> Array | None:
        """A tile's stored codes, if they are one stretch. Otherwise each cell reads its own."""
        if self.stored is None:
            return None
        span = self._in_source(range(cells[0].start, cells[-1].stop))
        return read_codes(lane, self.stored, span, TILE_SLOT)

    def base(self, lane: Lane, stored: Array | None, cells: Cells, cell: range) -> Base:
        if stored is None or self.stored is None:
            return Base(read_mosaic(lane, self.weight.mosaic, self.tensors, cell))
        codes = Codes(stored[cell.start - cells[0].start :][: len(cell)], self.stored.dtype)
        source, span = self._source, self._in_source(cell)
        if not isinstance(source, QuantisedTensor):
            return Base(codes)
        codec = source.codec
        assert isinstance(codec, ScaledCodec)
        if codec.is_per_tensor and codes.dtype.is_weight and ZERO not in source.parts:
            return Base(codes, multipliers(codec, read_grid(lane, source, SCALE, span)).item())
        values = unscale(lane, source, codes, span, host_floats(lane, "base", len(cell)))
        return Base(Codes(values, DType.F32))

    def host_base(self, lane: Lane, stored: Array | None, cells: Cells, cell: range) -> np.ndarray:
        """As float32 that the caller may change."""
        codes, factor = self.base(lane, stored, cells, cell)
        values = host_floats(lane, "base", len(cell))
        if not (isinstance(codes.array, np.ndarray) and np.may_share_memory(codes.array, values)):
            numbers(lane, codes, values)
        if factor != 1:
            values *= np.float32(factor)
        return values

    def update(self, lane: Lane, cell: range, factor: float = 1.0) -> Product | Array | None:
        """On the lane's device, and times `factor`."""
        total = None
        for segment, span in self._covering(cell):
            part = segment.update(lane, span, factor)
            if len(span) == len(cell):
                return part
            if part is not None:
                if total is None:
                    total = lane.scratch("update", len(cell))
                    total[...] = 0
                total[segment.start + span.start - cell.start :][: len(span)] = expanded(lane, part)
        return total

    def host_update(self, lane: Lane, cell: range) -> np.ndarray | None:
        update = self.update(lane, cell)
        return None if update is None else lane.to_host("host update", expanded(lane, update))

    def bound(self, lane: Lane, cell: range) -> float:
        """No element of the cell's update is larger."""
        return float(np.max([segment.bound(lane) for segment, _ in self._covering(cell)]))

    def _covering(self, cell: range) -> Iterator[tuple[Segment, range]]:
        """The segments in a cell, each with its own span of it."""
        first, stop = (
            bisect_right(self._starts, cell.start) - 1,
            bisect_left(self._starts, cell.stop),
        )
        for segment in self._segments[first:stop]:
            end = min(cell.stop - segment.start, segment.values.size)
            yield segment, range(max(0, cell.start - segment.start), end)

    def _in_source(self, span: range) -> range:
        offset = self.weight.mosaic.pieces[0].offset
        return range(offset + span.start, offset + span.stop)


def _parts(total: int, most: int) -> int:
    return -(-total // max(1, most))
