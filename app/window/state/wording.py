"""Values as the window words them."""

from __future__ import annotations

import html
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from ....core.engine.report import Fidelity
from ....core.errors import RefusalError
from ....core.geometry import Shape

Tone = Literal["muted", "good", "warning", "error"]

_FLAG = re.compile(r"(?<![\w-])--([a-z-]+)")
_CONTROLS = {
    "base": "Base",
    "differences": "Keep norms and biases",
    "dtype": "Type",
    "embeddings": "Keep token tables",
    "family": "Family",
    "like": "Like…",
    "max-shard-size": "Largest shard",
    "memory": "Memory budget",
    "model": "Its model",
    "only": "Save alone",
    "rank": "Rank",
    "share": "Share to keep",
    "skip-absent": "Leave it out",
    "skip-mismatched": "Skip mismatches",
    "skip-unmatched": "Leave these out",
    "to": "Naming",
}
_REWORDED = {
    ", or use --force to replace it": "",
    "`tensorweld lora merge --rank`": "“Export stack as LoRA”",
    "Add it with --lora, or combine LoRAs with `tensorweld lora merge`": "Drop it on the stack",
    "`tensorweld lora merge`": "“Export stack as LoRA”",
}


class Action(NamedTuple):
    """A button. `edits` are changes to the recipe, or to the LoRA whose card it is on.

    Or else it calls `run`, or calls `ask` with a file that the person chooses."""

    title: str
    edits: dict[str, object]
    run: Callable[[], object] | None = None
    ask: Callable[[Path], object] | None = None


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


def in_window_terms(text: str) -> str:
    """The core's advice names the command line's options, and this their controls."""
    for old, new in _REWORDED.items():
        text = text.replace(old, new)
    return _FLAG.sub(lambda f: f"“{_CONTROLS[f[1]]}”" if f[1] in _CONTROLS else f[0], text)


def refusal_message(refusal: RefusalError, *actions: Action, named: bool = True) -> Message:
    if named and refusal.file:
        text = str(RefusalError(refusal.problem, file=PurePath(refusal.file).name or refusal.file))
    else:
        text = sentence(refusal.problem)
    return Message("error", text, in_window_terms(refusal.remedy), actions)


def plain_tip(text: str) -> str:
    """Qt reads a tooltip as HTML if it looks like HTML, and has no switch to stop that."""
    return f"<p style='white-space:pre-wrap'>{html.escape(text)}</p>" if {*"<&"} & {*text} else text


def shape_text(shape: Shape) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def rank_text(ranks: Sequence[int]) -> str:
    """Of ranks in rising order. Empty if there are none."""
    if len(ranks) > 1:
        return f"rank {ranks[0]}–{ranks[-1]}"
    return f"rank {ranks[0]}" if ranks else ""


def duration_text(seconds: float) -> str:
    if seconds < 9.95:
        return f"{max(seconds, 0.1):.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def fidelity_text(fidelity: Fidelity) -> str:
    return f"{fidelity.kept:.1%} kept, noise {fidelity.noise:.2f}×"


def percent_text(share: float) -> str:
    return f"{float(f'{100 * share:.3g}'):g}%"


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


def parse_path(text: str) -> Path | None:
    """A path as a person types or pastes it."""
    name = os.path.expanduser(text.strip().strip('"'))  # noqa: PTH111 (accepts unknown users)
    return Path(name) if name else None


def joined(*parts: str | None) -> str:
    return "  ·  ".join(filter(None, parts))
