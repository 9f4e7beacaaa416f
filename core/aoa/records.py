"""What a forward run notes down, so that a reverse run need not guess."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from zlib import crc32

from ..geometry import Shape
from .syntax import Program, Statement

_MANY = 64


class Records:
    """Keys name a statement by its two sides, so that they outlive edits to other lines.

    What all runs of a statement have in common is kept once.
    """

    def __init__(self, program: Program, known: Mapping[str, Shape]) -> None:
        self._statements = program.statements
        self._known = known
        self._noted: dict[str, dict[int, dict[str, Shape]]] = {}

    def note(self, index: int, topic: str, name: str, value: Shape) -> None:
        self._noted.setdefault(topic, {}).setdefault(index, {})[name] = value

    def recall(self, index: int, topic: str, name: str) -> Shape | None:
        if not self._known:
            return None
        key = f"{topic} of {self._titles[index]}"
        for candidate in (f"{key} at {name}", key, f"{topic} of {self._fingerprint}"):
            if candidate in self._known:
                return tuple(self._known[candidate])
        return None

    def summary(self) -> dict[str, Shape]:
        summary = {}
        for topic, statements in self._noted.items():
            usual = {index: _commonest(noted.values()) for index, noted in statements.items()}
            # An unrolled program says the same thing thousands of times.
            common = _commonest(usual.values()) if len(usual) > _MANY else _unneeded(topic)
            if common != _unneeded(topic):
                summary[f"{topic} of {self._fingerprint}"] = common
            for index, noted in statements.items():
                if usual[index] != common:
                    summary[f"{topic} of {self._titles[index]}"] = usual[index]
                for name, value in noted.items():
                    if value != usual[index]:
                        summary[f"{topic} of {self._titles[index]} at {name}"] = value
        return summary

    @cached_property
    def _fingerprint(self) -> str:
        return f"program {crc32(ascii(self._titles).encode()):08x}"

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


def _commonest(values: Collection[Shape]) -> Shape:
    return Counter(values).most_common(1)[0][0] if len(values) > 1 else next(iter(values))


def _unneeded(topic: str) -> Shape | None:
    """An empty note says nothing, except that of a shape, which is a scalar's."""
    return None if topic == "shape" else ()
