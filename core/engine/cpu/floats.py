"""Kernels that decode, add and round narrow floats in one pass.

Narrow values are held as their unsigned codes. A grid arrives as plain numbers, so that one
compiled kernel serves every type of the same width. The loops are free of branches that depend on
the data, which lets LLVM vectorise them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic, overload

from ..rounding import CHUNK, HASH_FIRST, HASH_SECOND, TAPER_FLOOR

f32: Any = np.float32
i32: Any = np.int32
# Sums may be reordered, but NaN and the order of everything else must be honoured.
_SUMS = {"reassoc", "nsz", "contract"}


@intrinsic
def _reinterpret(_: Any, value: Any) -> Any:
    target = types.int32 if value == types.float32 else types.float32

    def generate(context: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(value), generate


reinterpret: Any = _reinterpret
"""The bits of a float32 as an int32, or the reverse."""


def _in_32_bits(operation: str) -> Any:
    """numba widens integer arithmetic to 64 bits, which halves what a vector holds."""

    def typed(_: Any, left: Any, right: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
            return getattr(builder, operation)(*arguments)

        return types.int32(types.int32, types.int32), generate

    return intrinsic(typed)


add32, _times, xor32, _left, _right = map(_in_32_bits, ["add", "mul", "xor", "shl", "lshr"])


@njit(inline="always")
def _power_of_two(exponent: Any) -> Any:
    return reinterpret(i32((exponent + 127) << 23))


@njit(cache=True)
def reach_of(grid: Any) -> Any:
    """Half a step past the largest value. Anything beyond counts as clipped."""
    top = f32(grid[2])
    return top + reinterpret(i32(reinterpret(top) & 0x7F800000)) * _power_of_two(-grid[0] - 1)


@njit(fastmath=_SUMS)
def add_product(total: Any, left: Any, right: Any) -> Any:
    return total + left * right


def value_of(code: Any, grid: Any) -> Any:
    """The float32 that a code stands for; a float32 stands for itself."""
    raise NotImplementedError("only compiled code calls this")


@overload(value_of, jit_options={"forceinline": True})
def _value_of(code: Any, grid: Any) -> Any:
    def keep(code: Any, grid: Any) -> Any:
        return code

    if code == types.float32:
        return keep
    sign_bit = code.bitwidth - 1

    def decode(code: Any, grid: Any) -> Any:
        mantissa, min_exponent, _, largest_code, has_infinity = grid
        if sign_bit == 15 and mantissa == 7:
            return reinterpret(i32(code << 16))
        magnitude = i32(code & ((1 << sign_bit) - 1))
        bits = add32(_left(magnitude, i32(23 - mantissa)), i32((min_exponent + 126) << 23))
        tiny = reinterpret(f32(magnitude) * _power_of_two(min_exponent - mantissa))
        bits = tiny if magnitude < i32(1 << mantissa) else bits
        infinite = has_infinity & (magnitude == i32(largest_code + 1))
        special = i32(0x7F800000) if infinite else i32(0x7FC00000)
        bits = special if magnitude > i32(largest_code) else bits
        return reinterpret(xor32(bits, _left(i32(code >> sign_bit), i32(31))))

    return decode


@njit(inline="always")
def uniform(counter: Any) -> Any:
    """A number from -0.5 to 0.5 that depends on the int32 counter alone."""
    mixed = _times(xor32(counter, _right(counter, i32(16))), i32(HASH_FIRST))
    mixed = _times(xor32(mixed, _right(mixed, i32(15))), i32(HASH_SECOND))
    return f32(mixed) * f32(2.0**-32)


@njit(inline="always")
def tapered(steps: Any) -> Any:
    """The t of `rounding.Pass`."""
    square = steps * steps
    return steps * (f32(1) / (f32(1) + f32(16) * square * square) + f32(TAPER_FLOOR))


@njit(nogil=True, cache=True)
def decode(codes: np.ndarray, grid: Any, out: np.ndarray) -> None:
    for i in range(codes.size):
        out[i] = value_of(codes[i], grid)


@njit(nogil=True, cache=True)
def add_wide(base: np.ndarray, grid: Any, update: np.ndarray, out: np.ndarray) -> Any:
    """out = base + update in float32. Returns the fields of a `Tally`."""
    along = squared = error = 0.0
    for start in range(0, base.size, CHUNK):
        codes, deltas, results = base[start : start + CHUNK], update[start:], out[start:]
        chunk_along = chunk_squared = chunk_error = f32(0)
        for i in range(codes.size):
            before, delta = value_of(codes[i], grid), deltas[i]
            after = before + delta if delta != 0 else before
            results[i] = after
            miss = (after - before) - delta if abs(before) < f32(np.inf) else f32(0)
            chunk_along = add_product(chunk_along, miss, delta)
            chunk_squared = add_product(chunk_squared, delta, delta)
            chunk_error = add_product(chunk_error, miss, miss)
        along, squared, error = along + chunk_along, squared + chunk_squared, error + chunk_error
    return along, squared, error, 0


@njit(nogil=True, cache=True, error_model="numpy")
def add_and_round(
    base: np.ndarray,
    base_grid: Any,
    update: np.ndarray,
    out: np.ndarray,
    grid: Any,
    gain: float,
    dither: float | None,
    counter: int,
    chunks: tuple[int, int],
    scales: np.ndarray | None,
) -> Any:
    """Round base + update onto `grid` as `rounding.Pass` describes. Returns a `Tally`'s fields.

    An empty `update` is a plain cast. A `dither` of None compiles to a shorter loop. With `scales`,
    each element's grid is multiplied by its scale.
    """
    mantissa, min_exponent, largest, largest_code, has_infinity = grid
    sign_bit = 8 * out.itemsize - 1
    lowest = i32((min_exponent + 127) << 23)
    half_steps, step_share = _power_of_two(mantissa - 1), _power_of_two(-mantissa)
    top = f32(largest)
    reach = reach_of(grid)
    infinity_code = i32(largest_code + has_infinity)
    push = f32(gain - 1)
    nothing = np.zeros(CHUNK, np.float32)
    along = squared = error = 0.0
    clipped = 0
    for start in range(CHUNK * chunks[0], base.size, CHUNK * chunks[1]):
        codes, results = base[start : start + CHUNK], out[start:]
        deltas = update[start:] if update.size else nothing
        chunk_along = chunk_squared = chunk_error = chunk_clipped = f32(0)
        first = i32(counter + start)
        units = scales[start:] if scales is not None else nothing
        for i in range(codes.size):
            before, delta = value_of(codes[i], base_grid), deltas[i]
            unit = f32(1)
            if scales is not None:
                unit = units[i]
                before, delta = before / unit, delta / unit
            exact = before + delta if delta != 0 else before
            size = abs(exact)
            held = size if size < top else top
            binade = i32(max(i32(reinterpret(held) & 0x7F800000), lowest))
            inverse = reinterpret(i32(0x7F800000 - binade))
            steps = held * inverse * half_steps
            sign = i32(reinterpret(exact) & -0x80000000)
            outward = reinterpret(xor32(reinterpret(delta), sign))
            if dither is None:
                chosen = np.rint(steps)
            else:
                nudge = tapered(outward * inverse * half_steps) * push
                nudge += f32(dither) * uniform(add32(first, i32(i)))
                chosen = np.rint(steps + nudge if delta != 0 else steps)
                below, above = np.floor(steps), np.ceil(steps)
                chosen = chosen if chosen > below else below
                chosen = chosen if chosen < above else above
            code = add32(_right(i32(binade - lowest), i32(23 - mantissa)), i32(chosen))
            finite = abs(before) < f32(np.inf)
            special = infinity_code if before == before else i32((1 << sign_bit) - 1)
            results[i] = xor32(code if finite else special, _right(sign, i32(31 - sign_bit)))
            miss = chosen * step_share * reinterpret(binade) - size
            miss = miss if size <= reach else f32(0)
            miss, outward, delta = miss * unit, outward * unit, delta * unit
            chunk_along = add_product(chunk_along, miss, outward)
            chunk_squared = add_product(chunk_squared, delta, delta)
            chunk_error = add_product(chunk_error, miss, miss)
            beyond = f32(1) if (size > reach) & (finite | (not has_infinity)) else f32(0)
            chunk_clipped = add_product(chunk_clipped, beyond, f32(1))
        along, squared, error = along + chunk_along, squared + chunk_squared, error + chunk_error
        clipped += int(chunk_clipped)
    return along, squared, error, clipped
