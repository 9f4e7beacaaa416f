"""One worker's buffers, open files and arithmetic."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..adapters.update import Factors
from ..dtypes import DType
from ..geometry import Shape
from ..storage.direct import PAGE
from ..storage.reading import Reader
from .arrays import Array, assign, on_host
from .ledger import DISK, HOST, Ledger
from .rounding import Tally

_BUFFER_GRAIN = 1 << 20
_UNCOUNTED = 2048
"""Arrays of up to this many bytes would cost more to keep track of than they hold."""


class DeviceFullError(Exception):
    """The device has no memory for this lane."""


class Codes(NamedTuple):
    """Stored values of one type, as a flat array on the host or on the lane's device."""

    array: Array
    dtype: DType


class Product(NamedTuple):
    """These rows of the product of factors that `Lane.stack` joined."""

    stack: Any
    rows: range


class Lane(ABC):
    """Slots are reused from tile to tile, so that a job touches little fresh memory."""

    xp: Any
    host_place = HOST

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.reader = Reader(self.buffer, lambda size: ledger.move(DISK, self.host_place, size))
        self.recalled: Any = None
        """The last result of `PatchedTensors.values`."""
        self._buffers: dict[str, np.ndarray] = {}

    def buffer(self, slot: str, size: int) -> np.ndarray:
        """Page-aligned host bytes that last until the slot is asked for again."""
        if slot not in self._buffers or self._buffers[slot].size < size:
            if slot in self._buffers:
                self._release(self._buffers.pop(slot))
            self._buffers[slot] = self._allocate(size + -size % _BUFFER_GRAIN + 2 * PAGE)
        return self._buffers[slot][:size]

    def _allocate(self, size: int) -> np.ndarray:
        return self.host_bytes(size, PAGE)

    def _release(self, buffer: np.ndarray) -> None:  # noqa: B027
        """Undo `_allocate`, while the buffer's memory is still ours."""

    def host_bytes(self, size: int, alignment: int = 64, place: str = HOST) -> np.ndarray:
        if size <= _UNCOUNTED and alignment < PAGE:
            return np.empty(size, np.uint8)
        memory = self.ledger.hold(place, np.empty(size + alignment, np.uint8), size)
        start = -memory.ctypes.data % alignment
        return memory[start : start + size]

    def running(self) -> AbstractContextManager[object]:
        """The block in which a thread uses the lane."""
        return np.errstate(all="ignore")  # an update that overflows is refused by its tally

    def finish(self) -> None:  # noqa: B027
        """Wait until all that this lane started is done, and other lanes can use the results."""

    def close(self) -> None:
        self.reader.close()
        while self._buffers:
            self._release(self._buffers.popitem()[1])
        self.recalled = None

    def to_host(self, slot: str, array: Array) -> np.ndarray:
        """A flat array where host kernels can read it: itself, or a copy in the slot."""
        if on_host(array):
            return array
        dtype = str(array.dtype).replace("torch.int", "uint").removeprefix("torch.")
        host = self.buffer(slot, array.nbytes).view(dtype)
        assign(host, array)
        self.ledger.move(str(array.device), self.host_place, host.nbytes)
        return host

    def zeros(self, shape: Shape) -> Array:
        array = self.new(prod(shape))
        array[...] = 0
        return array.reshape(shape)

    @abstractmethod
    def new(self, count: int) -> Array:
        """A flat float32 array on the device, not yet filled."""

    @abstractmethod
    def scratch(self, slot: str, count: int) -> Array:
        """The same, in a slot."""

    @abstractmethod
    def asarray(self, values: np.ndarray) -> Array: ...

    @abstractmethod
    def decode(self, codes: Codes, out: Array) -> None:
        """Write the values of a weight type into a float32 array on the device."""

    @abstractmethod
    def is_finite(self, values: Array) -> bool: ...

    @abstractmethod
    def matmul(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def stack(self, parts: Sequence[Factors]) -> Any:
        """One pair of factors whose product is the sum of these. Any lane may use it."""

    @abstractmethod
    def expand(self, product: Product) -> Array:
        """The product's values, flat, in a slot."""

    @abstractmethod
    def round(
        self, base: Codes, update: Product | Array | None, out: Codes, rounding: str, counter: int
    ) -> Tally:
        """Write base + update to `out`, which must not overlap `base`."""


def expanded(lane: Lane, update: Product | Array) -> Array:
    return lane.expand(update) if isinstance(update, Product) else update
