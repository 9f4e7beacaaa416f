"""Earlier and later recipes. One drag, or one burst of typing, is one step."""

from __future__ import annotations

from collections import deque
from dataclasses import fields
from time import monotonic
from typing import Any

from ....core.plan.recipe import Recipe
from .uses import uses_of

_MOST_STEPS = 500
_PAUSE_SECONDS = 1.0
_GRADUAL = {"strength", "component_strengths", "block_weights", "order"}
_GRADUAL |= {"aoa", "output", "seed", "merge"}

Gesture = frozenset[tuple[object, str]]
"""The fields that an edit changes, each with its LoRA if it has one."""


class History:
    def __init__(self) -> None:
        self.past: deque[Recipe] = deque(maxlen=_MOST_STEPS)
        self.future: list[Recipe] = []
        self._gesture: Gesture = frozenset()
        self._until = 0.0

    def record(self, before: Recipe, after: Recipe) -> bool:
        """Whether the edit goes on from the one before, as in a drag."""
        if not (gesture := _gesture(before, after)):
            return False
        continues = gesture == self._gesture and monotonic() < self._until
        continues &= all(name in _GRADUAL for _, name in gesture)
        if not continues:
            self.past.append(before)
        self.future.clear()
        self._gesture, self._until = gesture, monotonic() + _PAUSE_SECONDS
        return continues

    def undo(self, current: Recipe) -> Recipe:
        self._until = 0.0
        self.future.append(current)
        return self.past.pop()

    def redo(self, current: Recipe) -> Recipe:
        self._until = 0.0
        self.past.append(current)
        return self.future.pop()


def _gesture(before: Recipe, after: Recipe) -> Gesture:
    names = _differing(before, after)
    old, new = uses_of(before), uses_of(after)
    if names != ["loras"] or old.keys() != new.keys():
        return frozenset((None, name) for name in names)
    edits = frozenset((use, name) for use in old for name in _differing(old[use], new[use]))
    return edits or frozenset({(None, "order")})


def _differing(before: Any, after: Any) -> list[str]:
    names = (each.name for each in fields(before))
    return [name for name in names if getattr(before, name) != getattr(after, name)]
