"""One account of a job's buffers: bytes held in each place, peaks, and bytes moved."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

HOST, PINNED, DISK = "host", "pinned", "disk"

_Buffer = TypeVar("_Buffer")


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """Bytes by place ("host", "pinned", "cuda:0"), and bytes moved by route ("disk → host")."""

    held: dict[str, int]
    peak: dict[str, int]
    moved: dict[str, int]


class Ledger:
    def __init__(self) -> None:
        # A buffer may be collected, and so released, while this thread holds the lock.
        self._lock = threading.RLock()
        self._held: Counter[str] = Counter()
        self._peak: Counter[str] = Counter()
        self._moved: Counter[str] = Counter()

    def hold(self, place: str, buffer: _Buffer, size: int) -> _Buffer:
        """Count a buffer for as long as it lives."""
        self._change(place, size)
        weakref.finalize(buffer, self._change, place, -size).atexit = False
        return buffer

    def move(self, source: str, destination: str, size: int) -> None:
        with self._lock:
            self._moved[f"{source} → {destination}"] += size

    def use(self) -> MemoryUse:
        with self._lock:
            return MemoryUse(dict(self._held), dict(self._peak), dict(self._moved))

    def _change(self, place: str, size: int) -> None:
        with self._lock:
            self._held[place] += size
            self._peak[place] = max(self._peak[place], self._held[place])
