"""A matrix that is kept on disk, so that it takes nothing from a job's memory budget."""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from ...errors import refusing_os_errors
from ..update import Array, Context


class RowFile:
    """float32 rows in a temporary file without a name, which any worker may use."""

    def __init__(self, width: int) -> None:
        self._width, self._lock = width, threading.Lock()
        self._file: IO[bytes] | None = None

    def read(self, context: Context, runs: Sequence[slice]) -> Array:
        """These runs of rows, one under another, as a new array."""
        height = sum(run.stop - run.start for run in runs)
        on_host = context.xp is np
        shape = (height, self._width)
        values = context.empty(shape) if on_host else np.empty(shape, np.float32)
        with self._opened() as file:
            for part in self._parts(file, runs, values):
                file.readinto(part)  # pyright: ignore[reportAttributeAccessIssue]
        return context.asarray(values)

    def write(self, context: Context, runs: Sequence[slice], values: Array) -> None:
        host = values if context.xp is np else values.cpu().numpy()
        with self._opened() as file:
            for part in self._parts(file, runs, host):
                file.write(part)
            file.flush()

    def _parts(
        self, file: IO[bytes], runs: Sequence[slice], values: np.ndarray
    ) -> Iterator[memoryview]:
        """Each run's values, with the file at its place."""
        done = 0
        for run in runs:
            height = run.stop - run.start
            file.seek(values.itemsize * self._width * run.start)
            yield values[done : done + height].data
            done += height

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        folder = Path(tempfile.gettempdir())
        with self._lock, refusing_os_errors(folder, "keep a rotated weight there"):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            yield self._file
