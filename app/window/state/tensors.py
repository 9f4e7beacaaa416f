"""What the tensor view looks at, and what it says."""

from __future__ import annotations

from math import ceil, floor
from typing import NamedTuple

from ....core.analysis import TensorView
from ....core.units import counted
from .wording import Message

TITLES = {"before": "Before", "update": "Update", "after": "After", "error": "Rounding error"}
_FEWEST = 6


class Window(NamedTuple):
    """The part of a matrix that is in view."""

    shape: tuple[int, int]
    rows: range
    columns: range

    @staticmethod
    def whole(shape: tuple[int, int]) -> Window:
        return Window(shape, range(shape[0]), range(shape[1]))

    def zoomed(self, factor: float, down: float = 0.5, across: float = 0.5) -> Window:
        """About the point at these shares of the view."""

        def scaled(span: range, whole: int, share: float) -> range:
            length = min(whole, max(_FEWEST, (floor if factor > 1 else ceil)(len(span) / factor)))
            return _inside(round(span.start + share * (len(span) - length)), length, whole)

        height, width = self.shape
        return Window(
            self.shape, scaled(self.rows, height, down), scaled(self.columns, width, across)
        )

    def moved(self, down: float, across: float) -> Window:
        """By these shares of the view."""
        spans = zip((self.rows, self.columns), (down, across), self.shape, strict=True)
        rows, columns = (_inside(s.start + round(d * len(s)), len(s), n) for s, d, n in spans)
        return Window(self.shape, rows, columns)

    def __str__(self) -> str:
        rows, columns = self.rows, self.columns
        return f"[{rows.start}:{rows.stop}, {columns.start}:{columns.stop}]"


def _inside(start: int, length: int, whole: int) -> range:
    start = max(0, min(start, whole - length))
    return range(start, start + length)


def tensor_figures(view: TensorView, quantity: str) -> dict[str, str]:
    found = view.statistics[quantity]
    if not found.finite:
        return {}
    numbers = {"Min": found.minimum, "Max": found.maximum, "Mean": found.mean, "RMS": found.rms}
    return {name: f"{value:.4g}" for name, value in numbers.items()} | {
        "Zeros": f"{found.zeros / found.count:.1%}",
        "Of": f"{found.count:,}" if view.is_complete else f"{found.count:,} sampled",
    }


def tensor_faults(view: TensorView, quantity: str) -> list[Message]:
    found = view.statistics[quantity]
    counts = {
        "NaN": found.nans,
        "infinite": found.infinities,
        f"beyond the range of {view.stored_as}": view.out_of_range,
    }
    faults = [f"{counted(count, 'value')} {fault}" for fault, count in counts.items() if count]
    marked = "They are white in the picture, or black in the light theme."
    return [Message("error", ", ".join(faults), marked)] if faults else []
