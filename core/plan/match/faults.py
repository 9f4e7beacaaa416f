"""Layers that found no place, gathered into a few groups that a person can act on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...units import counted

EXAMPLES = 3


class Reason(NamedTuple):
    """`absent` marks a part that the model is known to lack."""

    title: str
    cause: str
    absent: bool = False


NO_PLACE = Reason(
    "No such layer in the model",
    "The LoRA was probably made for another model, or for a larger variant of this one.",
)
WRONG_SHAPE = Reason(
    "Wrong shape", "The LoRA was probably made for another size or version of this model."
)
TWO_PLACES = Reason(
    "Fits in two places",
    "The name does not say which is meant. If the model has two such parts, fuse into one's file.",
)
TWICE = Reason("Named twice", "The file probably holds the same layers in two trainers' namings.")
UNUSABLE = Reason(
    "Cannot be applied", "The file is damaged, or uses a kind of adapter that Tensorweld lacks."
)
TIED = Reason(
    "Tied to the head",
    "It was trained on the embedding alone. Fuse into a copy of the model that has its own head "
    "and tie_word_embeddings false.",
)
NOT_A_WEIGHT = Reason(
    "Not a floating-point weight", "Fuse into an fp32, fp16, bf16 or fp8 version of the model."
)


def absent(part: str) -> Reason:
    return Reason(
        f"The model has no {part}",
        f"The LoRA has layers for the {part}, which this model file does not contain.",
        absent=True,
    )


class Unplaced(NamedTuple):
    """A layer by its name in the file. `detail` has the numbers, if there are any."""

    name: str
    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}" if self.detail else self.name


@dataclass(frozen=True, slots=True)
class Group:
    """`absent` groups are left out by `skip_absent`, and any group by `skip_unmatched`."""

    title: str
    count: int
    examples: tuple[str, ...]
    cause: str
    absent: bool

    def __str__(self) -> str:
        heading = f"{self.title} ({counted(self.count, 'layer')})"
        if self.absent:
            return f"{heading}, such as {self.examples[0]}"
        more = [f"and {self.count - EXAMPLES:,} more"] if self.count > EXAMPLES else []
        return "\n  ".join([f"{heading}. {self.cause}", *self.examples, *more])


def grouped(unplaced: Sequence[Unplaced]) -> tuple[Group, ...]:
    by_reason: dict[Reason, list[Unplaced]] = {}
    for layer in unplaced:
        by_reason.setdefault(layer.reason, []).append(layer)
    return tuple(
        Group(title, len(members), tuple(map(str, members[:EXAMPLES])), cause, is_absent)
        for (title, cause, is_absent), members in by_reason.items()
    )
