"""What the passes over tensors share."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from ..adapters.kinds.tiling import TILE
from ..engine.cpu.lane import CpuLane
from ..engine.ledger import Ledger
from ..errors import CancelledError
from ..plan.match import Match
from ..plan.recipe import LoraEntry

Cancel = threading.Event | None
_Item = TypeVar("_Item")


@contextmanager
def cpu_lane() -> Iterator[CpuLane]:
    lane = CpuLane(Ledger())
    with closing(lane), lane.running():
        yield lane


def check_in(cancel: Cancel) -> None:
    if cancel is not None and cancel.is_set():
        raise CancelledError


def spans(total: int, row: int, cancel: Cancel) -> Iterator[range]:
    """Tiles of whole rows, unless one row is larger than a tile."""
    step = TILE // max(1, row) * row or TILE
    for start in range(0, total, step):
        check_in(cancel)
        yield range(start, min(total, start + step))


def spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """At most `count` of them, evenly spaced, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[at * (len(items) - 1) // max(1, count - 1)] for at in range(count)]


def at_full_strength(match: Match) -> tuple[LoraEntry, Match]:
    """A stack item that applies whatever of the LoRA has a place."""
    return LoraEntry(Path(match.adapter.name), skip_unmatched=True), match
