"""The units of work: stretches of an output tensor that one lane makes in one go."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import RefusalError
from ..geometry import Mosaic, flat_boxes, flat_span, invert
from ..plan.physical import Output, Piecework, Weight
from ..storage import FileTensor, InputFile, Stored
from .arrays import Array, as_codes, assign, on_host, put_codes
from .gather import gather
from .grids import round_cell
from .lane import Codes, Lane
from .noise import first_counter
from .rounding import Tally, check_update
from .segments import Segment, segments
from .updates import PatchIndex
from .values import TILE_SLOT, code_sources, read_codes, read_mosaic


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

    def after(self, earlier: Tile) -> FileCopy | None:
        """The two as one copy, if this goes on where the earlier one ends."""
        if not isinstance(earlier, FileCopy):
            return None
        key, size, file, offset = earlier
        if offset + size != self.offset or file != self.file:
            return None
        return FileCopy(key, size + self.size, file, offset)


class _Copy(NamedTuple):
    """These bytes, or a span of a stored tensor."""

    key: str
    size: int
    source: bytes | Stored
    span: range

    def fill(self, lane: Lane, out: Array) -> None:
        if isinstance(self.source, bytes):
            put_codes(out, np.frombuffer(self.source, np.uint8)[self.span])
        else:
            put_codes(out, read_codes(lane, self.source, self.span, TILE_SLOT))


@dataclass(frozen=True, slots=True)
class Tiler:
    patches: PatchIndex
    sizes: TileSizes
    rounding: str
    seed: int
    _latest: dict[Weight, Any] = field(default_factory=dict, init=False)

    def tiles(self, key: str, mosaic: Output) -> Iterator[Tile]:
        """The tiles of one of a plan's outputs, in order.

        A quantised weight's codes and scales share their work if they are asked for in a row.
        """
        if isinstance(mosaic, Piecework):
            return self._piecework(key, mosaic) if mosaic.size else iter(())
        if not self.patches.touches(mosaic) and (copies := self._copies(key, mosaic)):
            return iter(copies)
        return self._segmented(key, mosaic) if mosaic.size else iter(())

    def _segmented(self, key: str, mosaic: Mosaic) -> Iterator[Tile]:
        if mosaic.dtype.bits < 8:
            raise RefusalError(f"{key} is {mosaic.dtype.label}, which can only be copied whole")
        for segment in segments(mosaic, self.patches.on(mosaic.sources)):
            if segment.patched or not (copies := self._copies(key, segment.values)):
                yield from self._computed(key, segment)
            else:
                yield from copies

    def _piecework(self, key: str, output: Piecework) -> Iterator[Tile]:
        origin = output.origin
        if isinstance(origin, FileTensor):
            yield from self._file_copies(key, origin, 0, output.size)
        elif isinstance(origin, Weight):
            from .quantised.tiles import encoded_tiles, encoder_for

            if origin not in self._latest:
                self._latest.clear()
                self._latest[origin] = encoder_for(origin, self)
            yield from encoded_tiles(self._latest[origin], output)
        else:
            step = self.sizes.tile * 8 // output.dtype.bits
            for start in range(0, output.size, step):
                span = range(output.size)[start : start + step]
                yield _Copy(key, output.dtype.nbytes(len(span)), origin, span)

    def _copies(self, key: str, mosaic: Mosaic) -> list[FileCopy]:
        if not mosaic.is_run or mosaic.pieces[0].casts:
            return []
        source = self.patches.tensors[mosaic.pieces[0].source]
        if not isinstance(source, FileTensor):
            return []
        return self._file_copies(key, source, mosaic.pieces[0].offset, mosaic.size)

    def _file_copies(self, key: str, source: FileTensor, start: int, count: int) -> list[FileCopy]:
        _, dtype, file, offset = source
        first, size, most = offset + dtype.nbytes(start), dtype.nbytes(count), self.sizes.tile
        if size <= most:
            return [FileCopy(key, size, file, first)]
        return [
            FileCopy(key, min(most, size - at), file, first + at) for at in range(0, size, most)
        ]

    def _computed(self, key: str, segment: Segment) -> Iterator[Tile]:
        values = segment.values
        cells = segment.cells(self.sizes.cell)
        if len(cells) == 1:
            yield _Computed(key, self, segment, cells)
            return
        widest = max(
            (self.patches.tensors[name].dtype for name in values.sources),
            key=lambda dtype: dtype.bits,
            default=values.dtype,
        )
        cell_bytes = max(widest.nbytes(len(cells[0])), values.dtype.nbytes(len(cells[0])))
        limit = self.sizes.tile
        if self._is_scattered(values, cells[0]):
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
            rounded = round_cell(
                lane,
                Codes(base.array[within], base.dtype),
                self.segment.update(lane, cell),
                Codes(out[within], values.dtype),
                self.tiler.rounding,
                (counter + cell.start) % 2**32,
                self.segment.row,
            )
            tally = tally.plus(rounded)
        return check_update(self.key, tally)


def _is_moved_only(segment: Segment) -> bool:
    return not segment.patched and not any(piece.casts for piece in segment.values.pieces)
