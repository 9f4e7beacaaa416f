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
_SIGN, _EXPONENT, _MAGNITUDE = -0x80000000, 0x7F800000, 0x7FFFFFFF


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
    return top + reinterpret(i32(reinterpret(top) & _EXPONENT)) * _power_of_two(-grid[0] - 1)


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
        mantissa, min_exponent, _, largest_code, _ = grid
        if sign_bit == 15 and mantissa == 7:
            return reinterpret(i32(code << 16))
        magnitude = i32(code & ((1 << sign_bit) - 1))
        bits = add32(_left(magnitude, i32(23 - mantissa)), i32((min_exponent + 126) << 23))
        # Read as if it were normal, a subnormal lies halfway from itself to the least normal value.
        normal = reinterpret(bits)
        tiny = add_product(-_power_of_two(min_exponent), normal, f32(2))
        bits = reinterpret(tiny if tiny < normal else normal)
        bits = i32(bits | _EXPONENT) if magnitude > i32(largest_code) else bits
        return reinterpret(xor32(bits, _left(xor32(i32(code), magnitude), i32(31 - sign_bit))))

    return decode


@njit(inline="always")
def uniform(counter: Any) -> Any:
    """A number from -0.5 to 0.5 that depends on the int32 counter alone."""
    mixed = _times(xor32(counter, _right(counter, i32(16))), i32(HASH_FIRST))
    mixed = _times(xor32(mixed, _right(mixed, i32(15))), i32(HASH_SECOND))
    return f32(mixed) * f32(2.0**-32)


@njit(fastmath={"contract"}, error_model="numpy")
def tapered(steps: Any) -> Any:
    """The t of `rounding.Pass`."""
    square = steps * steps
    return steps * (f32(1) / (f32(1) + f32(16) * square * square) + f32(TAPER_FLOOR))


@njit(inline="always")
def neighbour(steps: Any, nudge: Any) -> Any:
    """The whole number on either side of `steps` that is nearer to steps + nudge."""
    chosen, below, above = np.rint(steps + nudge), np.floor(steps), np.ceil(steps)
    chosen = chosen if chosen > below else below
    return chosen if chosen < above else above


@njit(inline="always")
def _binade(value: Any, grid: Any) -> Any:
    """The bits of the power of two that sets the grid's step at `value`."""
    return i32(max(i32(reinterpret(value) & _EXPONENT), i32((grid[1] + 127) << 23)))


@njit(inline="always")
def _in_steps(value: Any, binade: Any, grid: Any) -> Any:
    # In two factors, since one over bf16's least step is beyond float32.
    return value * reinterpret(i32(_EXPONENT - binade)) * _power_of_two(grid[0] - 1)


@njit(inline="always")
def _outward(delta: Any, exact: Any) -> Any:
    """How far the update takes a value away from zero."""
    return reinterpret(xor32(reinterpret(delta), i32(reinterpret(exact) & _SIGN)))


@njit(inline="always")
def _chunk_of_floats() -> Any:
    """Aligned to the cache's lines, which numba's own arrays are not."""
    space = np.empty(CHUNK + 16, np.float32)
    return space[-np.intp(space.ctypes.data) % 64 // 4 :]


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


# `add_and_round` takes each chunk through these short loops. As one long loop they run out of
# registers and wait on each other, which takes a third longer.
_stage = njit(forceinline=True, error_model="numpy")


@_stage
def _add(codes: Any, grid: Any, deltas: Any, units: Any, exacts: Any, rescaled: Any) -> Any:
    """Fill `exacts`. Returns ⟨Δ, Δ⟩ and the bits of the largest magnitude, NaN being largest."""
    squared, peak = f32(0), i32(0)
    for i in range(codes.size):
        before, delta = value_of(codes[i], grid), deltas[i]
        squared = add_product(squared, delta, delta)
        if units is not None:
            before, delta = before / units[i], delta / units[i]
            rescaled[i] = delta
        exacts[i] = exact = before + delta if delta != 0 else before
        peak = max(peak, i32(reinterpret(exact) & _MAGNITUDE))
    return squared, peak


@_stage
def _nudge(
    exacts: Any, deltas: Any, grid: Any, push: Any, dither: Any, counter: Any, nudges: Any
) -> None:
    for i in range(exacts.size):
        nudges[i] = uniform(add32(counter, i32(i)))
    for i in range(exacts.size):
        outward = _in_steps(_outward(deltas[i], exacts[i]), _binade(exacts[i], grid), grid)
        nudge = add_product(dither * nudges[i], tapered(outward), push)
        nudges[i] = nudge if deltas[i] != 0 else f32(0)


@_stage
def _encode(exacts: Any, deltas: Any, units: Any, nudges: Any, grid: Any, out: Any) -> Any:
    """Returns ⟨e, Δ⟩ and ⟨e, e⟩, as if values past the largest were equal to it."""
    mantissa, top, lowest = grid[0], f32(grid[2]), _binade(f32(0), grid)
    along = error = f32(0)
    for i in range(exacts.size):
        size = abs(exacts[i])
        held = size if size < top else top
        binade = _binade(held, grid)
        steps = _in_steps(held, binade, grid)
        chosen = np.rint(steps) if nudges is None else neighbour(steps, nudges[i])
        code = add32(_right(i32(binade - lowest), i32(23 - mantissa)), i32(chosen))
        sign = i32(reinterpret(exacts[i]) & _SIGN)
        out[i] = xor32(code, _right(sign, i32(32 - 8 * out.itemsize)))
        miss = add_product(-held, chosen * _power_of_two(-mantissa), reinterpret(binade))
        along, error = _tallied(along, error, miss, _outward(deltas[i], exacts[i]), units, i)
    return along, error


@_stage
def _mend(
    codes: Any, base_grid: Any, exacts: Any, deltas: Any, units: Any, grid: Any, out: Any
) -> Any:
    """Put back the base's NaN and infinity. Returns what `_encode` left out, and the clipped."""
    _, _, largest, largest_code, has_infinity = grid
    top, reach, sign = f32(largest), reach_of(grid), 1 << 8 * out.itemsize - 1
    along = error = clipped = f32(0)
    for i in range(codes.size):
        before, size, code = value_of(codes[i], base_grid), abs(exacts[i]), i32(out[i])
        is_finite = abs(before) < f32(np.inf)
        special = i32(largest_code + has_infinity) if before == before else i32(sign - 1)
        out[i] = code if is_finite else xor32(special, i32(code & sign))
        miss = top - size if (top < size) & (size <= reach) else f32(0)
        along, error = _tallied(along, error, miss, _outward(deltas[i], exacts[i]), units, i)
        beyond = f32(1) if (size > reach) & (is_finite | (not has_infinity)) else f32(0)
        clipped = add_product(clipped, beyond, f32(1))
    return along, error, int(clipped)


@_stage
def _tallied(along: Any, error: Any, miss: Any, delta: Any, units: Any, i: int) -> Any:
    if units is not None:
        miss, delta = miss * units[i], delta * units[i]
    return add_product(along, miss, delta), add_product(error, miss, miss)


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
    nothing = np.zeros(CHUNK, np.float32)
    sums, nudges, rescaled = _chunk_of_floats(), _chunk_of_floats(), _chunk_of_floats()
    along = squared = error = 0.0
    clipped = 0
    for start in range(CHUNK * chunks[0], base.size, CHUNK * chunks[1]):
        codes, results = base[start : start + CHUNK], out[start:]
        exacts, deltas = sums[: codes.size], update[start:] if update.size else nothing
        units = None if scales is None else scales[start:]
        chunk_squared, peak = _add(codes, base_grid, deltas, units, exacts, rescaled)
        deltas = deltas if scales is None else rescaled
        if dither is not None:
            _nudge(exacts, deltas, grid, f32(gain - 1), f32(dither), i32(counter + start), nudges)
        missed = _encode(exacts, deltas, units, None if dither is None else nudges, grid, results)
        along, squared, error = along + missed[0], squared + chunk_squared, error + missed[1]
        if peak > reinterpret(f32(grid[2])):
            rest = _mend(codes, base_grid, exacts, deltas, units, grid, results)
            along, error, clipped = along + rest[0], error + rest[1], clipped + rest[2]
    return along, squared, error, clipped
