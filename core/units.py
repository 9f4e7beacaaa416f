"""Sizes as people read and write them."""

from __future__ import annotations

import re

from .errors import RefusalError

_PREFIXES = "KMGT"


def format_size(size: float) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        value = size / 1000**power
        if value >= 0.9995:
            return f"{value:.{0 if value >= 99.95 else 1}f} {_PREFIXES[power - 1]}B"
    return f"{size:.0f} B"


def parse_size(text: str) -> int:
    """Bytes in "256MB", "1.5 GiB" or "5g". Units without the i count in thousands."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([KMGT])(I)?)?B?", text.strip().upper())
    if not found or not float(found[1]):
        raise RefusalError(f"{text!r} is not a size", remedy="Write it like 256MB or 5GB.")
    power = _PREFIXES.index(found[2]) + 1 if found[2] else 0
    return max(1, round(float(found[1]) * (1024 if found[3] else 1000) ** power))


def as_size(size: int | str | None) -> int | None:
    return parse_size(size) if isinstance(size, str) else size


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
