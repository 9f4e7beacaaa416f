"""What a LoRA's card says."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ....core.adapters import COMPONENT_TITLES
from ....core.errors import RefusalError
from ....core.families.component import TEXT_ENCODERS
from ....core.plan.match import Match
from ....core.plan.recipe import LoraEntry
from ....core.units import counted
from .inputs import OpenLora
from .wording import (
    Action,
    Message,
    Tone,
    in_window_terms,
    joined,
    rank_text,
    refusal_message,
    strength_text,
)

TEXT = "text"


@dataclass(frozen=True, slots=True)
class LoraCard:
    """`has_text_part` says that a strength for text encoders alone would make a difference."""

    title: str
    status: str
    tone: Tone = "muted"
    summary: str = ""
    triggers: tuple[str, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()
    messages: tuple[Message, ...] = ()
    has_text_part: bool = False


def describe_lora(entry: LoraEntry, lora: OpenLora | RefusalError | None) -> LoraCard:
    if lora is None:
        return LoraCard(entry.path.stem, "Reading…")
    if isinstance(lora, RefusalError):
        message = refusal_message(lora, named=False)
        return LoraCard(entry.path.stem, "Cannot be read", "error", messages=(message,))
    adapter, match = lora.adapter, lora.match
    tone: Tone = "muted"
    if not entry.enabled:
        status = "Off"
    elif match is None:
        status = counted(len(adapter.layers), "layer")
    else:
        status = f"{match.placed_count:,}/{match.layer_count:,} layers"
        tone = "error" if match.refusal(entry) else "warning" if match.unplaced else "good"
    ranks = adapter.ranks
    facts = {
        "Family": lora.family or "Unknown",
        "Dialect": adapter.dialect,
        "Kind": ", ".join(adapter.kinds),
        "Rank": ", ".join(map(str, ranks)),
        "Components": ", ".join(COMPONENT_TITLES.get(role, role) for role in adapter.components),
    }
    facts |= {label: text for label, text in adapter.training.items() if label not in facts}
    parts = {each.role in TEXT_ENCODERS for each in match.placements} if match else set()
    return LoraCard(
        adapter.name,
        status,
        tone,
        joined(" + ".join(adapter.kinds[:2]), rank_text(ranks), lora.family),
        adapter.trigger_words,
        tuple((label, text) for label, text in facts.items() if text),
        (*_messages(entry, match), *_fused_before(lora)) if match and entry.enabled else (),
        has_text_part=len(parts) == 2,
    )


def _fused_before(lora: OpenLora) -> Iterator[Message]:
    if lora.baked:
        strengths = " and ".join(strength_text(each.strength) for each in lora.baked)
        text = f"Already fused in at {strengths}."
        yield Message("warning", text, "Fusing it again adds to that.")


def _messages(entry: LoraEntry, match: Match) -> Iterator[Message]:
    refusal = match.refusal(entry)
    if refusal and (match.adapter.obstacle or match.wrong_family):
        yield refusal_message(refusal, named=False)
        return
    if not match.placements:
        yield Message("error", "None of its layers fit this model.")
    for group in match.groups:
        heading = f"{group.title} ({counted(group.count, 'layer')})"
        if match.placements and (entry.skip_unmatched or (group.absent and entry.skip_absent)):
            options = ("skip_unmatched", "skip_absent") if group.absent else ("skip_unmatched",)
            undo = Action("Undo", dict.fromkeys(options, False))
            yield Message("warning", f"Left out: {heading}", actions=(undo,))
            continue
        option = "skip_absent" if group.absent else "skip_unmatched"
        leave = Action("Leave it out" if group.absent else "Leave these out", {option: True})
        actions = (leave,) if match.placements else ()
        yield Message(
            "error", heading, group.cause, actions, () if group.absent else group.examples
        )
    yield from (Message("warning", in_window_terms(warning)) for warning in match.warnings)
