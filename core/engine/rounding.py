"""Rounding that keeps the update, for any grid and device.

An update smaller than half a step vanishes under round-to-nearest. Calibrated rounding scales the
update by a gain before choosing between the two neighbours of the exact result, and picks the
gain at which the rounded tile has moved as far along the update as it should.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from math import inf, isfinite, sqrt
from typing import NamedTuple

from ..errors import RefusalError

CHUNK = 1024
"""Kernels sum and sample in runs of this many elements."""
HASH_FIRST, HASH_SECOND = 0x7FEB352D, 0x846CA68B
"""Multipliers of the integer hash (Wellons's lowbias32) that every kernel dithers with."""

TAPER_FLOOR = 2.0**-10
TOLERANCE = 0.008
# Equal values would all flip at the same gain, and a narrowed base is full of ties. A sixteenth
# of a step of dither spreads them out and adds 0.2% to the noise.
_TIE_DITHER = 1 / 16
_MAX_GAIN = 2.0**16
_MAX_PASSES = 24
_SAMPLE_EVERY = 17
_SAMPLED_FROM = 8 * _SAMPLE_EVERY * CHUNK


class Pass(NamedTuple):
    """One pass of a kernel over a tile.

    In units of the local grid step, each magnitude becomes round(|base + Δ + (gain − 1)·t| +
    dither·u), held to the two neighbours of base + Δ, where u from -0.5 to 0.5 is a hash of the
    element's counter. t is Δ·(1 ÷ (1 + 16Δ⁴) + TAPER_FLOOR): nearest already keeps an update of a
    step or more, and pushing that too would bias the small weights that meet large activations.
    With no dither, and where Δ is zero, it goes to nearest. With `every` above 1 the pass is only
    a measurement, of one chunk in `every`.
    """

    gain: float = 1.0
    dither: float = 0.0
    every: int = 1


class Tally(NamedTuple):
    """Sums over elements, with Δ the update and e = written − (base + Δ).

    Values beyond the type's range are counted in `clipped` and left out of e.
    """

    error_along: float = 0.0
    update_squared: float = 0.0
    error_squared: float = 0.0
    clipped: int = 0

    def plus(self, other: Tally) -> Tally:
        return Tally(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))  # pyright: ignore[reportArgumentType]

    @property
    def kept(self) -> float:
        """⟨written − base, Δ⟩ ÷ ⟨Δ, Δ⟩."""
        return 1 + self.error_along / self.update_squared if self.update_squared else 1.0

    @property
    def noise(self) -> float:
        """‖e‖ ÷ ‖Δ‖."""
        return sqrt(self.error_squared / self.update_squared) if self.update_squared else 0.0


Kernel = Callable[[Pass], Tally]


def check_update(key: str, tally: Tally) -> Tally:
    if not isfinite(tally.update_squared):
        raise RefusalError(
            f"the update to {key} is too large to compute",
            remedy="Check the strengths, and the LoRA's alpha.",
        )
    return tally


def first_counter(seed: int, tensor: str) -> int:
    """Where a tensor's dither counter starts. Element i uses this plus i, modulo 2³²."""
    return zlib.crc32(f"{seed}:{tensor}".encode())


def round_tile(kernel: Kernel, size: int, rounding: str) -> Tally:
    """Run the passes that `rounding` needs. The last one leaves the tile written."""
    if rounding == "nearest":
        return kernel(Pass())
    if rounding == "stochastic":
        return kernel(Pass(dither=1.0))
    gain, slope = 1.0, None
    if size >= _SAMPLED_FROM and _miss(kernel(Pass(every=_SAMPLE_EVERY))) > 1.5 * TOLERANCE:
        gain, slope, _ = _calibrate(kernel, _SAMPLE_EVERY, gain, slope)
    elif _miss(tally := kernel(Pass())) <= TOLERANCE:
        return tally
    return _calibrate(kernel, 1, gain, slope)[2]


def _miss(tally: Tally) -> float:
    # An update that is not finite cannot be calibrated, and the caller refuses it.
    return abs(tally.kept - 1) if isfinite(tally.kept) else 0.0


def _calibrate(
    kernel: Kernel, every: int, gain: float, slope: float | None
) -> tuple[float, float | None, Tally]:
    """Find the gain at which kept is 1, by secants. Kept never falls as the gain rises."""
    too_low, too_high = -inf, inf
    tried: list[tuple[float, Tally]] = []
    for _ in range(_MAX_PASSES):
        tally = kernel(Pass(gain, _TIE_DITHER, every))
        if tried and tally.kept != tried[-1][1].kept:
            slope = (tally.kept - tried[-1][1].kept) / (gain - tried[-1][0])
        elif tried:
            slope = 0.0
        if _miss(tally) <= TOLERANCE:
            return gain, slope, tally
        tried.append((gain, tally))
        too_low, too_high = (gain, too_high) if tally.kept < 1 else (too_low, gain)
        stride = 8 * max(1.0, abs(gain))
        step = (1 - tally.kept) / (1.0 if slope is None else max(slope, 1e-12))
        gain = max(-_MAX_GAIN, min(_MAX_GAIN, gain + max(-stride, min(stride, step))))
        if not too_low < gain < too_high:
            gain = (too_low + too_high) / 2
        if not too_low < gain < too_high:
            break
    # A small tile may have no such gain. Take the nearest miss, and of those the least noisy.
    gain, best = min(tried, key=lambda trial: (_miss(trial[1]), trial[1].error_squared))
    return gain, None, best if gain == tried[-1][0] else kernel(Pass(gain, _TIE_DITHER, every))
