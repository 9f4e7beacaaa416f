"""The arithmetic on the CPU. Kernels load on first use, as a plain copy needs none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ...adapters.update import Factors
from ...collector import collector_paused
from ...dtypes import GRIDS, DType
from ..lane import Codes, Lane, Product, expanded
from ..rounding import Pass, Tally, round_tile

# Plain tuples, which numba takes fastest. Kernels ignore the grid of a float32.
KERNEL_GRIDS = {dtype: tuple(GRIDS.get(dtype, GRIDS[DType.BF16])) for dtype in (DType.F32, *GRIDS)}


@cache
@collector_paused()
def kernels() -> tuple[ModuleType, ModuleType]:
    from . import floats, product

    return floats, product


def round_floats(
    base: Codes,
    update: np.ndarray | None,
    out: Codes,
    each: Pass,
    counter: int,
    scales: np.ndarray | None = None,
) -> Tally:
    """One pass onto a narrow float type, times each element's scale if there are any."""
    arrays = (base.array, KERNEL_GRIDS[base.dtype], update, out.array, KERNEL_GRIDS[out.dtype])
    options = (each.gain, each.dither or None, each.ease, counter, each.chunks, scales)
    return Tally(*kernels()[0].add_and_round(*arrays, *options))


class _Stack(NamedTuple):
    up: np.ndarray
    panels: np.ndarray
    columns: int


class CpuLane(Lane):
    xp = np

    def new(self, count: int) -> np.ndarray:
        return self.host_bytes(4 * count).view(np.float32)

    def scratch(self, slot: str, count: int) -> np.ndarray:
        return self.buffer(slot, 4 * count).view(np.float32)

    def asarray(self, values: np.ndarray) -> np.ndarray:
        return values

    def decode(self, codes: Codes, out: np.ndarray) -> None:
        kernels()[0].decode(self.to_host("decoded", codes.array), KERNEL_GRIDS[codes.dtype], out)

    def is_finite(self, values: np.ndarray) -> bool:
        return bool(np.isfinite(values).all())

    def matmul(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        out = self.new(len(left) * right.shape[1]).reshape(len(left), right.shape[1])
        up = np.ascontiguousarray(left, np.float32)
        kernels()[1].multiply(up, self._packed([right]), out)
        return out

    def stack(self, parts: Sequence[Factors]) -> _Stack:
        panels = self._packed([part.down for part in parts])
        rows, rank = len(parts[0].up), panels.shape[1]
        up = self.new(rows * rank).reshape(rows, rank)
        first = 0
        for part in parts:
            np.multiply(part.up, np.float32(part.scale), out=up[:, first : first + len(part.down)])
            first += len(part.down)
        return _Stack(up, panels, parts[0].down.shape[1])

    def _packed(self, downs: Sequence[np.ndarray]) -> np.ndarray:
        product = kernels()[1]
        shape = (-(-downs[0].shape[1] // product.PANEL), sum(map(len, downs)), product.PANEL)
        panels = self.new(shape[0] * shape[1] * shape[2]).reshape(shape)
        first = 0
        for down in downs:
            product.pack(np.ascontiguousarray(down, np.float32), panels, first)
            first += len(down)
        return panels

    def expand(self, product: Product) -> np.ndarray:
        stack, rows = product
        out = self.scratch("product", len(rows) * stack.columns)
        up = stack.up[rows.start : rows.stop]
        kernels()[1].multiply(up, stack.panels, out.reshape(len(rows), stack.columns))
        return out

    def round(self, base: Codes, update: Any, out: Codes, rounding: str, counter: int) -> Tally:
        if update is None and out.dtype is DType.F32:
            self.decode(base, out.array)
            return Tally()
        if update is None:
            return round_floats(base, None, out, Pass(), counter)
        update = expanded(self, update)
        if out.dtype is DType.F32:
            grid = KERNEL_GRIDS[base.dtype]
            return Tally(*kernels()[0].add_wide(base.array, grid, update, out.array))

        def kernel(each: Pass) -> Tally:
            return round_floats(base, update, out, each, counter)

        return round_tile(kernel, base.array.size, rounding)
