"""The units of work: stretches of an output tensor that one lane makes in one go."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import NamedTuple, Protocol

from ..errors import RefusalError
from ..geometry import Mosaic, flat_boxes, flat_span, invert
from ..storage import FileTensor, InputFile
from .arrays import Array, as_codes, assign, on_host
from .gather import gather
from .lane import Codes, Lane
from .rounding import Tally, first_counter
from .segments import Segment, segments
from .updates import PatchIndex
from .values import TILE_SLOT, code_sources, read_mosaic


class TileSizes(NamedTuple):
    """`cell` is in elements and shapes the result. `tile` and `band` are in bytes and do not.

    A band is a tile of a tensor that is scattered in its source, as a transposed one is. Each band
    reads the source through, so they are as large as the budget allows.
    """

    cell: int
    tile: int
    band: int


class Tile(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def size(self) -> int:
        """In bytes."""
        ...

    def fill(self, lane: Lane, out: Array) -> Tally | None:
        """Write the tile into `out`: host bytes, or the codes of a tensor on the lane's device."""
        ...


class FileCopy(NamedTuple):
    """Bytes of a file, perhaps of several tensors."""

    key: str
    size: int
    file: InputFile
    offset: int

    def fill(self, lane: Lane, out: Array) -> None:
        data = lane.reader.read(self.file, self.offset, self.size, TILE_SLOT)
        assign(out, data.view(out.dtype) if on_host(out) else data)

    def joined(self, following: Tile) -> FileCopy | None:
        if not isinstance(following, FileCopy):
            return None
        if following.offset != self.offset + self.size or following.file != self.file:
            return None
        return FileCopy(self.key, self.size + following.size, self.file, self.offset)


@dataclass(frozen=True, slots=True)
class Tiler:
    patches: PatchIndex
    sizes: TileSizes
    rounding: str
    seed: int

    def tiles(self, key: str, mosaic: Mosaic) -> Iterator[Tile]:
        """The tensor's tiles, in order."""
        if not mosaic.size:
            return
        if not self.patches.touches(mosaic) and (copies := self._copies(key, mosaic)):
            yield from copies
            return
        if mosaic.dtype.bits < 8:
            raise RefusalError(f"{key} is {mosaic.dtype.label}, which can only be copied whole")
        for segment in segments(mosaic, self.patches.on(mosaic.sources)):
            if segment.patched or not (copies := self._copies(key, segment.values)):
                yield from self._computed(key, segment)
            else:
                yield from copies

    def _copies(self, key: str, mosaic: Mosaic) -> list[FileCopy]:
        if not mosaic.is_run or mosaic.pieces[0].casts:
            return []
        source = self.patches.tensors[mosaic.pieces[0].source]
        if not isinstance(source, FileTensor):
            return []
        first, size = source.dtype.nbytes(mosaic.pieces[0].offset), source.dtype.nbytes(mosaic.size)
        return [
            FileCopy(
                key, min(self.sizes.tile, size - done), source.file, source.offset + first + done
            )
            for done in range(0, size, self.sizes.tile)
        ]

    def _computed(self, key: str, segment: Segment) -> Iterator[Tile]:
        values = segment.values
        cells = segment.cells(self.sizes.cell)
        widest = max(
            (self.patches.tensors[name].dtype for name in values.sources),
            key=lambda dtype: dtype.bits,
            default=values.dtype,
        )
        cell_bytes = max(widest.nbytes(len(cells[0])), values.dtype.nbytes(len(cells[0])))
        limit = self.sizes.tile
        if len(cells) > 1 and self._is_scattered(values, cells[0]):
            limit = self.sizes.band // (1 if _is_moved_only(segment) else 3)
        count = -(-len(cells) // max(1, limit // cell_bytes))
        for index in range(count):
            own = cells[len(cells) * index // count : len(cells) * (index + 1) // count]
            yield _Computed(key, self, segment, own)

    def _is_scattered(self, mosaic: Mosaic, span: range) -> bool:
        reach = 0
        for box in flat_boxes(mosaic.shape, span):
            part = mosaic.crop(box)
            for piece in part.pieces:
                shape = self.patches.tensors[piece.source].shape
                turned = invert(piece, "", part.shape, shape)
                reach += sum(len(flat_span(each.box, shape)) for each in turned)
        return reach > 2 * len(span)


@dataclass(frozen=True, slots=True)
class _Computed:
    key: str
    tiler: Tiler
    segment: Segment
    cells: Sequence[range]

    @property
    def size(self) -> int:
        return self.segment.values.dtype.nbytes(self.cells[-1].stop - self.cells[0].start)

    def fill(self, lane: Lane, out: Array) -> Tally | None:
        values, tensors = self.segment.values, self.tiler.patches.tensors
        span = range(self.cells[0].start, self.cells[-1].stop)
        out = as_codes(out, values.dtype) if on_host(out) else out
        if _is_moved_only(self.segment):
            gather(values, span, code_sources(lane, tensors), out)
            return None
        base = read_mosaic(lane, values, tensors, span)
        counter = first_counter(self.tiler.seed, self.key) + self.segment.start
        tally = Tally()
        for cell in self.cells:
            within = slice(cell.start - span.start, cell.stop - span.start)
            rounded = lane.round(
                Codes(base.array[within], base.dtype),
                self.segment.update(lane, cell),
                Codes(out[within], values.dtype),
                self.tiler.rounding,
                (counter + cell.start) % 2**32,
            )
            tally = tally.plus(rounded)
        if not isfinite(tally.update_squared):
            raise RefusalError(
                f"the update to {self.key} is too large to compute",
                remedy="Check the strengths, and the LoRA's alpha.",
            )
        return tally


def _is_moved_only(segment: Segment) -> bool:
    return not segment.patched and not any(piece.casts for piece in segment.values.pieces)
