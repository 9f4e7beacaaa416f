"""Launching the Triton kernels."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any, NamedTuple

import torch

from ...dtypes import GRIDS, DType
from ..lane import Codes
from ..noise import GROUP
from ..rounding import Pass
from . import triton_kernels
from .torch_maths import as_int32

MAX_RANK = 128
"""A program holds its rows of the up factor whole. Taller stacks are multiplied beforehand."""
_FLAT_BLOCK = 4096


class Mode(NamedTuple):
    """`dithered` is 0 for nearest, 1 for stochastic, else 2. A `native` kernel converts with the
    card's own instructions, and the others with integer operations."""

    base_mantissa: int
    dithered: int
    careful: bool
    native: bool


class Block(NamedTuple):
    rank: int
    rows: int
    columns: int
    span: int
    stages: int
    warps: int


class Operands(NamedTuple):
    """Contiguous factors. `scale` is one number, or one for each column of `up`."""

    up: torch.Tensor
    scale: float | torch.Tensor
    down: torch.Tensor
    down_low: torch.Tensor | None


@cache
def block_for(rank: int, is_split: bool, base_bits: int = 16) -> Block:
    """Each fits the 99 kB of shared memory that consumer cards have."""
    padded = max(32, 1 << (rank - 1).bit_length())
    if padded > 64:
        stages = 2 if base_bits == 32 and not is_split else 3
        return Block(padded, 64, 32 if is_split else 64, 1024, stages, 4)
    return Block(padded, 64, 64, 512, 4 if padded == 32 else 3, 4)


@cache
def _converts_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


@cache
def grid_constants(dtype: DType) -> tuple[int, ...]:
    """Mantissa bits, least exponent, the largest value's float32 bits, its code, whether there is
    an infinity, and the width."""
    if dtype is DType.F32:
        return (23, -126, 0, 0, 1, 32)
    grid = GRIDS[dtype]
    (largest,) = struct.unpack("<i", struct.pack("<f", grid.largest))
    return (*grid[:2], largest, grid.largest_code, int(grid.has_infinity), dtype.bits)


def operands(up: torch.Tensor, scale: float | torch.Tensor, down: torch.Tensor) -> Operands:
    """A float32 `down` becomes two bf16 halves, for the tensor cores."""
    if down.dtype is not torch.float32:
        return Operands(up, scale, down, None)
    high = down.bfloat16()
    return Operands(up, scale, high, torch.sub(down, high, out=torch.empty_like(high)))


def programs(update: Any, count: int) -> int:
    """How many rows of four sums a launch writes."""
    if not isinstance(update, Operands):
        return -(-count // _FLAT_BLOCK)
    rank, columns = update.down.shape
    block = block_for(rank, update.down_low is not None)
    return -(-count // columns // block.rows) * -(-columns // block.span)


def launch(
    base: Codes, update: Any, out: Codes, each: Pass, counter: int, sums: Any, careful: bool
) -> None:
    """One pass. `update` is None, a flat float32 tensor or `Operands`.

    If a pass that is not `careful` counts any value as clipped, its results are void.
    """
    count = out.array.numel()
    dithered = 0 if not each.dither else 1 if each[:3] == (1, 1, 0) else 2
    native = not careful and _converts_fp8(out.array.device)
    mode = Mode(grid_constants(base.dtype)[0], dithered, careful, native)
    nudge = (float(each.gain - 1), each.dither, each.ease)
    shared = (as_int32(counter), *nudge, grid_constants(out.dtype), mode)
    kernels: Any = triton_kernels
    if not isinstance(update, Operands):
        kernels.add_and_round[(programs(update, count),)](
            base.array, update, out.array, sums, count, *shared, _FLAT_BLOCK, num_warps=8
        )
        return
    up, scale, down, down_low = update
    scale, scales = (1.0, scale) if isinstance(scale, torch.Tensor) else (float(scale), None)
    rank, columns = down.shape
    *block, warps = block_for(rank, down_low is not None, base.dtype.bits)
    is_even = columns % GROUP == counter % GROUP == 0
    kernels.multiply_add_and_round[(programs(update, count),)](
        *(base.array, up, scales, down, down_low, out.array, sums),
        *(count // columns, columns, rank, scale, *shared, is_even, *block),
        num_warps=warps,
    )
