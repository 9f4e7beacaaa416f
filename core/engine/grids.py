"""Rounding that lanes leave to the host: onto grids with scales, and `best` onto any grid."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..dtypes import DType
from .arrays import Array, as_codes, assign, on_host
from .cpu.lane import round_floats
from .lane import Codes, Lane, Product, expanded
from .rounding import EASE, Pass, Tally, round_tile


class Grid(NamedTuple):
    """The values of `dtype`, times each element's step. Integers keep within `bounds`."""

    dtype: DType
    steps: np.ndarray | None = None
    bounds: tuple[int, int] = (0, 0)

    @property
    def ease(self) -> float:
        # Where steps are all alike, less dither drops the update's small elements from every row.
        return 0.3 * EASE if self.dtype is DType.I8 else EASE

    def round(
        self, base: Codes, update: np.ndarray | None, out: np.ndarray, each: Pass, counter: int
    ) -> Tally:
        if self.dtype is not DType.I8:
            return round_floats(base, update, Codes(out, self.dtype), each, counter, self.steps)
        from .cpu.levels import round_to_levels

        assert self.steps is not None
        arrays = (base.array, update, self.steps, self.bounds, out.view(np.int8))
        options = (each.gain, each.dither, each.ease, counter, each.chunks)
        return Tally(*round_to_levels(*arrays, *options))


def round_cell(
    lane: Lane,
    base: Codes,
    update: Product | Array | None,
    out: Codes,
    rounding: str,
    counter: int,
    row: int,
) -> Tally:
    """As `Lane.round`, which knows no `best`. `row` is the length of the cell's rows."""
    if rounding != "best" or update is None or out.dtype is DType.F32:
        return lane.round(base, update, out, rounding, counter)
    base = Codes(lane.to_host("host base", base.array), base.dtype)
    codes = out.array
    if not on_host(codes):
        codes = as_codes(lane.buffer("levels", codes.nbytes), out.dtype)
    update = lane.to_host("host update", expanded(lane, update))
    tally = round_on_host(lane, base, update, Grid(out.dtype), codes, rounding, counter, row)
    if codes is not out.array:
        assign(out.array, codes)
    return tally


def round_on_host(
    lane: Lane,
    base: Codes,
    update: np.ndarray | None,
    grid: Grid,
    out: np.ndarray,
    rounding: str,
    counter: int,
    row: int,
) -> Tally:
    if update is None:
        return grid.round(base, None, out, Pass(), counter)

    def kernel(each: Pass) -> Tally:
        return grid.round(base, update, out, each, counter)

    if rounding == "best":
        from .shaping import round_best

        if tally := round_best(lane, base, update, grid, out, counter, row):
            return tally
    return round_tile(kernel, out.size, rounding, grid.ease)
