"""A job as plain data. The window edits it and the command line builds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import isfinite
from pathlib import Path

from ..errors import RefusalError
from .block_weights import NO_WEIGHTS, BlockWeights
from .model_edits import Components, Merge

LAYOUTS = ("native", "diffusers")
ROUNDINGS = ("auto", "nearest", "stochastic", "best")
DEFAULT_MEMORY = 600_000_000

Strength = float | Mapping[str, float]
"""One number, or one for each component, with "*" for the rest."""


@dataclass(frozen=True, slots=True)
class LoraEntry:
    """`component_strengths` replaces `strength` for a component such as "text" or "clip_l".

    `block_weights` multiply either.
    """

    path: Path
    strength: float = 1.0
    enabled: bool = True
    skip_absent: bool = False
    skip_unmatched: bool = False
    component_strengths: Mapping[str, float] = field(default_factory=dict)
    block_weights: BlockWeights = NO_WEIGHTS

    def with_strength(self, strength: Strength) -> LoraEntry:
        given = dict(strength) if isinstance(strength, Mapping) else {"*": strength}
        return replace(self, strength=float(given.pop("*", 1)), component_strengths=given)

    def check_strengths(self) -> None:
        for strength in (self.strength, *self.component_strengths.values()):
            if not isfinite(strength):
                raise RefusalError(f"the strength must be a number, not {strength}", file=self.path)


@dataclass(frozen=True, slots=True)
class AoaSource:
    """An AOA program. `like` is a checkpoint whose keys and shapes the output must have."""

    text: str
    name: str = "program"
    reverse: bool = False
    like: Path | None = None
    path: Path | None = None


@dataclass(frozen=True, slots=True)
class Sharding:
    """Tensor-parallel shards. The last `(pattern, axis)` that matches a key decides how it is cut,
    and an axis of None keeps it whole."""

    count: int
    axes: tuple[tuple[str, int | None], ...] = ()


@dataclass(frozen=True, slots=True)
class Resources:
    """What a job may use. Budgets and threads never change the result."""

    device: str = "auto"
    memory: int = DEFAULT_MEMORY
    vram: int | None = None
    threads: int | None = None


@dataclass(frozen=True, slots=True)
class Recipe:
    """Components change, models merge and LoRAs apply, in that order. Then the layout changes, the
    AOA program runs and types are cast.

    `metadata` holds edits to the model's entries: a new text, or None to remove one.
    """

    model: Path | None = None
    loras: tuple[LoraEntry, ...] = ()
    output: Path | None = None
    layout: str | None = None
    aoa: AoaSource | None = None
    dtype: str = "keep"
    keep_wide: tuple[str, ...] = ()
    rounding: str = "auto"
    seed: int = 0
    max_shard_size: int | None = None
    sharding: Sharding | None = None
    force: bool = False
    resources: Resources = Resources()
    metadata: Mapping[str, str | None] = field(default_factory=dict)
    merge: Merge | None = None
    components: Components = field(default_factory=Components)
