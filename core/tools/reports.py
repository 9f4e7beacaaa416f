"""What the tools found. A share is of a change's sum of squares, and an error is of its norm."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..engine.ledger import MemoryUse
from ..engine.report import report_json
from ..geometry import Shape


class _Shareable:
    __slots__ = ()

    def to_json(self) -> bytes:
        return report_json(self)


@dataclass(frozen=True, slots=True)
class LayerResult:
    """`keys` are the model's tensors that it changes. A layer stored whole has no rank."""

    name: str
    keys: tuple[str, ...]
    rank: int | None
    share: float | None = None
    error: float | None = None


@dataclass(frozen=True, slots=True)
class ToolReport(_Shareable):
    """`share` and `error` count what was `left_out` too.

    A dry run measures nothing, and its ranks and size are the most that its tensors could need.
    """

    output: Path | None
    dialect: str
    size: int
    layers: tuple[LayerResult, ...]
    left_out: tuple[str, ...]
    notes: tuple[str, ...]
    share: float | None = None
    error: float | None = None
    seconds: float | None = None
    memory: MemoryUse | None = None


@dataclass(frozen=True, slots=True)
class CurvePoint:
    """What resizing to this rank, or to this share of each layer, would give."""

    rank: int | None
    share: float | None
    size: int
    error: float


@dataclass(frozen=True, slots=True)
class TensorDifference:
    """`error` is ‖second − first‖ ÷ ‖first‖, and `largest` the greatest difference of two values.

    Both leave out NaN and infinity. `not_finite` counts the places where those differ.
    """

    dtypes: tuple[str, str]
    differing: int
    error: float
    largest: float
    not_finite: int


@dataclass(frozen=True, slots=True)
class Comparison(_Shareable):
    """Tensors go by the first model's keys. `changed` are those of `tensors` past the tolerance."""

    first: str
    second: str
    same: bool
    error: float
    only_in_first: tuple[str, ...]
    only_in_second: tuple[str, ...]
    shapes: dict[str, tuple[Shape, Shape]]
    changed: tuple[str, ...]
    tensors: dict[str, TensorDifference]
    seconds: float
