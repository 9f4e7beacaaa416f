"""What a forward run notes down, so that a reverse run need not guess."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from ..geometry import Shape
from .syntax import Program, Statement

Topic = tuple[int, str]
"""A statement's index, and what about it is noted."""


class Records:
    """Keys name a statement by its two sides, so that they outlive edits to other lines.

    What all runs of a statement have in common is kept once.
    """

    def __init__(self, program: Program, known: Mapping[str, Shape]) -> None:
        self._statements = program.statements
        self._known = known
        self._noted: dict[Topic, dict[str, Shape]] = {}

    def note(self, index: int, topic: str, name: str, value: Shape) -> None:
        self._noted.setdefault((index, topic), {})[name] = value

    def recall(self, index: int, topic: str, name: str) -> Shape | None:
        if not self._known:
            return None
        key = f"{topic} of {self._titles[index]}"
        found = self._known.get(f"{key} at {name}", self._known.get(key))
        return None if found is None else tuple(found)

    def summary(self) -> dict[str, Shape]:
        summary = {}
        for (index, topic), noted in self._noted.items():
            key = f"{topic} of {self._titles[index]}"
            values = list(noted.values())
            usual = summary[key] = values[len(values) // 2]
            for name, value in noted.items():
                if value != usual:
                    summary[f"{key} at {name}"] = value
        return summary

    @cached_property
    def _titles(self) -> list[str]:
        seen: Counter[str] = Counter()
        titles = []
        for title in map(_title, self._statements):
            seen[title] += 1
            titles.append(title if seen[title] == 1 else f"{title} #{seen[title]}")
        return titles


def _title(statement: Statement) -> str:
    left = ", ".join([name.text for name in statement.left])
    return f"{left} -> {', '.join([name.text for name in statement.right])}"
