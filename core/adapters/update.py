"""What an adapter kind gives the engine, and what the engine gives it to compute with.

A layer sees its weight as a matrix in its own frame: axis 0 by everything else. Arrays are float32,
from numpy on the CPU and from torch on a GPU, so kinds use only what the two have in common.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from ..geometry import Shape
from ..storage import Stored

Array = Any


class Context(Protocol):
    """One worker's view of one patch. Valid only during the call it is passed to."""

    @property
    def xp(self) -> Any:
        """The array module: numpy or torch."""
        ...

    def load(self, key: str, tensor: Stored, rows: slice | None = None) -> Array:
        """An adapter tensor, or these rows of it, as a new array. Refuses NaN and infinity."""
        ...

    def asarray(self, values: Any) -> Array:
        """A numpy array, with its type, on the worker's device."""
        ...

    def empty(self, shape: Shape) -> Array:
        """A new array, not yet filled."""
        ...

    def finish(self) -> None:
        """Wait for this worker's arithmetic, so that other workers can use its results."""
        ...

    def matmul(self, left: Array, right: Array) -> Array:
        """A new matrix product in full precision, the same at any thread count."""
        ...

    def weight(self, rows: slice, columns: slice) -> Array:
        """A new array of the weight with every earlier patch applied. Needs `reads_weight`."""
        ...


class Update(Protocol):
    """A layer ready to run. Workers share it, so its results never change."""

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        """W′ − W at strength 1, as a new array. Slices have a start and a stop, and no step."""
        ...


class Factors(NamedTuple):
    """The update scale·up·down. The engine stacks these and multiplies once per tile."""

    up: Array
    down: Array
    scale: float = 1.0

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        return context.matmul(self.up[rows] * self.scale, self.down[:, columns])


class Operation(Protocol):
    """The maths of one layer on one frame."""

    @property
    def rank(self) -> int | None:
        """The rank if `prepare` returns `Factors`, else None."""
        ...

    @property
    def reads_weight(self) -> bool: ...

    def prepare(self, context: Context, shape: Shape) -> Update:
        """Load the tensors, and take any statistics, for a frame of this shape."""
        ...
