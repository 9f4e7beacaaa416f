"""A LoRA's finished tensors wait on disk, since its header needs every rank first."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..dtypes import DType
from ..engine.arrays import as_codes
from ..engine.lane import Codes, Lane
from ..errors import RefusalError
from ..geometry import Shape
from ..storage.direct import PAGE
from ..storage.staging import Destination
from ..storage.writing import FileWriter

_DIRECT_FROM = 256 * 1024
"""Larger tensors get pages of their own, which bypass the page cache."""


class Spilled(NamedTuple):
    shape: Shape
    dtype: DType
    offset: int


class Spill:
    def __init__(self, stream: BinaryIO, asked: DType | None, usual: DType) -> None:
        self._stream, self._asked, self._usual = stream, asked, usual
        self._direct = FileWriter(Path(stream.name))
        self._lock, self._size = threading.Lock(), 0

    def put(self, lane: Lane, values: np.ndarray, *, exactly: bool = False) -> Spilled:
        """In the job's type, or in fp32 where that would clip, or by default lose exactness."""
        flat, dtype = np.ascontiguousarray(values).reshape(-1), self._asked or self._usual
        if not lane.is_finite(flat):
            raise RefusalError("a factor is too large to compute", remedy="Check the strengths.")
        pages = lane.buffer("spilled", flat.nbytes + PAGE)
        codes = Codes(as_codes(pages[: dtype.nbytes(flat.size)], dtype), dtype)
        tally = lane.round(Codes(flat, DType.F32), None, codes, "nearest", 0)
        if tally.clipped or (tally.error_squared and exactly and not self._asked):
            dtype, pages[: flat.nbytes] = DType.F32, flat.view(np.uint8)
        size = dtype.nbytes(flat.size)
        if size < _DIRECT_FROM:
            return Spilled(values.shape, dtype, self._append(pages[:size]))
        size += -size % PAGE
        with self._lock:
            offset = self._size + -self._size % PAGE
            self._size = offset + size
        self._direct.write(offset, size, pages)
        return Spilled(values.shape, dtype, offset)

    def retypes(self, dtype: DType) -> bool:
        return dtype.is_weight and self._asked not in (None, dtype)

    def number(self, value: float) -> Spilled:
        return Spilled((), DType.F32, self._append(np.array([value], np.float32)))

    def _append(self, data: np.ndarray) -> int:
        with self._lock:
            offset = self._stream.seek(self._size)
            self._size += self._stream.write(data.data)
        return offset


class _UnwantedError(Exception): ...


@contextmanager
def scratch_file(output: Destination) -> Iterator[Path]:
    """An output that is never put in place. If this job is killed, the next clears it away."""
    scratch = Destination(Path(f"{output.path.resolve()}.factors"), 0, (), force=True)
    with suppress(_UnwantedError), scratch.staging():
        yield scratch.staged
        raise _UnwantedError
