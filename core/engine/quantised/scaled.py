"""Rounding a weight into scaled fp8 or int8."""

from __future__ import annotations

from functools import partial
from itertools import count
from math import inf

import numpy as np

from ...dtypes import GRIDS, DType
from ...storage import MemoryTensor
from ...storage.codecs import ScaledCodec
from ...storage.codecs.scaled import RECIPROCAL, ZERO
from ..arrays import Array, assign, on_host
from ..cpu.lane import KERNEL_GRIDS
from ..cpu.levels import widen_range
from ..grids import Grid, round_cell, round_on_host
from ..lane import Codes, Lane, Product, expanded
from ..rounding import Tally
from ..updates import Shared
from .decoding import encode_grid, multipliers, spread
from .exact import Base, Cells, Exact
from .scales import INT8_BOUNDS, Scales, choose_scales, old_scales, safe_reach


class ScaledEncoder:
    """Scales need the range of the whole result, so the weight is surveyed before it is rounded.

    Lanes that need the scales share the survey, tile by tile. What it read waits in memory for the
    rounding, up to one band.
    """

    def __init__(self, exact: Exact, codec: ScaledCodec) -> None:
        self.exact, self._codec = exact, codec
        self._groups = codec.groups(exact.weight.mosaic.shape)
        self._surveys: list[Shared[np.ndarray]] = [Shared() for _ in exact.tiles]
        self._unclaimed = count()
        self._old_scales: Shared[Scales] = Shared()
        self._scales: Shared[Scales] = Shared()
        self._waiting: dict[int, np.ndarray] = {}

    def nbytes(self, count: int) -> int:
        return count

    def grid_codes(self, lane: Lane, role: str, dtype: DType) -> np.ndarray:
        """The whole of one of the tensors beside the codes."""
        scales, zeros = self._chosen(lane)
        if role == ZERO and dtype.bits == 8 and dtype.is_weight:
            return np.zeros(zeros.size, np.uint8)
        return encode_grid(
            zeros if role == ZERO else 1 / scales if role == RECIPROCAL else scales, dtype
        )

    def fill(self, lane: Lane, cells: Cells, out: Array) -> Tally:
        scales, tally = self._chosen(lane), Tally()
        stored = self._waiting.pop(cells[0].start, None)
        if stored is None:
            stored = self.exact.read(lane, cells)
        is_plain = scales.scales.size == 1 and self._codec.codes.is_weight
        for cell in cells:
            own = out[cell.start - cells[0].start :][: len(cell)]
            rounded = self._round_on_lane if is_plain else self._round_on_host
            tally = tally.plus(rounded(lane, scales, stored, cells, cell, own))
        return tally

    def _round_on_lane(
        self, lane: Lane, scales: Scales, stored: Array, cells: Cells, cell: range, out: Array
    ) -> Tally:
        """With one scale, this is the plain type's rounding in units of that scale."""
        exact, unit = self.exact, multipliers(self._codec, scales.scales).item()
        update = exact.update(lane, cell, 1 / unit)
        base, factor = exact.base(lane, stored, cells, cell)
        if factor != unit:
            values = lane.scratch("rescaled", len(cell))
            lane.decode(base, values)
            values *= factor / unit
            base = Codes(values, DType.F32)
        options = (exact.tiler.rounding, exact.counter(cell), exact.row)
        *sums, clipped = round_cell(lane, base, update, Codes(out, self._codec.codes), *options)
        return Tally(*(each * unit * unit for each in sums), clipped=clipped)

    def _round_on_host(
        self, lane: Lane, scales: Scales, stored: Array, cells: Cells, cell: range, out: Array
    ) -> Tally:
        exact, codec, bands = self.exact, self._codec, self._groups.bands(cell)
        units, zeros = (each[bands.start : bands.stop] for each in scales)
        units = multipliers(codec, units)
        update, base = exact.host_update(lane, cell), exact.host_base(lane, stored, cells, cell)
        if zeros.any():
            base += spread(lane, "steps", zeros * units, self._groups, cell)
        grid = Grid(codec.codes, spread(lane, "steps", units, self._groups, cell), INT8_BOUNDS)
        codes = out if on_host(out) else lane.buffer("levels", len(cell))
        options = (exact.tiler.rounding, exact.counter(cell), exact.row)
        tally = round_on_host(lane, Codes(base, DType.F32), update, grid, codes, *options)
        if codes is not out:
            assign(out, codes)
        return tally

    def _chosen(self, lane: Lane) -> Scales:
        while (index := next(self._unclaimed)) < len(self._surveys):
            self._surveyed(lane, index)
        return self._scales.get(lane, partial(self._choose, lane))

    def _choose(self, lane: Lane) -> Scales:
        reach = np.zeros((2, *self._groups.grid), np.float32)
        for index, cells in enumerate(self.exact.tiles):
            part = self._surveyed(lane, index)
            own = reach[:, self._groups.bands(cells[0]).start :][:, : part.shape[1]]
            np.maximum(own, part, out=own)
        return choose_scales(lane, self._codec, self._old(lane), reach)

    def _surveyed(self, lane: Lane, index: int) -> np.ndarray:
        return self._surveys[index].get(lane, partial(self._survey, lane, index))

    def _old(self, lane: Lane) -> Scales:
        return self._old_scales.get(lane, partial(old_scales, lane, self.exact, self._codec))

    def _survey(self, lane: Lane, index: int) -> np.ndarray:
        """How far the groups in one tile go below zero and above it.

        The update is the costly part, so cells that cannot outgrow their scales are left out.
        """
        exact, groups, cells = self.exact, self._groups, self.exact.tiles[index]
        bands = groups.bands(range(cells[0].start, cells[-1].stop))
        reach = np.zeros((2, len(bands), groups.grid[1]), np.float32)
        old = Scales(*(each[bands.start : bands.stop] for each in self._old(lane)))
        safe = safe_reach(self._codec, old)
        may_keep = not np.isnan(safe).all()
        bounds = [exact.bound(lane, cell) if may_keep else inf for cell in cells]
        if exact.is_scaled_run and np.all(self._top(old) + np.max(bounds) <= safe):
            return reach
        stored = exact.read(lane, cells)
        for cell, bound in zip(cells, bounds, strict=True):
            own = groups.bands(cell)
            own = slice(own.start - bands.start, own.stop - bands.start)
            base = exact.base(lane, stored, cells, cell)
            if bound < inf and np.all(self._reach(lane, cell, base, None) + bound <= safe[own]):
                continue
            found = self._reach(lane, cell, base, exact.update(lane, cell))
            np.maximum(reach[:, own], found, out=reach[:, own])
        if stored is not None and self._is_worth_holding(stored, index):
            held = lane.host_bytes(stored.nbytes).view(stored.dtype)
            held[:] = stored
            self._waiting[cells[0].start] = held
        return reach

    def _top(self, scales: Scales) -> np.ndarray:
        """The largest magnitude that codes can stand for."""
        codes = self._codec.codes
        largest = -INT8_BOUNDS[0] if codes is DType.I8 else GRIDS[codes].largest
        return largest * multipliers(self._codec, scales.scales)

    def _reach(
        self, lane: Lane, cell: range, base: Base, update: Product | Array | None
    ) -> np.ndarray:
        groups, (codes, factor) = self._groups, base
        update = None if update is None else expanded(lane, update)
        if lane.xp is not np and groups.grid == (1, 1):
            return _device_reach(lane, codes, factor, update)
        reach = np.zeros((2, len(groups.bands(cell)), groups.grid[1]), np.float32)
        widen_range(
            lane.to_host("numbers", codes.array),
            KERNEL_GRIDS[codes.dtype],
            factor,
            None if update is None else lane.to_host("host update", update),
            tuple(groups),
            cell.start // groups.columns,
            reach,
        )
        return reach

    def _is_worth_holding(self, stored: Array, index: int) -> bool:
        is_read = not isinstance(self.exact.stored, MemoryTensor) and on_host(stored)
        return is_read and (index + 1) * stored.nbytes <= self.exact.tiler.sizes.band


def _device_reach(lane: Lane, base: Codes, factor: float, update: Array | None) -> np.ndarray:
    values = lane.scratch("rescaled", len(base.array))
    lane.decode(base, values)
    values *= factor
    if update is not None:
        values += update
    least, most = values.nan_to_num_(0, 0, 0).aminmax()
    return np.array([-float(least), float(most)], np.float32).reshape(2, 1, 1)
