"""Bounds that stop a runaway program. Real models stay far below each."""

from __future__ import annotations

from ..errors import RefusalError

MAX_PROGRAM_CHARACTERS = 32_000_000
MAX_STATEMENTS = 250_000
MAX_COMMAS = 1_000_000
MAX_NAME_LENGTH = 1024
MAX_PARTS = 65_536
MAX_AXES = 16
MAX_CASTS = 16
MAX_ELEMENTS = 2**40
MAX_NAMES = 200_000
MAX_PIECES = 500_000
MAX_COMPARISONS = 20_000_000
MAX_COMBINATIONS = 200_000


class Budget:
    """A limit on the total of some work, charged before the work is done."""

    def __init__(self, limit: int, unit: str) -> None:
        self.left = self._limit = limit
        self._unit = unit

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise RefusalError(
                f"the program needs more than {self._limit:,} {self._unit}",
                remedy="Narrow its ranges and patterns.",
            )
