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
_TAPER_FLOOR = tl.constexpr(rounding.TAPER_FLOOR)
_EXPONENT = tl.constexpr(0x7F800000)
_SIGN = tl.constexpr(-0x80000000)
_WHOLE_BITS = tl.constexpr(0x4B400000)
_WHOLE = tl.constexpr(1.5 * 2.0**23)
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
def _hash(counter):
    mixed = counter.to(tl.uint32, bitcast=True)
    mixed = (mixed ^ (mixed >> 16)) * _HASH_FIRST
    mixed = (mixed ^ (mixed >> 15)) * _HASH_SECOND
    return mixed.to(tl.int32, bitcast=True)


@triton.jit
def _choose(
    value,
    delta,
    counter,
    push,
    dither,
    GRID: tl.constexpr,
    DITHERED: tl.constexpr,
    CAREFUL: tl.constexpr,
):
    """The code for a value within the grid's range, and how far from the value it lies.

    Scaled so that the grid's least exponent is float32's, a value's bits are its code followed by
    a fraction. Adding an offset below one step, and dropping the fraction, picks a neighbour.
    """
    FRACTION: tl.constexpr = 23 - GRID[0]
    HALF: tl.constexpr = 1 << (FRACTION - 1)
    SCALE: tl.constexpr = 2.0 ** (126 + GRID[1])
    scaled = value * (1 / SCALE)
    bits = _bits(scaled)
    tie_goes_up = (bits >> FRACTION) & 1
    if CAREFUL:  # scaling rounds the smallest values, perhaps onto a tie
        lost = tl.abs(value) - tl.abs(scaled) * SCALE
        tie_goes_up = tl.where(lost == 0, tie_goes_up, (lost > 0).to(tl.int32))
    offset = tie_goes_up + (HALF - 1)
    if DITHERED == 1:
        offset = tl.where(delta != 0, (_hash(counter) >> (32 - FRACTION)) + HALF, offset)
    elif DITHERED == 2:
        binade = tl.maximum(_bits(value) & _EXPONENT, (GRID[1] + 127) << 23)
        outward = _float(_bits(delta) ^ (bits & _SIGN)) * _float(0x7F800000 - binade)
        steps = outward * (1 << (GRID[0] - 1))
        square = steps * steps
        tapered = steps * (tl.fdiv(1.0, 1.0 + 16.0 * square * square) + _TAPER_FLOOR)
        nudge = tapered * (push * 2 * HALF) + _hash(counter).to(tl.float32) * (
            dither * HALF / 2.0**31
        )
        whole = tl.minimum(tl.maximum(nudge, -HALF), HALF - 1) + _WHOLE
        offset = tl.where(delta != 0, _bits(whole) - (_WHOLE_BITS - HALF), offset)
    bits += offset
    code = bits >> FRACTION
    if GRID[0] != 7:
        SIGN_BIT: tl.constexpr = 1 << (GRID[5] - 1)
        code = (code & (SIGN_BIT - 1)) | ((bits >> (32 - GRID[5])) & SIGN_BIT)
    return code, _float(bits & -(2 * HALF)) * SCALE - value


@triton.jit
def _settle(
    before,
    delta,
    counter,
    push,
    dither,
    GRID: tl.constexpr,
    DITHERED: tl.constexpr,
    CAREFUL: tl.constexpr,
):
    """The codes of before + delta, their errors, and a mark that `_store_tally` reads.

    Values beyond the grid's range are rare, and minding them doubles the work. A CAREFUL kernel
    does, and marks those it clips. The others give each value's size, to show if one is needed.
    """
    exact = before - (0.0 - delta)  # unlike a sum, this leaves -0 alone
    if GRID[0] == 23:
        code = exact
        miss = tl.where(tl.abs(before) < float("inf"), (exact - before) - delta, 0.0)
        mark = tl.zeros(exact.shape, tl.int32)
    elif CAREFUL:
        size = _bits(exact) & 0x7FFFFFFF
        held = _float(tl.minimum(size, GRID[2]) | (_bits(exact) & _SIGN))
        code, miss = _choose(held, delta, counter, push, dither, GRID, DITHERED, CAREFUL)
        within = size <= GRID[2] + (1 << (22 - GRID[0]))
        miss = tl.where(within, miss + (held - exact), 0.0)
        stays_infinite = (tl.abs(before) == float("inf")) & (GRID[4] == 1)
        code = tl.where(stays_infinite, code + 1, code)
        code = tl.where(before != before, code | ((1 << (GRID[5] - 1)) - 1), code)
        mark = tl.where(within | stays_infinite | (before != before), 0, 1)
    else:
        code, miss = _choose(exact, delta, counter, push, dither, GRID, DITHERED, CAREFUL)
        mark = _bits(tl.abs(exact))
    return code, miss, mark


@triton.jit
def _marks(earlier, mark, CAREFUL: tl.constexpr):
    return earlier + tl.sum(mark, 1) if CAREFUL else tl.maximum(earlier, tl.max(mark, 1))


@triton.jit
def _store_tally(sums, along, squared, error, marks, GRID: tl.constexpr, CAREFUL: tl.constexpr):
    beyond = marks if CAREFUL else marks > GRID[2]
    fields = tl.join(tl.join(along, error), tl.join(squared, beyond.to(tl.float32)))
    tl.store(sums + 4 * tl.program_id(0) + tl.arange(0, 4), tl.reshape(tl.sum(fields, 0), [4]))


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
    CAREFUL: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`update` is None for a plain cast. DITHERED is 0 for nearest, 1 for stochastic, else 2."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, 16)[:, None] * (BLOCK // 16)
    index += tl.arange(0, BLOCK // 16)[None, :]
    before = decode(tl.load(base + index, mask=index < count, other=0), BASE_MANTISSA)
    delta = tl.zeros(index.shape, tl.float32)
    if update is not None:
        delta = tl.load(update + index, mask=index < count, other=0.0)
    code, miss, mark = _settle(
        before, delta, counter + index, push, dither, GRID, DITHERED, CAREFUL
    )
    tl.store(out + index, code.to(out.dtype.element_ty), mask=index < count)
    along, squared, error = (
        tl.sum(miss * delta, 1),
        tl.sum(delta * delta, 1),
        tl.sum(miss * miss, 1),
    )
    _store_tally(sums, along, squared, error, _marks(0, mark, CAREFUL), GRID, CAREFUL)


@triton.jit
def _halves(factor, line, lines, k, RANK: tl.constexpr):
    high = tl.load(factor + line * (2 * RANK) + k, mask=line < lines, other=0.0)
    return high, tl.load(factor + line * (2 * RANK) + RANK + k, mask=line < lines, other=0.0)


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
    CAREFUL: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The update is up @ downᵀ, from `split_factors`, and never leaves the registers.

    A program takes ROWS by SPAN elements, COLUMNS at a time.
    """
    across = tl.cdiv(columns, SPAN)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(0) % across * SPAN
    along = tl.zeros([ROWS], tl.float32)
    squared, error = along, along
    marks = tl.zeros([ROWS], tl.int32)
    k = tl.arange(0, STEP)
    up_high, up_low = _halves(up, row, rows, k[None, :], RANK)
    for offset in tl.range(0, SPAN, COLUMNS, num_stages=STAGES):
        column = start + offset + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < columns)
        index = row * columns + column
        before = decode(tl.load(base + index, mask=inside, other=0), BASE_MANTISSA)
        delta = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, RANK, STEP):
            if RANK > STEP:
                up_high, up_low = _halves(up, row, rows, first + k[None, :], RANK)
            down_high, down_low = _halves(down, column, columns, first + k[:, None], RANK)
            delta = tl.dot(up_low, down_high, delta, input_precision="ieee")
            delta = tl.dot(up_high, down_low, delta, input_precision="ieee")
            delta = tl.dot(up_high, down_high, delta, input_precision="ieee")
        code, miss, mark = _settle(
            before, delta, counter + index, push, dither, GRID, DITHERED, CAREFUL
        )
        tl.store(out + index, code.to(out.dtype.element_ty), mask=inside)
        along += tl.sum(miss * delta, 1)
        squared += tl.sum(delta * delta, 1)
        error += tl.sum(miss * miss, 1)
        marks = _marks(marks, mark, CAREFUL)
    _store_tally(sums, along, squared, error, marks, GRID, CAREFUL)
