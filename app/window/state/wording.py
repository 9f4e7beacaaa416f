"""Values as the window words them."""

from __future__ import annotations

from dataclasses import dataclass
from math import isfinite
from pathlib import PurePath
from typing import Literal, NamedTuple

from ....core.engine.report import Fidelity
from ....core.errors import RefusalError
from ....core.geometry import Shape

Tone = Literal["muted", "good", "warning", "error"]


class Action(NamedTuple):
    """A button. `edits` are changes to the recipe, or to the LoRA whose card it is on."""

    title: str
    edits: dict[str, object]


@dataclass(frozen=True, slots=True)
class Message:
    """`examples` are names, shown one to a line."""

    tone: Tone
    text: str
    detail: str = ""
    actions: tuple[Action, ...] = ()
    examples: tuple[str, ...] = ()


def sentence(text: str) -> str:
    first = text.partition(" ")[0]
    # A tensor's key keeps its case.
    text = text[:1].upper() + text[1:] if first.rstrip(",").isalpha() else text
    return text if text.endswith((".", "?")) or "\n" in text else f"{text}."


def refusal_message(refusal: RefusalError, *actions: Action, named: bool = True) -> Message:
    if named and refusal.file:
        text = str(RefusalError(refusal.problem, file=PurePath(refusal.file).name or refusal.file))
    else:
        text = sentence(refusal.problem)
    return Message("error", text, refusal.remedy, actions)


def shape_text(shape: Shape) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def duration_text(seconds: float) -> str:
    if seconds < 9.95:
        return f"{max(seconds, 0.1):.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def fidelity_text(fidelity: Fidelity) -> str:
    return f"{fidelity.kept:.1%} kept, noise {fidelity.noise:.2f}×"


def strength_text(strength: float) -> str:
    """Two decimals, or as many as it takes to read back the same number."""
    short = f"{strength:.2f}"
    return short if float(short) == strength and len(short) < 9 else repr(strength)


def parse_strength(text: str) -> float | None:
    try:
        value = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return value if isfinite(value) else None


def joined(*parts: str | None) -> str:
    return "  ·  ".join(filter(None, parts))
