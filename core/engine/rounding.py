"""Rounding that keeps the update, for any grid and device.

An update smaller than half a step vanishes under round-to-nearest, and stochastic rounding keeps it
at the price of noise. Calibrated rounding dithers less than that, which drops the noisiest part of
the update, and scales the rest by the gain at which the tile has moved as far as it should.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, isfinite, sqrt
from operator import add
from typing import NamedTuple

from ..errors import RefusalError

CHUNK = 1024
"""Kernels sum and sample in chunks of this many elements."""
RUN = 64
"""So many neighbours share a dither. See `Pass`."""

TAPER_FLOOR = 2.0**-10
TOLERANCE = 0.008
# Equal values would all flip at the same gain, and a narrowed base is full of ties. A sixteenth
# of a step of dither spreads them out and adds 0.2% to the noise.
TIE_DITHER = 1 / 16
EASE = 0.7
"""The `Pass.ease` of `auto`. More gives less noise and more bias, and models feel both."""
_FAINT_NOISE, _FAINT_DITHER = 10, 0.94
_MAX_GAIN = 2.0**16
_MAX_PASSES = 24
_ALL, _SAMPLE, _EVEN, _ODD = (0, 1), (0, 17), (0, 2), (1, 2)
_SAMPLED_FROM = 8 * _SAMPLE[1] * CHUNK
_MOST_MADE_UP = 0.05
_ROUGH = 0.015


class Pass(NamedTuple):
    """One pass of a kernel over a tile.

    In units of the local grid step, each magnitude becomes round(|base + Δ + p·t| + d·u), held to
    the two neighbours of base + Δ, where u from -0.5 to 0.5 is drawn from the element's counter.
    t is Δ·max(1 − 2Δ², TAPER_FLOOR): nearest already keeps an update of a step or more, and pushing
    that too would bias the small weights that meet large activations.

    With x = ΣΔ² ÷ Σ|Δ|·step over the element's `RUN`, the update's typical size in steps there,
    d = max(TIE_DITHER, dither − ease·x) and p = (gain − 1) ÷ max(1, ease·x). So rows of large and
    of small weights drop the same share of their update, and one gain serves them all.

    With no dither, and where Δ is zero, an element goes to nearest. The pass covers `chunks`: the
    first, and the step to the next.
    """

    gain: float = 1.0
    dither: float = 0.0
    ease: float = 0.0
    chunks: tuple[int, int] = _ALL


class Tally(NamedTuple):
    """Sums over elements, with Δ the update and e = written − (base + Δ).

    Values beyond the type's range are counted in `clipped` and left out of e.
    """

    error_along: float = 0.0
    update_squared: float = 0.0
    error_squared: float = 0.0
    clipped: int = 0

    def plus(self, other: Tally) -> Tally:
        return Tally._make(map(add, self, other))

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


def round_tile(kernel: Kernel, size: int | None, rounding: str, ease: float = EASE) -> Tally:
    """Run the passes that `rounding` needs, and leave the tile written.

    `size` is None for a kernel that makes only whole passes.
    """
    if rounding == "nearest":
        return kernel(Pass())
    if rounding == "stochastic":
        return kernel(Pass(dither=1.0))
    nearest = kernel(Pass(chunks=_SAMPLE)) if _is_sampled(size) else None
    if nearest is None or _miss(nearest) <= 1.5 * TOLERANCE:
        nearest = kernel(Pass())
        if _miss(nearest) <= TOLERANCE:
            return nearest
        return _calibrate(kernel, _pass_after(nearest, kernel, _ALL, ease), None)[2]

    # A sample's gain misses by a percent or two. Rather than round everything again, round half
    # the chunks with it and let the other half make up for them.
    whole, slope = _rough(nearest, kernel, _SAMPLE, ease)
    even = kernel(whole._replace(chunks=_EVEN))
    gain, slope = whole.gain, slope or 1.0
    step = _step(gain, even, slope)
    if _miss(even) <= _MOST_MADE_UP:
        odd = whole._replace(gain=gain + 2 * step, chunks=_ODD)
        tally = _calibrate(lambda each: even.plus(kernel(each)), odd, slope / 2)[2]
        # Odd chunks that hold little of the update would have been bent out of shape.
        if _miss(tally) <= TOLERANCE and tally.update_squared >= 1.5 * even.update_squared:
            return tally
    return _calibrate(kernel, whole._replace(gain=gain + step), slope)[2]


def rough_pass(kernel: Kernel, size: int, ease: float) -> tuple[Pass, Tally]:
    """A pass that would keep the update to within a few percent, and about what nearest would do.

    The tile is left unfinished.
    """
    chunks = _SAMPLE if _is_sampled(size) else _ALL
    nearest = kernel(Pass(chunks=chunks))
    return _rough(nearest, kernel, chunks, ease)[0], nearest


def _rough(
    nearest: Tally, kernel: Kernel, chunks: tuple[int, int], ease: float
) -> tuple[Pass, float | None]:
    """A whole pass with the gain that suits these chunks, and how kept changes with that gain."""
    whole = _pass_after(nearest, kernel, chunks, ease)
    gain, slope, _ = _calibrate(kernel, whole._replace(chunks=chunks), None, _ROUGH)
    return whole._replace(gain=gain), slope


def _is_sampled(size: int | None) -> bool:
    return size is not None and size >= _SAMPLED_FROM


def _pass_after(nearest: Tally, kernel: Kernel, chunks: tuple[int, int], ease: float) -> Pass:
    """The dither to calibrate with, given what nearest did on these chunks."""
    # Noise above 1 means that the base is being narrowed, which brings a dither of its own.
    if nearest.kept >= 1 or nearest.noise > 1.001:
        return Pass(dither=TIE_DITHER)
    if nearest.kept < 0.03:
        # A faint update would ride on so few large jumps that no gain gives its size.
        drawn = kernel(Pass(dither=1.0, chunks=chunks))
        if drawn.noise > _FAINT_NOISE or drawn.kept < 0.5:
            return Pass(dither=_FAINT_DITHER, ease=ease)
    return Pass(dither=1.0, ease=ease)


def _step(gain: float, tally: Tally, slope: float | None) -> float:
    """How far the gain has to move, within reason."""
    stride = 8 * max(1.0, abs(gain))
    return max(
        -stride, min(stride, (1 - tally.kept) / (1.0 if slope is None else max(slope, 1e-12)))
    )


def _miss(tally: Tally) -> float:
    # An update that is not finite cannot be calibrated, and the caller refuses it.
    return abs(tally.kept - 1) if isfinite(tally.kept) else 0.0


def _calibrate(
    kernel: Kernel, first: Pass, slope: float | None, tolerance: float = TOLERANCE
) -> tuple[float, float | None, Tally]:
    """Find the gain at which kept is 1, by secants. Kept never falls as the gain rises."""
    gain, too_low, too_high = first.gain, -inf, inf
    tried: list[tuple[float, Tally]] = []
    for _ in range(_MAX_PASSES):
        tally = kernel(first._replace(gain=gain))
        if tried and tally.kept != tried[-1][1].kept:
            slope = (tally.kept - tried[-1][1].kept) / (gain - tried[-1][0])
        elif tried:
            slope = 0.0
        if _miss(tally) <= tolerance:
            return gain, slope, tally
        tried.append((gain, tally))
        too_low, too_high = (gain, too_high) if tally.kept < 1 else (too_low, gain)
        gain = max(-_MAX_GAIN, min(_MAX_GAIN, gain + _step(gain, tally, slope)))
        if not too_low < gain < too_high:
            gain = (too_low + too_high) / 2
        if not too_low < gain < too_high:
            break
    # A small tile may have no such gain. Take the nearest miss, and of those the least noisy.
    gain, best = min(tried, key=lambda trial: (_miss(trial[1]), trial[1].error_squared))
    return gain, None, best if gain == tried[-1][0] else kernel(first._replace(gain=gain))
