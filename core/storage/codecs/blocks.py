"""GGUF's block types: runs of small integers, each run with its scales in the same bytes."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from ...dtypes import DType
from ...geometry import Mosaic, Piece, Shape
from ...geometry.piece import lay_out
from ..tensors import CODES, Part

WRITABLE_BLOCKS = ("q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0")


@dataclass(frozen=True, slots=True)
class BlockCodec:
    """`count` values take `size` bytes. `number` is the type's number in a GGUF header."""

    label: str
    number: int
    count: int
    size: int

    @staticmethod
    def named(label: str) -> BlockCodec:
        import gguf

        kind = gguf.GGMLQuantizationType[label.upper()]
        return BlockCodec(label, int(kind), *gguf.GGML_QUANT_SIZES[kind])

    @property
    def is_writable(self) -> bool:
        return self.label in WRITABLE_BLOCKS

    def nbytes(self, count: int) -> int:
        return count // self.count * self.size

    def parts(self, key: str, shape: Shape) -> dict[str, Part]:
        return {CODES: Part(key, (self.nbytes(prod(shape)),), DType.U8)}

    def moved_bytes(self, mosaic: Mosaic) -> Mosaic | None:
        """The same moves on the flat packed bytes, unless they cut through blocks."""
        if sum(piece.size for piece in mosaic.pieces) < mosaic.size:
            return None
        shape = (self.nbytes(mosaic.size),)
        pieces: list[Piece] = []
        for piece in mosaic.pieces:
            position, loops = piece.flatten(mosaic.shape)
            if piece.casts or not loops or loops[-1][::2] != (1, 1):
                return None
            *outer, (_, run, _) = loops
            steps = [each for step, _, stride in outer for each in (step, stride)]
            if any(number % self.count for number in (position, piece.offset, run, *steps)):
                return None
            loops = [(self.nbytes(step), n, self.nbytes(stride)) for step, n, stride in outer]
            loops.append((1, self.nbytes(run), 1))
            pieces += lay_out(piece, self.nbytes(piece.offset), self.nbytes(position), loops, shape)
        return Mosaic(shape, DType.U8, tuple(pieces))
