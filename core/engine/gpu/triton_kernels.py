"""Decode, add and round in one Triton kernel, as the CPU kernels do.

Narrow values are coded with integer operations, because Triton's fp8 casts need recent cards.
A grid is a tuple of constants: see `grid_constants`.
"""
# Triton reads annotations, and takes only `tl.constexpr` as one.
# ruff: noqa: ANN001, ANN201, ANN202
# pyright: reportMissingImports=false, reportAttributeAccessIssue=false, reportArgumentType=false
# pyright: reportGeneralTypeIssues=false, reportOperatorIssue=false, reportIndexIssue=false

import triton
import triton.language as tl

from .. import rounding

_HASH_FIRST = tl.constexpr(rounding.HASH_FIRST)
_HASH_SECOND = tl.constexpr(rounding.HASH_SECOND)
_EXPONENT = tl.constexpr(0x7F800000)
_SIGN = tl.constexpr(-0x80000000)
_WHOLE = tl.constexpr(2.0**23)
"""Adding this rounds a small number to an integer, and leaves that in the low bits."""


@triton.jit
def _bits(value):
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode(codes, MANTISSA: tl.constexpr):
    if MANTISSA == 23:
        values = codes
    elif MANTISSA == 7:
        values = _float(codes.to(tl.int32) << 16)
    elif MANTISSA == 10:
        values = codes.to(tl.float16, bitcast=True).to(tl.float32)
    elif MANTISSA == 2:
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        # Moved into a float32's fields, an e4m3 is 2¹²⁰ times too small.
        spread = codes.to(tl.int8, bitcast=True).to(tl.int32) << 20
        values = _float(spread & -0x78100000) * 2.0**120
        values = tl.where(tl.abs(values) > 448.0, float("nan"), values)
    return values


@triton.jit
def _uniform(counter):
    mixed = counter.to(tl.uint32, bitcast=True)
    mixed = (mixed ^ (mixed >> 16)) * _HASH_FIRST
    mixed = (mixed ^ (mixed >> 15)) * _HASH_SECOND
    return mixed.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-32


@triton.jit
def _choose(value, delta, counter, push, dither, GRID: tl.constexpr, DITHERED: tl.constexpr):
    """The code for a value within the grid's range, and how far from the value it lies."""
    MANTISSA: tl.constexpr = GRID[0]
    LOWEST: tl.constexpr = (GRID[1] + 127) << 23
    binade = tl.maximum(_bits(value) & _EXPONENT, LOWEST)
    inverse = _float(0x7F800000 - binade)
    sign = _bits(value) & _SIGN
    steps = tl.abs(value) * inverse * (1 << (MANTISSA - 1))
    chosen = steps + _WHOLE
    if DITHERED:
        rest = steps - (chosen - _WHOLE)
        side = _bits(rest) & _SIGN
        nudge = dither * _uniform(counter)
        if DITHERED == 2:
            nudge += _float(_bits(delta) ^ sign) * inverse * push
        crosses = (tl.abs(rest) + _float(_bits(nudge) ^ side) > 0.5) & (rest != 0) & (delta != 0)
        chosen = tl.where(crosses, chosen + _float(side | 0x3F800000), chosen)
    code = (binade >> (23 - MANTISSA)) + _bits(chosen) - ((LOWEST >> (23 - MANTISSA)) + 0x4B000000)
    miss = ((chosen - _WHOLE) - steps) * (1.0 / (1 << MANTISSA)) * _float(binade | sign)
    return code | ((sign >> (32 - GRID[5])) & (1 << (GRID[5] - 1))), miss


@triton.jit
def _settle(
    before,
    delta,
    out,
    inside,
    sums,
    counter,
    push,
    dither,
    GRID: tl.constexpr,
    DITHERED: tl.constexpr,
):
    """Store before + delta on the grid, and this program's tally."""
    exact = before - (0.0 - delta)  # unlike a sum, this leaves -0 alone
    clipped = 0.0
    if GRID[0] == 23:
        tl.store(out, exact, mask=inside)
        miss = tl.where(tl.abs(before) < float("inf"), (exact - before) - delta, 0.0)
    else:
        size = _bits(exact) & 0x7FFFFFFF
        if tl.max(size) <= GRID[2]:
            code, miss = _choose(exact, delta, counter, push, dither, GRID, DITHERED)
        else:
            held = _float(tl.minimum(size, GRID[2]) | (_bits(exact) & _SIGN))
            code, miss = _choose(held, delta, counter, push, dither, GRID, DITHERED)
            within = size <= GRID[2] + (1 << (22 - GRID[0]))
            miss = tl.where(within, miss + (held - exact), 0.0)
            stays_infinite = (tl.abs(before) == float("inf")) & (GRID[4] == 1)
            code = tl.where(stays_infinite, code + 1, code)
            code = tl.where(before != before, code | ((1 << (GRID[5] - 1)) - 1), code)
            clipped = tl.sum(tl.where(within | stays_infinite | (before != before), 0.0, 1.0))
        tl.store(out, code.to(out.dtype.element_ty), mask=inside)
    tl.store(sums, tl.sum(miss * delta))
    tl.store(sums + 1, tl.sum(delta * delta))
    tl.store(sums + 2, tl.sum(miss * miss))
    tl.store(sums + 3, clipped)


@triton.jit(do_not_specialize=["counter"])
def add_and_round(
    base,
    update,
    out,
    sums,
    count,
    counter,
    push,
    dither,
    BASE_MANTISSA: tl.constexpr,
    GRID: tl.constexpr,
    DITHERED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`update` is None for a plain cast. DITHERED is 0, 1, or 2 if there is a gain too."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    before = decode(tl.load(base + index, mask=inside, other=0), BASE_MANTISSA)
    delta = tl.zeros([BLOCK], tl.float32)
    if update is not None:
        delta = tl.load(update + index, mask=inside, other=0.0)
    own = sums + 4 * tl.program_id(0)
    _settle(before, delta, out + index, inside, own, counter + index, push, dither, GRID, DITHERED)


@triton.jit(do_not_specialize=["counter", "rows"])
def multiply_add_and_round(
    base,
    up,
    down,
    out,
    sums,
    rows,
    columns,
    counter,
    push,
    dither,
    BASE_MANTISSA: tl.constexpr,
    GRID: tl.constexpr,
    DITHERED: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """The update is up[rows, DEPTH] @ down[columns, DEPTH]ᵀ, which never leaves the registers."""
    across = tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    index = row * columns + column
    codes = tl.load(base + index, mask=inside, other=0)
    delta = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, DEPTH, STEP):
        k = first + tl.arange(0, STEP)
        left = tl.load(up + row * DEPTH + k[None, :], mask=row < rows, other=0.0)
        right = tl.load(down + column * DEPTH + k[:, None], mask=column < columns, other=0.0)
        delta = tl.dot(left, right, delta, input_precision="ieee")
    before = decode(codes, BASE_MANTISSA)
    own = sums + 4 * tl.program_id(0)
    _settle(before, delta, out + index, inside, own, counter + index, push, dither, GRID, DITHERED)
