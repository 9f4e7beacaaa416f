"""The tiles of a quantised weight's codes and scales."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite
from typing import TYPE_CHECKING

from ...errors import RefusalError
from ...plan.physical import Piecework, Weight
from ...storage.codecs import BlockCodec
from ...storage.tensors import CODES
from ..arrays import Array, put_codes
from ..lane import Lane
from ..rounding import Tally, check_update
from .blocks import BlockEncoder
from .exact import Cells, Exact
from .scaled import ScaledEncoder

if TYPE_CHECKING:
    from ..tiles import Tile, Tiler

Encoder = BlockEncoder | ScaledEncoder


def encoder_for(weight: Weight, tiler: Tiler) -> Encoder:
    exact, codec = Exact(weight, tiler), weight.codec
    return (
        BlockEncoder(exact, codec) if isinstance(codec, BlockCodec) else ScaledEncoder(exact, codec)
    )


def encoded_tiles(encoder: Encoder, output: Piecework) -> Iterator[Tile]:
    key, sizes = encoder.exact.weight.key, encoder.exact.tiler.sizes
    if output.role == CODES:
        for cells in encoder.exact.tiles:
            yield _CodeTile(key, encoder.nbytes(cells[-1].stop - cells[0].start), encoder, cells)
        return
    assert isinstance(encoder, ScaledEncoder)
    step = sizes.tile * 8 // output.dtype.bits
    for start in range(0, output.size, step):
        span = range(output.size)[start : start + step]
        yield _ScaleTile(key, output.dtype.nbytes(len(span)), encoder, output, span)


@dataclass(frozen=True, slots=True)
class _CodeTile:
    key: str
    size: int
    encoder: Encoder
    cells: Cells

    def fill(self, lane: Lane, out: Array) -> Tally:
        tally = check_update(self.key, self.encoder.fill(lane, self.cells, out))
        if not isfinite(tally.error_squared):
            raise RefusalError(
                f"{self.key} holds NaN or infinity, which integers cannot store",
                remedy="The model is damaged. Check where it came from.",
            )
        return tally


@dataclass(frozen=True, slots=True)
class _ScaleTile:
    key: str
    size: int
    encoder: ScaledEncoder
    output: Piecework
    span: range

    def fill(self, lane: Lane, out: Array) -> None:
        codes = self.encoder.grid_codes(lane, self.output.role, self.output.dtype)
        put_codes(out, codes[self.span.start : self.span.stop])
