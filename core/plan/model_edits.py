"""What a recipe may do to its model before the LoRAs apply, as plain data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from .block_weights import NO_WEIGHTS, BlockWeights

METHODS = ("sum", "add-difference", "slerp", "ties", "dare", "dare-ties")


@dataclass(frozen=True, slots=True)
class MergeEntry:
    """A model to merge in. With no weight it gets 1, or in a sum an even part of what is left.

    `blocks` multiply that weight. In a sum or SLERP the first model takes up the rest.
    """

    path: Path
    weight: float | None = None
    blocks: BlockWeights = NO_WEIGHTS


@dataclass(frozen=True, slots=True)
class Merge:
    """`models` are merged with the recipe's own, whose weight is `first_weight`.

    Differences are taken from `base`, or for TIES and DARE without one, from the recipe's model.
    `density` is the share of each difference that those two keep.
    """

    models: tuple[MergeEntry, ...] = ()
    method: str = "sum"
    first_weight: float | None = None
    base: Path | None = None
    density: float = 0.5
    skip_mismatched: bool = False


@dataclass(frozen=True, slots=True)
class Components:
    """By role, such as "vae" or "clip_l". "text" is every text encoder and "ema" the EMA weights.

    `take` bakes in or swaps components from other files, and `only` saves one alone.
    """

    take: Mapping[str, Path] = field(default_factory=dict)
    strip: tuple[str, ...] = ()
    only: str | None = None
    dtypes: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(
        take: Mapping[str, str | PathLike[str]],
        strip: Iterable[str],
        only: str | None,
        dtypes: Mapping[str, str],
    ) -> Components:
        """From names in any letter case."""
        return Components(
            {role.lower(): Path(path) for role, path in take.items()},
            tuple(role.lower() for role in ([strip] if isinstance(strip, str) else strip)),
            only and only.lower(),
            {role.lower(): dtype.lower() for role, dtype in dtypes.items()},
        )


def as_names(given: str | Iterable[str]) -> tuple[str, ...]:
    """One name or pattern may come bare, and must not be read letter by letter."""
    return (given,) if isinstance(given, str) else tuple(given)
