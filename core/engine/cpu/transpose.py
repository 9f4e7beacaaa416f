"""A transposing copy in vector registers, many times faster than numpy's."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

_SIDE = 16
_BLOCK = 128
"""Squares are visited by blocks, so that both sides use up the cache lines they touch."""


@intrinsic
def _turn_square(_: Any, like: Any, target: Any, down: Any, values: Any, across: Any) -> Any:
    """Transpose a square of `like`'s elements between addresses whose lines are so far apart."""
    vector = ir.VectorType(ir.IntType(like.dtype.bitwidth), _SIDE)
    half = _SIDE // 2
    zips = [
        ir.Constant(
            ir.VectorType(ir.IntType(32), _SIDE),
            [first + i // 2 + i % 2 * _SIDE for i in range(_SIDE)],
        )
        for first in (0, half)
    ]

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        _, target, down, values, across = arguments

        def line(start: Any, step: Any, index: int) -> Any:
            address = builder.add(start, builder.mul(step, step.type(index)))
            return builder.inttoptr(address, vector.as_pointer())

        lines = [builder.load(line(values, across, i), align=1) for i in range(_SIDE)]
        # Zipping the first half of the lines with the second, four times over, transposes them.
        for _ in range(_SIDE.bit_length() - 1):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [builder.shuffle_vector(*pair, order) for pair in pairs for order in zips]
        for index, each in enumerate(lines):
            builder.store(each, line(target, down, index), align=1)

    return types.void(like, *[types.intp] * 4), generate


@njit(nogil=True, cache=True)
def copy_turned(target: np.ndarray, values: np.ndarray) -> None:
    """target = values, where the rows of `target` and the columns of `values` are contiguous."""
    rows, columns = target.shape
    down, across, size = target.strides[0], values.strides[1], target.itemsize
    whole_rows, whole_columns = rows - rows % _SIDE, columns - columns % _SIDE
    for top in range(0, whole_rows, _BLOCK):
        for left in range(0, whole_columns, _BLOCK):
            for row in range(top, min(top + _BLOCK, whole_rows), _SIDE):
                for column in range(left, min(left + _BLOCK, whole_columns), _SIDE):
                    to = np.intp(target.ctypes.data) + row * down + column * size
                    start = np.intp(values.ctypes.data) + column * across + row * size
                    _turn_square(target, to, down, start, across)  # pyright: ignore[reportCallIssue]
    for row in range(rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            target[row, column] = values[row, column]
