"""The processes that share one job: one alone, or the ranks that torchrun started."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ..errors import RefusalError

_Result = TypeVar("_Result")


class Team:
    rank, size = 0, 1

    def together(self, step: Callable[[], _Result]) -> list[_Result]:
        """Every rank's result of `step`. If one fails, all do."""
        return [step()]


class _Ranks(Team):
    def __init__(self, distributed: Any) -> None:
        self._distributed = distributed
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def together(self, step: Callable[[], _Result]) -> list[_Result]:
        try:
            ours: Any = (None, step())
        except RefusalError as refusal:
            ours = (str(refusal), None)
        outcomes: list[Any] = [None] * self.size
        try:
            self._distributed.all_gather_object(outcomes, ours)
        except RuntimeError as error:
            raise RefusalError("another rank stopped before the job was done") from error
        for rank, (fault, _) in enumerate(outcomes):
            if fault:
                raise RefusalError(f"rank {rank}: {fault}")
        return [result for _, result in outcomes]


@contextmanager
def launched_team() -> Iterator[Team]:
    """The ranks of this torchrun launch, or this process alone."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Team()
        return
    from datetime import timedelta

    import torch.distributed as distributed

    # Ranks meet only before and after writing, which may take hours. A dead one shows at once.
    distributed.init_process_group("gloo", timeout=timedelta(days=1))
    try:
        yield _Ranks(distributed)
    finally:
        distributed.destroy_process_group()
