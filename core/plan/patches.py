"""A stack of matched adapters as patches for the engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

from ..adapters import COMPONENT_TITLES
from ..adapters.update import Operation
from ..errors import RefusalError
from ..families import Model
from ..families.component import TEXT_ENCODERS
from ..geometry import Mosaic
from .match import Match
from .patches_edits import Active, edit_model
from .recipe import LoraEntry


@dataclass(frozen=True, slots=True)
class Patch:
    """Adds `strength` × the operation's delta to `frame`, the adapter's own view of a weight.

    `lora` is its index in the stack, `name` its layer's name there and `role` its component.
    """

    operation: Operation
    frame: Mosaic
    strength: float
    lora: int
    name: str
    role: str


@dataclass(frozen=True, slots=True)
class Attached:
    """`model` has the shapes that the frames refer to. `notes` tell how it was changed."""

    model: Model
    patches: tuple[Patch, ...]
    notes: tuple[str, ...]


def attach(model: Model, stack: Sequence[tuple[LoraEntry, Match]]) -> Attached:
    """Raises the first refusal. Entries that are turned off are passed over."""
    active: list[Active] = []
    for index, (entry, match) in enumerate(stack):
        if not entry.enabled:
            continue
        if refusal := match.refusal(entry):
            raise refusal
        strengths = _strengths(entry)
        placements = [each for each in match.placements if strengths[each.role]]
        active.append(Active(index, match, strengths, placements))
    model, notes = edit_model(model, active)
    patches = [
        Patch(each.change.operation, each.frame, strengths[each.role], index, each.name, each.role)
        for index, _, strengths, placements in active
        for each in placements
    ]
    return Attached(model, tuple(patches), notes)


def _strengths(entry: LoraEntry) -> dict[str, float]:
    """By role. "text" stands for every text encoder that has no strength of its own."""
    given = entry.component_strengths
    if unknown := given.keys() - COMPONENT_TITLES.keys():
        raise RefusalError(
            f"there is no component called {min(unknown)!r}",
            file=entry.path,
            remedy=f"Use one of {', '.join(COMPONENT_TITLES)}.",
        )
    for strength in (entry.strength, *given.values()):
        if not isfinite(strength):
            raise RefusalError(f"a strength of {strength} is not a usable number", file=entry.path)
    text = dict.fromkeys(TEXT_ENCODERS, given.get("text", entry.strength))
    return dict.fromkeys(COMPONENT_TITLES, entry.strength) | text | dict(given)
