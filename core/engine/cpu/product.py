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

from .vectors import inlined

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()  # pyright: ignore[reportAttributeAccessIssue]
# Six rows of accumulators and one of the down factor must fit the vector registers.
PANEL = 64 if "+avx512f" in _FEATURES else 16
ROWS = 6
_CACHED_FLOATS = 48 * 1024
"""How much of the down factor stays in the core's own cache while rows go by."""


def _block_of(width: int, is_added: bool) -> Any:
    """out[6, width] = or += left[6, rank] @ right[rank, width].

    Each matrix is given as its address and how many elements apart its rows lie.
    """
    scalar: Any = ir.FloatType()
    vector: Any = ir.VectorType(scalar, width)
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), width), None)

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        left, right, rank, out = arguments
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{width}f32"
        )

        def pointer(matrix: Any, row: Any, column: Any, to: Any) -> Any:
            address, stride = cgutils.unpack_tuple(builder, matrix)
            first = builder.inttoptr(address, scalar.as_pointer())
            index = builder.add(builder.mul(stride, row), column)
            return builder.bitcast(builder.gep(first, [index]), to.as_pointer())

        rows, zero = [rank.type(row) for row in range(ROWS)], rank.type(0)
        targets = [pointer(out, row, zero, vector) for row in rows]
        starts = (builder.load(each, align=4) if is_added else vector(None) for each in targets)
        sums = [cgutils.alloca_once_value(builder, each) for each in starts]
        with cgutils.for_range(builder, rank) as loop:
            line = builder.load(pointer(right, loop.index, zero, vector), align=4)
            for row, total in zip(rows, sums, strict=True):
                factor = builder.load(pointer(left, row, loop.index, scalar))
                spread = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
                spread = builder.shuffle_vector(spread, spread, first_lane)
                builder.store(
                    builder.call(multiply_add, [spread, line, builder.load(total)]), total
                )
        for target, total in zip(targets, sums, strict=True):
            builder.store(builder.load(total), target, align=4)

    def typed(_: Any, left: Any, right: Any, rank: Any, out: Any) -> Any:
        matrix = types.UniTuple(types.intp, 2)
        return types.void(matrix, matrix, types.intp, matrix), generate

    return intrinsic(typed)


def small_product(columns: int, is_added: bool) -> Any:
    """A compiled out[rows, columns] = or += left[rows, rank] @ right[rank, columns], for matrices
    that fit the nearest cache. `matrix_at` gives them, and `rows` is a multiple of `ROWS`."""
    width = min(PANEL, columns)
    block = _block_of(width, is_added)

    @inlined
    def product(left: Any, right: Any, out: Any, rows: int, rank: int) -> None:
        for row in range(0, rows, ROWS):
            for column in range(0, columns, width):
                block(
                    _moved(left, row, 0), _moved(right, 0, column), rank, _moved(out, row, column)
                )

    return product


@inlined
def matrix_at(array: np.ndarray, row: int, column: int) -> tuple[int, int]:
    """The part of a float32 matrix from this element on. The caller keeps the array alive."""
    return _moved((np.intp(array.ctypes.data), array.shape[-1]), row, column)


@inlined
def _moved(matrix: tuple[int, int], row: int, column: int) -> tuple[int, int]:
    return matrix[0] + 4 * (row * matrix[1] + column), matrix[1]


_block = _block_of(PANEL, is_added=False)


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
    last_rows = np.zeros((ROWS, rank), np.float32)
    for row in range(rows % ROWS):
        for k in range(rank):
            last_rows[row, k] = up[rows - rows % ROWS + row, k]
    edge = np.empty((ROWS, PANEL), np.float32)
    group = max(1, _CACHED_FLOATS // (max(1, rank) * PANEL))
    for first in range(0, count, group):
        for row in range(0, rows, ROWS):
            height = min(ROWS, rows - row)
            left = matrix_at(up, row, 0) if height == ROWS else matrix_at(last_rows, 0, 0)
            for panel in range(first, min(count, first + group)):
                right, column = matrix_at(panels, panel * rank, 0), panel * PANEL
                width = min(PANEL, columns - column)
                if height == ROWS and width == PANEL:
                    _block(left, right, rank, matrix_at(out, row, column))
                    continue
                _block(left, right, rank, matrix_at(edge, 0, 0))
                for i in range(height):
                    for j in range(width):
                        out[row + i, column + j] = edge[i, j]
