"""Faults in a program, with their place in its text."""

from __future__ import annotations

from collections.abc import Iterable
from heapq import nlargest

from ..errors import RefusalError


class AoaError(RefusalError):
    """A refusal at `length` characters from `line` and `column`, both counted from 1."""

    def __init__(
        self, problem: str, *, line: int, column: int, length: int, remedy: str = ""
    ) -> None:
        super().__init__(problem, remedy=remedy)
        self.line, self.column, self.length = line, column, length

    def __str__(self) -> str:
        place = f"line {self.line}, column {self.column}: {self.problem}"
        subject = f"{self.file}, " if self.file else ""
        return subject + str(RefusalError(place, remedy=self.remedy))


class TokenError(RefusalError):
    """A fault at one of a line's tokens, raised by code that does not know the line."""

    def __init__(self, problem: str, token: int, remedy: str = "") -> None:
        super().__init__(problem, remedy=remedy)
        self.token = token


def nearest(name: str, keys: Iterable[str]) -> str | None:
    from difflib import SequenceMatcher

    # Comparing characters is slow, so only the keys that share the most words get that far.
    words = set(name.split("."))
    likely = nlargest(
        200,
        keys,
        key=lambda key: (len(words.intersection(key.split("."))), -abs(len(key) - len(name))),
    )
    return max(likely, key=lambda key: SequenceMatcher(None, key, name).ratio(), default=None)
