"""The low-rank product in fp32, as a register-blocked kernel.

BLAS is three times slower on AMD processors at these shapes, and its result changes with the
tile's height. Here each element is one chain of multiply-adds in rank order, whatever the tile.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils, config
from numba.extending import intrinsic

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()  # pyright: ignore[reportAttributeAccessIssue]
# Six rows of accumulators and one of the down factor must fit the vector registers.
PANEL = 64 if "+avx512f" in _FEATURES else 16
_ROWS = 6
_CACHED_FLOATS = 48 * 1024
"""How much of the down factor stays in the core's own cache while rows go by."""


@intrinsic
def _block(_: Any, up: Any, panel: Any, rank: Any, out: Any, out_stride: Any) -> Any:
    """out[6, PANEL] = up[6, rank] @ panel[rank, PANEL], all given as addresses."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        scalar: Any = ir.FloatType()
        vector: Any = ir.VectorType(scalar, PANEL)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), PANEL), None)
        up, panel, rank, out, out_stride = arguments
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{PANEL}f32"
        )

        def pointer(address: Any, index: Any, to: Any) -> Any:
            byte = builder.add(address, builder.mul(index, index.type(4)))
            return builder.inttoptr(byte, to.as_pointer())

        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(_ROWS)]
        with cgutils.for_range(builder, rank) as loop:
            k = loop.index
            down = builder.load(pointer(panel, builder.mul(k, k.type(PANEL)), vector), align=4)
            for row, total in enumerate(sums):
                at = builder.add(builder.mul(rank, k.type(row)), k)
                factor = builder.load(pointer(up, at, scalar))
                spread = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
                spread = builder.shuffle_vector(spread, spread, first_lane)
                builder.store(
                    builder.call(multiply_add, [spread, down, builder.load(total)]), total
                )
        for row, total in enumerate(sums):
            target = pointer(out, builder.mul(out_stride, rank.type(row)), vector)
            builder.store(builder.load(total), target, align=4)

    return types.void(*[types.intp] * 5), generate


@njit(nogil=True, cache=True)
def pack(down: np.ndarray, panels: np.ndarray, first_rank: int) -> None:
    """Copy `down` into `panels[:, first_rank:]`, the order in which `multiply` reads it."""
    for panel in range(panels.shape[0]):
        for k in range(down.shape[0]):
            source, target = down[k, panel * PANEL :], panels[panel, first_rank + k]
            for column in range(min(PANEL, source.size)):
                target[column] = source[column]
            for column in range(source.size, PANEL):
                target[column] = 0


@njit(nogil=True, cache=True)
def multiply(up: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """out = up @ down, for contiguous `up` and `out` and the packed down factor."""
    rows, columns = out.shape
    count, rank, _ = panels.shape
    last_rows = np.zeros((_ROWS, rank), np.float32)
    for row in range(rows % _ROWS):
        for k in range(rank):
            last_rows[row, k] = up[rows - rows % _ROWS + row, k]
    edge = np.empty((_ROWS, PANEL), np.float32)
    group = max(1, _CACHED_FLOATS // (max(1, rank) * PANEL))
    for first in range(0, count, group):
        for row in range(0, rows, _ROWS):
            height = min(_ROWS, rows - row)
            left = np.intp(up.ctypes.data) + 4 * row * rank
            if height < _ROWS:
                left = np.intp(last_rows.ctypes.data)
            for panel in range(first, min(count, first + group)):
                right = np.intp(panels.ctypes.data) + 4 * panel * rank * PANEL
                column = panel * PANEL
                width = min(PANEL, columns - column)
                if height == _ROWS and width == PANEL:
                    target = np.intp(out.ctypes.data) + 4 * (row * columns + column)
                    _block(left, right, rank, target, columns)  # pyright: ignore[reportCallIssue]
                    continue
                _block(left, right, rank, np.intp(edge.ctypes.data), PANEL)  # pyright: ignore[reportCallIssue]
                for i in range(height):
                    for j in range(width):
                        out[row + i, column + j] = edge[i, j]
