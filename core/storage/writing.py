"""Writing a file of known size from several threads, at final offsets."""

from __future__ import annotations

import errno
import os
import sys
import threading
from contextlib import suppress
from io import FileIO
from pathlib import Path

import numpy as np

from .direct import PAGE, open_direct


def preallocate(path: Path, size: int) -> None:
    """Create the file with its space claimed, so that a full disk shows before any work."""
    with FileIO(path, "x") as stream:
        if size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(stream.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        _set_size(stream, size)


def _set_size(stream: FileIO, size: int) -> None:
    if sys.platform == "win32":
        # truncate() would fill the file with zeros, so that every byte is written twice.
        import ctypes
        import msvcrt

        stream.seek(size)
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
        if not ctypes.windll.kernel32.SetEndOfFile(handle):
            raise ctypes.WinError()
    else:
        stream.truncate(size)


def _sync(stream: FileIO) -> None:
    os.fsync(stream.fileno())
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # network volumes cannot
            fcntl.fcntl(stream, fcntl.F_FULLFSYNC)


class FileWriter:
    """Fills a preallocated file.

    Tensors lie back to back, so stretches rarely end on a page. Of two stretches that share a page,
    the first to finish leaves its part here and the second writes the page.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._fragments: dict[int, bytes] = {}

    def write(self, position: int, size: int, buffer: np.ndarray) -> None:
        """Write `size` bytes that lie in a page-aligned buffer from `position % PAGE` on.

        The buffer must reach to the end of their last page.
        """
        origin = position - position % PAGE
        start, stop = position - origin, position - origin + size
        with self._lock:
            if size < 2 * PAGE:
                self._fragments[position] = buffer[start:stop].tobytes()
                return
            if start and len(self._fragments.get(origin, b"")) == start:
                buffer[:start] = np.frombuffer(self._fragments.pop(origin), np.uint8)
                start = 0
            elif start:
                self._fragments[position] = buffer[start:PAGE].tobytes()
                start = PAGE
            tail = stop % PAGE
            if tail and len(self._fragments.get(origin + stop, b"")) == PAGE - tail:
                after = self._fragments.pop(origin + stop)
                buffer[stop : stop + len(after)] = np.frombuffer(after, np.uint8)
                stop += len(after)
            elif tail:
                self._fragments[origin + stop - tail] = buffer[stop - tail : stop].tobytes()
                stop -= tail
        # Opened for each stretch, so that an output of many shards holds no more files than one.
        with open_direct(self._path, "r+") as stream:
            _write_all(stream, origin + start, buffer[start:stop].data)

    def finish(self, header: bytes = b"") -> None:
        """Write what is left, and sync."""
        with FileIO(self._path, "r+") as stream:
            for position, data in [*self._fragments.items(), (0, header)]:
                _write_all(stream, position, memoryview(data))
            _sync(stream)
        self._fragments.clear()


def _write_all(stream: FileIO, position: int, data: memoryview) -> None:
    stream.seek(position)
    while data:
        data = data[stream.write(data) :]
