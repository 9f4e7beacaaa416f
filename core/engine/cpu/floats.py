"""Kernels that decode, add and round narrow floats in one pass.

Narrow values are held as their unsigned codes. A grid arrives as plain numbers, so that one
compiled kernel serves every type of the same width.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload

from ..rounding import CHUNK, RUN
from .nudges import aim, neighbour, run_size
from .vectors import (
    aligned,
    bits_of,
    fma,
    from_bits,
    inlined,
    least,
    load,
    most,
    packed,
    prefetch,
    rint,
    store,
    to_int,
    total,
    where,
    zeros,
)

_SIGN, _EXPONENT = -0x80000000, 0x7F800000


def load_values(codes: np.ndarray, start: int, grid: Any) -> Any:
    """The float32 values that a run of codes stands for; a float32 stands for itself."""
    raise NotImplementedError("only compiled code calls this")


@overload(load_values, jit_options={"forceinline": True})
def _load_values(codes: Any, start: Any, grid: Any) -> Any:
    def keep(codes: Any, start: Any, grid: Any) -> Any:
        return load(codes, start)

    if codes.dtype == types.float32:
        return keep
    sign_bit = codes.dtype.bitwidth - 1

    def decode(codes: Any, start: Any, grid: Any) -> Any:
        mantissa, min_exponent, _, largest_code, _ = grid
        code, shift = load(codes, start), 23 - mantissa
        if sign_bit == 15 and mantissa == 7:
            return from_bits(code << 16)
        size = code << shift & (1 << sign_bit) - 1 << shift
        # Read as if it were normal, a subnormal lies halfway from itself to the least normal value.
        normal = from_bits(size + (min_exponent + 126 << 23))
        bits = bits_of(least(fma(normal, 2, -_powers_of_two(min_exponent)), normal))
        bits = where(size > largest_code << shift, bits | _EXPONENT, bits)
        return from_bits(bits | code & _SIGN)

    return decode


@inlined
def load_update(update: Any, start: int) -> Any:
    return zeros() if update is None else load(update, start)


@inlined
def _powers_of_two(exponent: int) -> Any:
    return from_bits(bits_of(zeros()) + (exponent + 127 << 23))


@inlined
def _binade(values: Any, grid: Any) -> Any:
    """The bits of the power of two that sets the grid's step at each value."""
    return most(bits_of(values) & _EXPONENT, grid[1] + 127 << 23)


@inlined
def step_at(values: Any, grid: Any) -> Any:
    return from_bits(_binade(values, grid)) * _powers_of_two(-grid[0])


@inlined
def in_steps(amounts: Any, values: Any, grid: Any) -> Any:
    """amounts ÷ step_at(values), in two factors: one over bf16's least step is beyond float32."""
    return amounts * from_bits(_EXPONENT - _binade(values, grid)) * _powers_of_two(grid[0] - 1)


@inlined
def _plus(before: Any, delta: Any) -> Any:
    return before - (0 - delta)  # unlike an addition, this leaves -0 alone where there is no update


@inlined
def _outward(delta: Any, exact: Any) -> Any:
    """How far the update takes a value away from zero."""
    return from_bits(bits_of(delta) ^ bits_of(exact) & _SIGN)


@inlined
def _in_units(values: Any, scales: Any, start: int) -> Any:
    if scales is None:
        return values
    units = load(scales, start)
    return values / where(units != 0, units, 1)


@inlined
def _from_units(values: Any, scales: Any, start: int) -> Any:
    return values if scales is None else values * load(scales, start)


@njit(nogil=True, cache=True)
def decode(codes: np.ndarray, grid: Any, out: np.ndarray) -> None:
    for at in range(0, codes.size, RUN):
        store(out, at, load_values(codes, at, grid))


@njit(nogil=True, cache=True)
def add_wide(base: np.ndarray, grid: Any, update: np.ndarray, out: np.ndarray) -> Any:
    """out = base + update in float32. Returns the fields of a `Tally`."""
    along = squared = error = 0.0
    for start in range(0, base.size, CHUNK):
        alongs = squares = errors = zeros()
        for at in range(start, min(start + CHUNK, base.size), RUN):
            before, delta = load_values(base, at, grid), load(update, at)
            after = _plus(before, delta)
            store(out, at, after)
            miss = where(abs(before) < np.inf, (after - before) - delta, 0)
            alongs, squares = fma(miss, delta, alongs), fma(delta, delta, squares)
            errors = fma(miss, miss, errors)
        along, squared, error = (
            along + total(alongs),
            squared + total(squares),
            error + total(errors),
        )
    return along, squared, error, 0


@inlined
def _mend(base: Any, base_grid: Any, exact: Any, at: int, grid: Any, out: Any) -> Any:
    """Put back a run's NaN and infinity. Returns how far below its exact size each value was held
    without being clipped, and which were."""
    _, _, largest, largest_code, has_infinity = grid
    before, size, code = load_values(base, at, base_grid), abs(exact), load(out, at)
    sign, is_finite = 1 << 8 * out.itemsize - 1, abs(before) < np.inf
    special = where(before != before, code | sign - 1, code & sign | largest_code + has_infinity)
    store(out, at, where(is_finite, code, special))
    reach = fma(step_at(zeros() + largest, grid), 0.5, largest)
    is_beyond = size > reach
    counted = is_beyond & is_finite if has_infinity else is_beyond
    return where(size <= reach, least(largest - size, 0), 0), counted


@njit(nogil=True, cache=True, error_model="numpy")
def add_and_round(
    base: np.ndarray,
    base_grid: Any,
    update: np.ndarray | None,
    out: np.ndarray,
    grid: Any,
    gain: float,
    dither: float | None,
    ease: float,
    counter: int,
    chunks: tuple[int, int],
    scales: np.ndarray | None,
) -> Any:
    """Round base + update onto `grid` as `rounding.Pass` describes. Returns a `Tally`'s fields.

    No `update` is a plain cast. A `dither` of None compiles to a shorter loop. With `scales`,
    each element's grid is multiplied by its scale.
    """
    exacts, moves, sizes = aligned(CHUNK), aligned(CHUNK), aligned(CHUNK // RUN)
    top, lowest, stride = zeros() + grid[2], _binade(zeros(), grid), CHUNK * chunks[1]
    along = squared = error = 0.0
    clipped = 0
    # Each chunk takes two short loops, so that the second need not wait for a run's sums.
    for start in range(CHUNK * chunks[0], base.size, stride):
        runs = range(start, min(start + CHUNK, base.size), RUN)
        peak, squares = bits_of(zeros()), zeros()
        for at in runs:
            delta = load_update(update, at)
            before = _in_units(load_values(base, at, base_grid), scales, at)
            move = _in_units(delta, scales, at)
            exact = _plus(before, move)
            store(exacts, at - start, exact)
            if scales is not None:
                store(moves, at - start, move)
            peak, squares = most(peak, bits_of(abs(exact))), fma(delta, delta, squares)
            if dither is not None and ease:
                spread = total(abs(_from_units(delta, scales, at)) * step_at(exact, grid))
                sizes[(at - start) // RUN] = run_size(total(delta * delta), spread)
        squared += total(squares)
        alongs = errors = zeros()
        for at in runs:
            prefetch(base, at + stride)
            if update is not None:
                prefetch(update, at + stride)
            exact = load(exacts, at - start)
            delta = _outward(load_update(update, at), exact)
            held = least(abs(exact), top)
            place = in_steps(held, held, grid)
            if dither is None:
                chosen = rint(place)
            else:
                move = delta if scales is None else _outward(load(moves, at - start), exact)
                move = in_steps(move, held, grid)
                size, lean = sizes[(at - start) // RUN], (gain, dither, ease)
                chosen = neighbour(place, aim(place, move, size, lean, counter + at))
            code = (_binade(held, grid) - lowest >> 23 - grid[0]) + to_int(chosen)
            store(out, at, code | (bits_of(exact) & _SIGN) >> 32 - 8 * out.itemsize)
            miss = _from_units(fma(chosen, step_at(held, grid), -held), scales, at)
            alongs, errors = fma(miss, delta, alongs), fma(miss, miss, errors)
        for at in runs if packed(peak > bits_of(top)) else range(0, 0, RUN):
            exact = load(exacts, at - start)
            delta = _outward(load_update(update, at), exact)
            miss, counted = _mend(base, base_grid, exact, at, grid, out)
            miss = _from_units(miss, scales, at)
            alongs, errors = fma(miss, delta, alongs), fma(miss, miss, errors)
            clipped += int(total(where(counted, zeros() + 1, 0)))
        along, error = along + total(alongs), error + total(errors)
    return along, squared, error, clipped
