"""The steps of TIES and DARE as operations on flat arrays, for devices other than the CPU."""

from __future__ import annotations

from ..adapters.update import Array


def count_digits(bits: Array, high: int, counts: Array) -> None:
    """Count float32 magnitudes by their high 16 bits, if `high` is -1, or else those that
    have these high bits by their low ones."""
    magnitudes = bits & 0x7FFFFFFF
    digits = magnitudes >> 16 if high < 0 else magnitudes[magnitudes >> 16 == high] & 0xFFFF
    counts += digits.bincount(minlength=len(counts))


def trim_and_add(part: Array, floor: Array, gain: Array, total: Array) -> None:
    """Zero the values below the floor, scale the others, and add them to the total."""
    part *= abs(part) >= floor
    part *= gain
    total += part


def add_agreeing(part: Array, weight: Array, majority: Array, total: Array, votes: Array) -> None:
    """Where a value has the majority's sign, add it to the total and its weight to the votes."""
    agrees = (part != 0) & ((part > 0) == (majority >= 0))
    total += part * agrees
    votes += agrees * weight
