"""The choice between a value's two neighbours that `rounding.Pass` describes, for every grid."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..noise import GROUP, GROUP_BITS, PLACE_FACTORS, hashed
from ..rounding import TAPER_FLOOR, TIE_DITHER
from .vectors import (
    ceil,
    f32,
    floor,
    fma,
    inlined,
    lane_numbers,
    least,
    load,
    most,
    rint,
    to_float,
    where,
)

_hashed = inlined(hashed)
_TWO_GROUPS = np.tile(PLACE_FACTORS, 2)


@inlined
def random_bits(counter: int) -> Any:
    """Those of a run, which is as long as a group and may lie in two. See `noise`."""
    place = counter & GROUP - 1
    factors = load(_TWO_GROUPS, place)
    bits = factors * _hashed((counter & 0xFFFFFFFF) >> GROUP_BITS)
    if place:
        later = factors * _hashed((counter + GROUP & 0xFFFFFFFF) >> GROUP_BITS)
        bits = where(lane_numbers() < GROUP - place, bits, later)
    return bits


@inlined
def run_size(squared: Any, spread: Any) -> Any:
    """The x of `Pass`, from a run's sums of Δ² and of |Δ|·step."""
    return squared / max(spread, f32(1e-37))


@inlined
def aim(place: Any, move: Any, size: Any, lean: tuple[float, float, float], counter: int) -> Any:
    """Where a run's elements round from. `place` and `move` are base + Δ and Δ, in steps, and
    `lean` is the gain, dither and ease."""
    eased = f32(lean[2]) * size
    push = f32(lean[0] - 1) / max(f32(1), eased)
    dither = max(f32(TIE_DITHER), f32(lean[1]) - eased)
    noise = to_float(random_bits(counter))
    pushed = fma(move * push, most(fma(move * move, -2, 1), TAPER_FLOOR), place)
    return where(move != 0, fma(noise, dither * f32(2.0**-32), pushed), place)


@inlined
def neighbour(place: Any, target: Any) -> Any:
    """The whole number on either side of `place` that is nearer to `target`."""
    return least(most(rint(target), floor(place)), ceil(place))
