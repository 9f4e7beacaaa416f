"""A LoRA's finished tensors wait on disk, since its header needs every rank first."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..dtypes import DType
from ..engine.arrays import code_type
from ..engine.lane import Codes, Lane
from ..errors import RefusalError
from ..geometry import Shape
from ..storage.staging import Destination


class Spilled(NamedTuple):
    shape: Shape
    dtype: DType
    offset: int


class Spill:
    def __init__(self, stream: BinaryIO, asked: DType | None, usual: DType) -> None:
        self._stream, self._asked, self._usual = stream, asked, usual
        self._lock = threading.Lock()

    def put(self, lane: Lane, values: np.ndarray, *, exactly: bool = False) -> Spilled:
        """In the job's type, or in fp32 where that would clip, or by default lose exactness."""
        flat, dtype = np.ascontiguousarray(values).reshape(-1), self._asked or self._usual
        if not lane.is_finite(flat):
            raise RefusalError("a factor is too large to compute", remedy="Check the strengths.")
        codes = Codes(np.empty(len(flat), code_type(dtype)), dtype)
        fits = not lane.round(Codes(flat, DType.F32), None, codes, "nearest", 0).clipped
        if fits and exactly and not self._asked:
            lane.decode(codes, decoded := lane.scratch("spilled", len(flat)))
            fits = np.array_equal(decoded, flat)
        return self._append(values.shape, codes if fits else Codes(flat, DType.F32))

    def number(self, value: float) -> Spilled:
        return self._append((), Codes(np.array([value], np.float32), DType.F32))

    def _append(self, shape: Shape, codes: Codes) -> Spilled:
        with self._lock:
            offset = self._stream.tell()
            self._stream.write(codes.array.data)
        return Spilled(shape, codes.dtype, offset)


class _UnwantedError(Exception): ...


@contextmanager
def scratch_file(output: Destination) -> Iterator[Path]:
    """An output that is never put in place. If this job is killed, the next clears it away."""
    scratch = Destination(Path(f"{output.path.resolve()}.factors"), 0, (), force=True)
    with suppress(_UnwantedError), scratch.staging():
        yield scratch.staged
        raise _UnwantedError
