"""Reading files by offset into reused buffers."""

from __future__ import annotations

import os
from collections.abc import Callable
from io import FileIO

import numpy as np

from ..errors import refusing_os_errors
from .direct import PAGE, is_cached, open_direct
from .tensors import InputFile

_DIRECT_FROM = 256 * 1024
"""Shorter reads go through the page cache, which reads ahead for them, as do cached ones."""
_OPEN_FILES = 12


class Reader:
    """One thread's open files. A read is valid until the next read into the same slot.

    `buffer(slot, size)` gives the slot's page-aligned bytes.
    """

    def __init__(
        self,
        buffer: Callable[[str, int], np.ndarray],
        on_read: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._buffer, self._on_read = buffer, on_read
        self._streams: dict[tuple[InputFile, bool], FileIO] = {}
        self._held: dict[str, tuple[InputFile, int, np.ndarray]] = {}

    def read(self, file: InputFile, offset: int, size: int, slot: str) -> np.ndarray:
        if (held := self.held(file, offset, size, slot)) is not None:
            return held
        self._held.pop(slot, None)
        start = offset - offset % PAGE
        needed = offset + size - start
        buffer = self._buffer(slot, needed + -needed % PAGE)
        with refusing_os_errors(file.path, "read it"):
            stream = self._stream(file, direct=False)
            if size >= _DIRECT_FROM and not is_cached(stream, offset, size):
                stream = self._stream(file, direct=True)
            stream.seek(start)
            filled = 0
            while filled < needed:
                count = stream.readinto(buffer[filled:].data)
                if not count:
                    raise file.changed()
                filled += count
        self._on_read(filled)
        self._held[slot] = (file, start, buffer[:filled])
        return buffer[offset - start : needed]

    def held(self, file: InputFile, offset: int, size: int, slot: str) -> np.ndarray | None:
        """These bytes, if the slot's last read brought them in."""
        if slot in self._held:
            source, start, data = self._held[slot]
            if start <= offset and offset + size <= start + data.size and source == file:
                return data[offset - start : offset - start + size]
        return None

    def _stream(self, file: InputFile, direct: bool) -> FileIO:
        stream = self._streams.pop((file, direct), None)
        if stream is None:
            if len(self._streams) >= _OPEN_FILES:
                self._streams.pop(next(iter(self._streams))).close()
            stream = open_direct(file.path, "r") if direct else FileIO(file.path)
            if InputFile.from_status(file.path, os.fstat(stream.fileno())) != file:
                stream.close()
                raise file.changed()
        self._streams[file, direct] = stream
        return stream

    def close(self) -> None:
        self._held.clear()
        while self._streams:
            self._streams.popitem()[1].close()
