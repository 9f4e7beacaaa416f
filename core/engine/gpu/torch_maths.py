"""The kernels' maths in plain torch, for Windows, Apple GPUs and older cards.

It needs no fp8 or float64 support from the device.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

from ...dtypes import GRIDS, DType
from ..lane import Codes
from ..noise import GROUP, GROUP_BITS, PLACE_FACTORS, hashed
from ..rounding import RUN, TAPER_FLOOR, TIE_DITHER, Pass

STRETCH = 1 << 20
"""A pass holds a dozen temporaries of this many elements."""
_EXPONENT = 0x7F800000


@cache
def _fp8_values(dtype: DType, device: torch.device) -> torch.Tensor:
    codes = torch.arange(256, dtype=torch.uint8)
    return codes.view(getattr(torch, dtype.torch_name)).float().to(device)


def values_of(codes: Codes) -> torch.Tensor:
    """In some floating-point type that the device has."""
    if codes.dtype.bits == 8:
        return _fp8_values(codes.dtype, codes.array.device)[codes.array.int()]
    return codes.array.view(getattr(torch, codes.dtype.torch_name))


def programs(update: object, count: int) -> int:
    return -(-count // STRETCH)


def launch(
    base: Codes,
    update: torch.Tensor | None,
    out: Codes,
    each: Pass,
    counter: int,
    sums: torch.Tensor,
    careful: bool,
) -> None:
    """One pass, which writes four sums for each stretch. It is always careful."""
    for row, start in enumerate(range(0, len(out.array), STRETCH)):
        part = slice(start, start + STRETCH)
        before = values_of(Codes(base.array[part], base.dtype)).float()
        delta = torch.zeros_like(before) if update is None else update[part]
        exact = torch.where(delta != 0, before + delta, before)
        if out.dtype is DType.F32:
            codes, clipped = exact, before.new_zeros(())
            miss = torch.where(before.isfinite(), exact - before - delta, 0)
        else:
            codes, miss, clipped = _round(before, delta, exact, out.dtype, each, counter + start)
        out.array[part] = codes
        tally = ((miss * delta).sum(), delta.square().sum(), miss.square().sum(), clipped)
        sums[row] = torch.stack(tally)


def _round(
    before: torch.Tensor,
    delta: torch.Tensor,
    exact: torch.Tensor,
    dtype: DType,
    each: Pass,
    counter: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    mantissa, min_exponent, largest, largest_code, has_infinity = GRIDS[dtype]
    lowest, sign_bit = (min_exponent + 127) << 23, 1 << (dtype.bits - 1)
    size, negative = exact.abs(), exact.signbit()
    held = size.nan_to_num(largest).clamp_(max=largest)
    binade = (held.view(torch.int32) & _EXPONENT).clamp_(min=lowest)
    inverse = (_EXPONENT - binade).view(torch.float32)
    steps = held * inverse * 2 ** (mantissa - 1)
    chosen, step = steps.round(), binade.view(torch.float32) * 2.0**-mantissa
    if each.dither:
        outward = torch.where(negative, -delta, delta) * inverse * 2 ** (mantissa - 1)
        eased = each.ease * _run_sizes(delta, step) if each.ease else step.new_zeros(())
        push = (each.gain - 1) / eased.clamp(min=1)
        nudge = outward * (1 - 2 * outward**2).clamp_(min=TAPER_FLOOR) * push
        dither = (each.dither - eased).clamp_(min=TIE_DITHER)
        nudge += dither * _uniform(counter, len(steps), steps.device)
        nudged = (steps + nudge).round_().clamp_(steps.floor(), steps.ceil())
        chosen = torch.where(delta != 0, nudged, chosen)
    codes = ((binade - lowest) >> (23 - mantissa)) + chosen.int()
    codes = torch.where(before.isinf(), largest_code + has_infinity, codes)
    codes = torch.where(before.isnan(), sign_bit - 1, codes) - negative * sign_bit
    within = size - held <= step / 2
    miss = torch.where(within, chosen * step - size, 0)
    counted = before.isfinite() if has_infinity else ~before.isnan()
    return codes, torch.where(negative, -miss, miss), (~within & counted).sum().float()


def _run_sizes(delta: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    """Each element's x. See `Pass`."""
    squared, spread = (
        torch.nn.functional.pad(terms, (0, -len(terms) % RUN)).view(-1, RUN).sum(1, keepdim=True)
        for terms in (delta.square(), delta.abs() * step)
    )
    return (squared / spread.clamp_(min=1e-37)).expand(-1, RUN).flatten()[: len(delta)]


@cache
def _place_factors(device: torch.device) -> torch.Tensor:
    return torch.tensor(PLACE_FACTORS, device=device)


def _uniform(counter: int, count: int, device: torch.device) -> torch.Tensor:
    """See `noise`."""
    first, place = divmod(counter, GROUP)
    groups = np.arange(first, first + (place + count) // GROUP + 1) & 0xFFFFFFFF >> GROUP_BITS
    hashes = torch.from_numpy(hashed(groups).astype(np.int32)).to(device)
    bits = (hashes[:, None] * _place_factors(device)).view(-1)[place : place + count]
    return bits.float() * 2.0**-32


def as_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
