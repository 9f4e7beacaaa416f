"""Telling apart the entries of a stack, which may list one file more than once."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ....core.plan.recipe import LoraEntry, Recipe


class Repeat(NamedTuple):
    path: Path
    number: int


Use = Path | Repeat
"""A file's first entry goes by its path."""


def uses_of(recipe: Recipe) -> dict[Use, LoraEntry]:
    seen, uses = Counter[Path](), dict[Use, LoraEntry]()
    for entry in recipe.loras:
        seen[path := entry.path] += 1
        uses[path if seen[path] == 1 else Repeat(path, seen[path])] = entry
    return uses


def with_changes(recipe: Recipe, use: Use, **changes: Any) -> tuple[LoraEntry, ...]:
    return tuple(replace(e, **changes) if each == use else e for each, e in uses_of(recipe).items())


def path_of(use: Use) -> Path:
    return use.path if isinstance(use, Repeat) else use


def title_of(use: Use, name: str = "") -> str:
    name = name or path_of(use).stem
    return f"{name} ({use.number})" if isinstance(use, Repeat) else name
