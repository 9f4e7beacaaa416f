"""One tensor before, during and after a job."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, prod

import numpy as np

from ..dtypes import GRIDS
from ..engine.updates import PatchedTensors, PatchIndex
from ..errors import RefusalError
from ..geometry import Shape, flat_boxes
from ..plan.plan import Plan
from .statistics import Statistics
from .working import Cancel, check_in, cpu_lane, spread

QUANTITIES: tuple[str, ...] = ("before", "update", "after", "error")
_MOST_TILES = 12
_LONGEST_ROW = 1 << 18


@dataclass(frozen=True, eq=False)
class TensorView:
    """A window on the output `key`, seen as a matrix of `shape`.

    `values` and `statistics` are by `QUANTITIES`: "after" is what the CPU would write in the type
    `stored_as`, and "error" is after − (before + update). `values[q][i, j]` is the true value at
    `rows[i]`, `columns[j]`. The statistics, and the count of results beyond the type's range,
    cover every element of the window if `is_complete`, and otherwise evenly spaced bands of it.
    `beyond[i, j]` says whether that result is one of those beyond the range.
    """

    key: str
    shape: tuple[int, int]
    stored_as: str
    rows: np.ndarray
    columns: np.ndarray
    values: Mapping[str, np.ndarray]
    statistics: Mapping[str, Statistics]
    out_of_range: int
    beyond: np.ndarray
    is_complete: bool

    def histogram(self, quantity: str, bins: int = 101) -> tuple[np.ndarray, np.ndarray]:
        """Counts and bin edges of the finite values that are shown."""
        values = self.values[quantity]
        finite = values[np.isfinite(values)].astype(np.float64)
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
        margin = 0 if low < high else abs(low) / 2 or 0.5
        return np.histogram(finite, bins, (low - margin, high + margin))


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Axis 0 by all the others. A vector is one row, and stacked experts lie one under another."""
    if len(shape) < 2:
        return 1, prod(shape)
    split = len(shape) - 1 if prod(shape[1:]) > _LONGEST_ROW else 1
    return prod(shape[:split]), prod(shape[split:])


def view_tensor(
    plan: Plan,
    key: str,
    rows: range | None = None,
    columns: range | None = None,
    *,
    size: tuple[int, int] = (512, 512),
    complete: bool = False,
    cancel: Cancel = None,
) -> TensorView:
    """`key` is an output, or a tensor of the model, which stands for the first output it goes to.

    The window is clipped to `matrix_shape`, and shown in full if it is within `size`. About twelve
    million elements are computed at most, unless `complete` asks for the whole window.
    """
    from .written import Written  # loads the kernels

    key = _output_for(plan, key)
    mosaic, tensors = plan.tensors[key], plan.model.checkpoint.tensors
    height, width = matrix_shape(mosaic.shape)
    rows, columns = _clipped(rows, height), _clipped(columns, width)
    patches = PatchIndex(tensors, plan.patches)
    patched, unpatched = patches.on(mosaic.sources), PatchedTensors(tensors, {})
    largest = GRIDS[mosaic.dtype].largest if mosaic.dtype in GRIDS else inf

    with cpu_lane() as lane:
        written = Written(lane, plan, key, patches)
        crossed = [
            (stretch, own)
            for stretch in written.stretches(width)
            if columns and (own := _rows_in(stretch.span, width, rows))
        ]
        chosen = crossed if complete else spread(crossed, _MOST_TILES)
        covered = _covered_rows([stretch.span for stretch, _ in chosen], width, rows, columns)
        shown_rows = np.array(spread(list(covered), size[0]), int)
        shown_columns = np.array(spread(columns, size[1]), int)
        places = shown_rows[:, None] * width + shown_columns
        values = {name: np.zeros(places.shape, np.float32) for name in QUANTITIES}
        statistics, out_of_range = dict.fromkeys(QUANTITIES, Statistics()), 0
        shown_beyond = np.zeros(places.shape, bool)
        for (span, tile), own in chosen:
            check_in(cancel)
            boxes = flat_boxes(mosaic.shape, span)
            before = np.concatenate([unpatched.values(lane, mosaic.crop(box)) for box in boxes])
            update = patched.update(lane, mosaic, span)
            after = written.values(span, tile) if tile else before
            error = np.where(after == before, 0, after - before) - update
            parts = list(_window(span, width, own, columns))
            inside = (places >= span.start) & (places < span.stop)
            offsets = places[inside] - span.start
            for name, flat in zip(QUANTITIES, (before, update, after, error), strict=True):
                values[name][inside] = flat[offsets]
                for part in parts:
                    statistics[name] = statistics[name].plus(part.of(flat))
            if largest < inf:
                exact = abs(before + update)
                beyond = (exact > largest) & (exact < inf)
                shown_beyond[inside] = beyond[offsets]
                out_of_range += sum(int(np.count_nonzero(part.of(beyond))) for part in parts)
    return TensorView(
        key,
        (height, width),
        plan.label(key),
        shown_rows,
        shown_columns,
        values,
        statistics,
        out_of_range,
        shown_beyond,
        is_complete=len(chosen) == len(crossed),
    )


@dataclass(frozen=True, slots=True)
class _Part:
    """Some columns of a stretch of a tile that is `count` rows, or a part of one row."""

    stretch: slice
    count: int
    columns: slice

    def of(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.stretch].reshape(self.count, -1)[:, self.columns]


def _window(span: range, width: int, rows: range, columns: range) -> Iterator[_Part]:
    start, stop = max(span.start, rows.start * width), min(span.stop, rows.stop * width)
    for down, across in flat_boxes((rows.stop, width), range(start, stop)):
        first = down.start * width + across.start - span.start
        edges = (max(0, edge - across.start) for edge in (columns.start, columns.stop))
        yield _Part(slice(first, first + len(down) * len(across)), len(down), slice(*edges))


def _output_for(plan: Plan, key: str) -> str:
    if key in plan.tensors:
        return key
    for name, mosaic in plan.tensors.items():
        if key in mosaic.sources:
            return name
    raise RefusalError(f"{key} is not in the output")


def _clipped(wanted: range | None, length: int) -> range:
    return (
        range(length) if wanted is None else range(max(0, wanted.start), min(length, wanted.stop))
    )


def _rows_in(span: range, width: int, rows: range) -> range:
    return range(max(rows.start, span.start // width), min(rows.stop, -(-span.stop // width)))


def _covered_rows(spans: Sequence[range], width: int, rows: range, columns: range) -> Iterator[int]:
    """The rows whose part of the window lies wholly in these spans."""
    joined: list[range] = []
    for span in spans:
        start = joined.pop().start if joined and joined[-1].stop == span.start else span.start
        joined.append(range(start, span.stop))
    for span in joined:
        first, last = -((columns.start - span.start) // width), (span.stop - columns.stop) // width
        yield from range(max(rows.start, first), min(rows.stop, last + 1))
