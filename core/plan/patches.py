"""A stack of matched adapters as patches for the engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..adapters import COMPONENT_TITLES
from ..adapters.update import Operation
from ..errors import RefusalError, naming_file
from ..families import Model
from ..families.component import TEXT_ENCODERS
from ..geometry import Mosaic
from .blocks import blocks_of
from .match import Match, Placement
from .patches_edits import Active, edit_model
from .recipe import LoraEntry


class Patch(NamedTuple):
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
    notes: list[str] = []
    for index, (entry, match) in enumerate(stack):
        if not entry.enabled:
            continue
        if refusal := match.refusal(entry):
            raise refusal
        strengths = role_strengths(entry)
        placements = [each for each in match.placements if strengths[each.role]]
        if entry.block_weights:
            weights = _weights(model, entry, match, placements)
            placements = [
                each for each, own in zip(placements, weights, strict=True) if any(own.values())
            ]
            if not placements:
                notes.append(f"{match.adapter.name}: its block weights leave none of it.")
        active.append(Active(index, match, strengths, placements))
    model, edits = edit_model(model, active)
    patches = []
    for index, match, strengths, placements in active:
        entry = stack[index][0]
        block_weights = _weights(model, entry, match, placements)
        for each, weights in zip(placements, block_weights, strict=True):
            operation, strength = each.change.operation, strengths[each.role]
            parts = _by_weight(each, weights, entry) if weights else [(each.frame, 1.0)]
            for frame, weight in parts:
                patches.append(
                    Patch(operation, frame, strength * weight, index, each.name, each.role)
                )
    return Attached(model, tuple(patches), (*notes, *edits))


def _weights(
    model: Model, entry: LoraEntry, match: Match, placements: Sequence[Placement]
) -> list[Mapping[str, float]]:
    """Each placement's block weights, by the tensors that it lies in."""
    if not entry.block_weights:
        return [{}] * len(placements)
    blocks = blocks_of(model)
    keys = [key for each in placements for key in each.frame.sources if key in blocks.sites]
    with naming_file(entry.path):
        known = dict(zip(keys, blocks.multipliers(entry.block_weights, keys), strict=True))
    # A change that the embedding and its tied head share must stay the same in both.
    tie = match.vocabulary and match.vocabulary.embedding
    return [
        {
            key: known.get(tie if each.change.shared and tie else key, 1.0)
            for key in each.frame.sources
        }
        for each in placements
    ]


def _by_weight(
    placement: Placement, weights: Mapping[str, float], entry: LoraEntry
) -> Iterator[tuple[Mosaic, float]]:
    """Its frame, in parts if it spans tensors whose block weights differ."""
    frame, distinct = placement.frame, dict.fromkeys(weights.values())
    if len(distinct) == 1:
        yield frame, next(iter(distinct))
        return
    if placement.change.operation.reads_weight:
        raise RefusalError(
            f"{placement.name} changes {' and '.join(weights)} as one, so their block weights "
            "cannot differ",
            file=entry.path,
            remedy="Give them the same weight.",
        )
    for weight in filter(None, distinct):
        pieces = tuple(piece for piece in frame.pieces if weights[piece.source] == weight)
        yield frame._replace(pieces=pieces), weight


def role_strengths(entry: LoraEntry) -> dict[str, float]:
    """By role. "text" stands for every text encoder that has no strength of its own."""
    given = entry.component_strengths
    if unknown := given.keys() - COMPONENT_TITLES.keys():
        raise RefusalError(
            f"there is no component called {min(unknown)!r}",
            file=entry.path,
            remedy=f"Use one of {', '.join(COMPONENT_TITLES)}.",
        )
    entry.check_strengths()
    text = dict.fromkeys(TEXT_ENCODERS, given.get("text", entry.strength))
    return dict.fromkeys(COMPONENT_TITLES, entry.strength) | text | dict(given)
