"""Decode, add and round in one Triton kernel, as the CPU kernels do.

GRID and MODE are tuples of constants: see `grid_constants` and `Mode` in `triton_maths`.
"""
# Triton reads annotations, and takes only `tl.constexpr` as one.
# ruff: noqa: ANN001, ANN201, ANN202
# pyright: reportMissingImports=false, reportAttributeAccessIssue=false, reportArgumentType=false
# pyright: reportGeneralTypeIssues=false, reportOperatorIssue=false, reportIndexIssue=false
# pyright: reportAssignmentType=false

import triton
import triton.language as tl

from .. import noise, rounding

_HASH_FIRST = tl.constexpr(noise.HASH_FIRST)
_HASH_SECOND = tl.constexpr(noise.HASH_SECOND)
_GROUP_BITS = tl.constexpr(noise.GROUP_BITS)
_GROUP = tl.constexpr(noise.GROUP)
_TAPER_FLOOR = tl.constexpr(rounding.TAPER_FLOOR)
_TIE_DITHER = tl.constexpr(rounding.TIE_DITHER)
_RUN = tl.constexpr(rounding.RUN)
_EXPONENT = tl.constexpr(0x7F800000)
_SIGN = tl.constexpr(-0x80000000)
_WHOLE_BITS = tl.constexpr(0x4B400000)
_WHOLE = tl.constexpr(1.5 * 2.0**23)
"""Adding this rounds a small number to an integer, and leaves that in the low bits."""
# Triton's own casts take one bf16 at a time, and on sm_89 they round to fp8 by way of fp16.
_PACK_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")
_PACK_E4M3 = tl.constexpr("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;")
_PACK_E5M2 = tl.constexpr("cvt.rn.satfinite.e5m2x2.f32 $0, $2, $1;")
_UNPACK_BF16 = tl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;")


@triton.jit
def _bits(value):
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode(codes, MANTISSA: tl.constexpr, NATIVE: tl.constexpr):
    if MANTISSA == 23:
        values = codes
    elif NATIVE and MANTISSA == 7:
        values = tl.inline_asm_elementwise(_UNPACK_BF16, "=r,=r,r", [codes], tl.float32, True, 2)
    elif NATIVE and MANTISSA == 3:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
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
def _nearest_code(values, MANTISSA: tl.constexpr):
    if MANTISSA == 7:
        codes = tl.inline_asm_elementwise(_PACK_BF16, "=r,r,r", [values], tl.int16, True, 2)
    elif MANTISSA == 10:
        codes = values.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        codes = tl.inline_asm_elementwise(
            _PACK_E4M3 if MANTISSA == 3 else _PACK_E5M2, "=h,r,r", [values], tl.uint8, True, 2
        )
    return codes


@triton.jit
def _binade(value, GRID: tl.constexpr):
    """The bits of the power of two that sets the grid's step at a value."""
    return tl.maximum(_bits(value) & _EXPONENT, (GRID[1] + 127) << 23)


@triton.jit
def _nearest_value(value, GRID: tl.constexpr):
    binade = _float(_binade(value, GRID))
    SHIFT: tl.constexpr = _WHOLE * 2.0 ** -GRID[0]
    return tl.fma(binade, -SHIFT, tl.fma(binade, SHIFT, value))


@triton.jit
def _hash(number):
    mixed = number + 1
    mixed = (mixed ^ (mixed >> 16)) * _HASH_FIRST
    mixed = (mixed ^ (mixed >> 15)) * _HASH_SECOND
    return mixed ^ (mixed >> 16)


@triton.jit
def _draw(in_group, at_place, MODE: tl.constexpr):
    """The bits of `noise`, from a counter in each element's group and one at its place."""
    group = _hash(in_group.to(tl.uint32, bitcast=True) >> _GROUP_BITS)
    if MODE.dithered == 1:  # which wants them from 0 up. An odd factor passes this bit on.
        group ^= 1 << 31
    return group * (_hash(at_place.to(tl.uint32, bitcast=True) & (_GROUP - 1)) | 1)


@triton.jit
def _eased(push, dither, ease, minus, binade, GRID: tl.constexpr):
    """Each element's p and d. See `rounding.Pass`. A run lies within one row of the tile."""
    WIDTH: tl.constexpr = min(_RUN, minus.shape[1])
    RUNS: tl.constexpr = [minus.shape[0], minus.shape[1] // WIDTH, WIDTH]
    squared = tl.sum(tl.reshape(minus * minus, RUNS), 2, keep_dims=True)
    spread = tl.sum(tl.reshape(tl.abs(minus) * _float(binade), RUNS), 2, keep_dims=True)
    eased = ease * squared / tl.maximum(spread * 2.0 ** -GRID[0], 1e-37)
    push = tl.broadcast_to(push / tl.maximum(eased, 1.0), RUNS)
    dither = tl.broadcast_to(tl.maximum(dither - eased, _TIE_DITHER), RUNS)
    return tl.reshape(push, minus.shape), tl.reshape(dither, minus.shape)


@triton.jit
def _offset(value, minus, drawn, push, dither, ease, GRID: tl.constexpr, MODE: tl.constexpr):
    """Less than one step, in units of the value's last bit. Half a step rounds to nearest."""
    HALF: tl.constexpr = 1 << (22 - GRID[0])
    if MODE.dithered == 1:
        offset = (drawn >> (9 + GRID[0])).to(tl.int32, bitcast=True)
    else:
        binade = _binade(value, GRID)
        inward = _float(_bits(minus) ^ (_bits(value) & _SIGN)) * _float(0x7F800000 - binade)
        STEPS: tl.constexpr = 2.0 ** (GRID[0] - 1)
        taper = tl.maximum(1.0 - (2 * STEPS**2) * inward * inward, _TAPER_FLOOR)
        push, dither = _eased(push, dither, ease, minus, binade, GRID)
        whole = drawn.to(tl.int32, bitcast=True).to(tl.float32) * (dither * (HALF / 2.0**31))
        whole += inward * taper * (push * (-2.0 * HALF * STEPS))
        whole = tl.minimum(tl.maximum(whole, -HALF), HALF - 1) + _WHOLE
        offset = _bits(whole) - (_WHOLE_BITS - HALF)
    return offset


@triton.jit
def _choose(value, minus, drawn, push, dither, ease, GRID: tl.constexpr, MODE: tl.constexpr):
    """The code for a value within the grid's range, and how far from the value it lies.

    Scaled so that the grid's least exponent is float32's, a value's bits are its code followed by
    a fraction. Adding an offset below one step, and dropping the fraction, picks a neighbour.
    """
    FRACTION: tl.constexpr = 23 - GRID[0]
    STEP: tl.constexpr = 1 << FRACTION
    SCALE: tl.constexpr = 2.0 ** (126 + GRID[1])
    scaled = value * (1 / SCALE)
    bits = _bits(scaled)
    tie_goes_up = (bits >> FRACTION) & 1
    if MODE.careful:  # scaling rounds the smallest values, perhaps onto a tie
        lost = tl.abs(value) - tl.abs(scaled) * SCALE
        tie_goes_up = tl.where(lost == 0, tie_goes_up, (lost > 0).to(tl.int32))
    offset = tie_goes_up + (STEP // 2 - 1)
    if MODE.dithered:
        nudged = _offset(value, minus, drawn, push, dither, ease, GRID, MODE)
        # With no update, a value goes to nearest. On the base's own grid, any offset does that.
        offset = nudged if MODE.base_mantissa == GRID[0] else tl.where(minus != 0, nudged, offset)
    bits += offset
    written = _float(bits & -STEP) * SCALE
    if MODE.native and not MODE.dithered:
        code = _nearest_code(value, GRID[0])
        # ptxas 12.8 miscompiles the unpacking of fp8 that was just packed.
        written = decode(code, GRID[0], True) if GRID[5] == 16 else _nearest_value(value, GRID)
    elif GRID[0] == 7:
        code = bits >> FRACTION
    elif MODE.native:
        code = _nearest_code(written, GRID[0])
    else:
        SIGN_BIT: tl.constexpr = 1 << (GRID[5] - 1)
        code = ((bits >> FRACTION) & (SIGN_BIT - 1)) | ((bits >> (32 - GRID[5])) & SIGN_BIT)
    return code, written - value


@triton.jit
def _settle(before, minus, drawn, push, dither, ease, GRID: tl.constexpr, MODE: tl.constexpr):
    """The codes of before - minus, their errors, and a mark that `_store_tally` reads.

    `minus` is 0 - update: subtracting that leaves -0 alone, as adding the update would not.
    Values beyond the grid's range are rare, and minding them doubles the work. A careful kernel
    does, and marks those it clips. The others give each value's size, to show if one is needed.
    """
    exact = before - minus
    if GRID[0] == 23:
        code = exact
        miss = tl.where(tl.abs(before) < float("inf"), (exact - before) + minus, 0.0)
        mark = tl.zeros(exact.shape, tl.float32)
    elif MODE.careful:
        size = _bits(exact) & 0x7FFFFFFF
        held = _float(tl.minimum(size, GRID[2]) | (_bits(exact) & _SIGN))
        code, miss = _choose(held, minus, drawn, push, dither, ease, GRID, MODE)
        within = size <= GRID[2] + (1 << (22 - GRID[0]))
        miss = tl.where(within, miss + (held - exact), 0.0)
        stays_infinite = (tl.abs(before) == float("inf")) & (GRID[4] == 1)
        code = tl.where(stays_infinite, code + 1, code)
        code = tl.where(before != before, code | ((1 << (GRID[5] - 1)) - 1), code)
        mark = tl.where(within | stays_infinite | (before != before), 0.0, 1.0)
    else:
        code, miss = _choose(exact, minus, drawn, push, dither, ease, GRID, MODE)
        mark = tl.abs(exact)
    return code, miss, mark


@triton.jit
def _tallied(tally, minus, miss, mark, CAREFUL: tl.constexpr):
    """`tally` holds the sums and the marks of each row so far."""
    along, squared, error, marks = tally
    return (
        along - tl.sum(miss * minus, 1),
        squared + tl.sum(minus * minus, 1),
        error + tl.sum(miss * miss, 1),
        marks + tl.sum(mark, 1) if CAREFUL else tl.maximum(marks, tl.max(mark, 1)),
    )


@triton.jit
def _store_tally(sums, tally, GRID: tl.constexpr, CAREFUL: tl.constexpr):
    along, squared, error, marks = tally
    if not CAREFUL:  # a maximum passes over NaN, and a sum does not
        marks = ((_bits(marks) > GRID[2]) | (error != error)).to(tl.float32)
    fields = tl.join(tl.join(along, error), tl.join(squared, marks))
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
    ease,
    GRID: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`update` is None for a plain cast."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, 16)[:, None] * (BLOCK // 16)
    index += tl.arange(0, BLOCK // 16)[None, :]
    before = decode(
        tl.load(base + index, mask=index < count, other=0), MODE.base_mantissa, MODE.native
    )
    minus = tl.zeros(index.shape, tl.float32)
    if update is not None:
        minus -= tl.load(update + index, mask=index < count, other=0.0)
    drawn = _draw(counter + index, counter + index, MODE)
    code, miss, mark = _settle(before, minus, drawn, push, dither, ease, GRID, MODE)
    tl.store(out + index, code.to(out.dtype.element_ty), mask=index < count)
    zero = tl.zeros([16], tl.float32)
    tally = _tallied((zero, zero, zero, zero), minus, miss, mark, MODE.careful)
    _store_tally(sums, tally, GRID, MODE.careful)


@triton.jit
def _by_thread(tile):
    """A product's row lies with four threads. As four rows, its sums need no exchange."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    pairs = tl.permute(tl.reshape(tile, [ROWS, COLUMNS // 8, 4, 2]), [0, 2, 1, 3])
    return tl.reshape(pairs, [4 * ROWS, COLUMNS // 4])


@triton.jit(do_not_specialize=["counter", "rows"])
def multiply_add_and_round(
    base,
    up,
    scales,
    down,
    down_low,
    out,
    sums,
    rows,
    columns,
    rank,
    scale,
    counter,
    push,
    dither,
    ease,
    GRID: tl.constexpr,
    MODE: tl.constexpr,
    EVEN: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The update is scale · up @ diag(scales) @ down, and never leaves the registers.

    The tensor cores multiply 16-bit factors exactly. A factor with more bits goes in two halves,
    and leaving out the product of two low halves leaves 16 good bits. A program takes ROWS by SPAN
    elements, COLUMNS at a time. If `EVEN`, every row is whole groups of the counter.
    """
    HALF: tl.constexpr = down.dtype.element_ty
    WIDE_UP: tl.constexpr = scales is not None or up.dtype.element_ty != HALF
    across = tl.cdiv(columns, SPAN)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(0) % across * SPAN
    k = tl.arange(0, RANK)
    up_high = tl.load(up + row * rank + k[None, :], (row < rows) & (k[None, :] < rank), other=0.0)
    if WIDE_UP:
        wide = up_high.to(tl.float32)
        if scales is not None:
            wide *= tl.load(scales + k, k < rank, other=0.0)[None, :]
        if HALF.is_fp16():  # put each row at the top of that type's short range
            unit = tl.maximum(_bits(tl.max(tl.abs(wide), 1)) & _EXPONENT, 15 << 23) - (14 << 23)
            wide *= _float(0x7F000000 - unit)[:, None]
            scale *= _float(unit)[:, None]
        up_high = wide.to(HALF)
        up_low = (wide - up_high.to(tl.float32)).to(HALF)
    zero = tl.zeros([4 * ROWS], tl.float32)
    tally = (zero, zero, zero, zero)
    for first in tl.range(start, tl.minimum(start + SPAN, columns), COLUMNS, num_stages=STAGES):
        step = tl.arange(0, COLUMNS)[None, :]
        column = first + step
        inside, held = row < rows, k[:, None] < rank
        if not EVEN:
            inside, held = inside & (column < columns), held & (column < columns)
        index = row * columns + column
        before = decode(
            tl.load(base + index, mask=inside, other=0), MODE.base_mantissa, MODE.native
        )
        place = k[:, None] * columns + column
        down_high = tl.load(down + place, held, other=0.0)
        delta = tl.zeros([ROWS, COLUMNS], tl.float32)
        if down_low is not None:
            delta = tl.dot(up_high, tl.load(down_low + place, held, other=0.0), delta)
        if WIDE_UP:
            delta = tl.dot(up_low, down_high, delta)  # pyright: ignore[reportPossiblyUnboundVariable]
        minus = tl.fma(tl.dot(up_high, down_high, delta), 0.0 - scale, 0.0)
        if EVEN:  # a hash for each row, and one for each column that the loop can keep
            drawn = _draw(
                counter + row * columns + first, step if COLUMNS == _GROUP else column, MODE
            )
        else:
            drawn = _draw(counter + index, counter + index, MODE)
        code, miss, mark = _settle(before, minus, drawn, push, dither, ease, GRID, MODE)
        tl.store(out + index, code.to(out.dtype.element_ty), mask=inside)
        tally = _tallied(tally, _by_thread(minus), _by_thread(miss), _by_thread(mark), MODE.careful)
    _store_tally(sums, tally, GRID, MODE.careful)
