"""Where one layer ends and the next begins inside a fused tensor.

No family file says so. A seam is wherever some naming starts another tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise

from ..geometry import Mosaic


class Seams:
    def __init__(self, views: Iterable[Mapping[str, Mosaic]]) -> None:
        self._starts: dict[str, set[int]] = {}
        for view in views:
            for mosaic in view.values():
                for source, offset in _first_offsets(mosaic).items():
                    if offset:
                        self._starts.setdefault(source, set()).add(offset)

    def parts(self, mosaic: Mosaic) -> tuple[int, ...]:
        if not mosaic.size or len(mosaic.shape) not in (1, 2):
            return mosaic.shape[:1]
        rows = mosaic.shape[0]
        row_length = mosaic.size // rows
        pieces = sorted(mosaic.pieces, key=lambda piece: piece.start)
        cuts = {0, rows} | {b.start[0] for a, b in pairwise(pieces) if a.source != b.source}
        for piece in pieces:
            if piece.contiguous_at(mosaic.shape) is not None:
                cuts.update(
                    piece.start[0] + (start - piece.offset) // row_length
                    for start in self._starts.get(piece.source, ())
                    if 0 <= start - piece.offset < piece.size
                )
        return tuple(end - begin for begin, end in pairwise(sorted(cuts)))


def _first_offsets(mosaic: Mosaic) -> dict[str, int]:
    offsets: dict[str, int] = {}
    for piece in mosaic.pieces:
        offsets[piece.source] = min(piece.offset, offsets.get(piece.source, piece.offset))
    return offsets
