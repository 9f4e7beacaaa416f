"""Launching the Triton kernels."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any, NamedTuple

import torch

from ...dtypes import GRIDS, DType
from ..lane import Codes
from ..rounding import Pass
from . import triton_kernels
from .torch_maths import as_int32

RANK_STEP = 32
_FLAT_BLOCK = 4096


class Block(NamedTuple):
    rows: int
    columns: int
    span: int
    stages: int


BLOCK = Block(64, 64, 512, 3)
WARPS = 4


@cache
def grid_constants(dtype: DType) -> tuple[int, ...]:
    """Mantissa bits, least exponent, the largest value's float32 bits, its code, whether there is
    an infinity, and the width."""
    if dtype is DType.F32:
        return (23, -126, 0, 0, 1, 32)
    grid = GRIDS[dtype]
    (largest,) = struct.unpack("<i", struct.pack("<f", grid.largest))
    return (*grid[:2], largest, grid.largest_code, int(grid.has_infinity), dtype.bits)


def split_factors(up: torch.Tensor, down: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """bf16 factors, the second transposed, whose product has 16 good bits on the tensor cores.

    A row holds its float32 values' high halves and then their low halves. The kernel leaves out
    the product of the two low halves.
    """
    both = torch.cat([up, down.T])
    rank = both.shape[1]
    halves = both.new_zeros((len(both), 2, rank + -rank % RANK_STEP), dtype=torch.bfloat16)
    high, low = halves[..., :rank].unbind(1)
    torch.sub(both, high.copy_(both), out=low)
    return halves[: len(up)], halves[len(up) :]


def programs(update: Any, count: int) -> int:
    """How many rows of four sums a launch writes."""
    if not isinstance(update, tuple):
        return -(-count // _FLAT_BLOCK)
    return -(-len(update[0]) // BLOCK.rows) * -(-len(update[1]) // BLOCK.span)


def launch(
    base: Codes, update: Any, out: Codes, each: Pass, counter: int, sums: Any, careful: bool
) -> None:
    """One pass. `update` is None, a flat float32 tensor or a pair from `split_factors`.

    If a pass that is not `careful` counts any value as clipped, its results are void.
    """
    count = len(out.array)
    grid = grid_constants(out.dtype)
    dithered = 0 if not each.dither else 1 if each[:2] == (1, 1) else 2
    push = float(each.gain - 1)
    shared = (
        as_int32(counter),
        push,
        each.dither,
        grid_constants(base.dtype)[0],
        grid,
        dithered,
        careful,
    )
    kernels: Any = triton_kernels
    if not isinstance(update, tuple):
        kernels.add_and_round[(programs(update, count),)](
            base.array, update, out.array, sums, count, *shared, _FLAT_BLOCK, num_warps=8
        )
        return
    up, down = update
    kernels.multiply_add_and_round[(programs(update, count),)](
        *(base.array, up, down, out.array, sums, len(up), len(down), *shared),
        *(up.shape[2], RANK_STEP, *BLOCK),
        num_warps=WARPS,
    )
