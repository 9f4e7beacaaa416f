"""A job's states, and running one."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ....core.engine.report import Report
from ....core.errors import CancelledError, RefusalError
from ....core.plan.recipe import Recipe
from ....core.plan.tool_jobs import Compare, ToolJob
from .inputs import Files
from .preview import plan_of

if TYPE_CHECKING:
    from ....core.engine.workers import Progress
    from ....core.tools import Comparison, ToolReport

    Outcome = Report | ToolReport | Comparison | RefusalError | CancelledError

Work = Recipe | ToolJob

_SPEED_OVER = 0.5


class Sample(NamedTuple):
    """`memory` is bytes held, by place."""

    seconds: float
    done: int
    speed: float
    memory: dict[str, int]


@dataclass(eq=False)
class Job:
    """`outcome` is None until it ends.

    `made_from` is the window's recipe when it was queued, and None once its files have changed."""

    recipe: Work
    made_from: Recipe | None
    has_started: bool = False
    cancel: threading.Event = field(default_factory=threading.Event)
    progress: Progress | None = None
    samples: list[Sample] = field(default_factory=list)
    outcome: Outcome | None = None

    @property
    def output(self) -> Path | None:
        return None if isinstance(self.recipe, Compare) else self.recipe.output

    @property
    def has_succeeded(self) -> bool:
        return self.outcome is not None and not isinstance(self.outcome, Exception)

    def record(self, progress: Progress) -> None:
        self.progress = progress
        earlier = (s for s in reversed(self.samples) if s.seconds <= progress.seconds - _SPEED_OVER)
        since = next(earlier, Sample(0.0, 0, 0.0, {}))
        speed = max(0, progress.done - since.done) / max(progress.seconds - since.seconds, 1e-3)
        self.samples.append(Sample(progress.seconds, progress.done, speed, progress.memory.held))


def run_job(job: Job, files: Files, progress: Callable[[Progress], object]) -> Outcome:
    try:
        if isinstance(job.recipe, Recipe):
            from ....core.engine.executor import execute

            plan = plan_of(job.recipe, files.inputs(job.recipe))
            return execute(plan, progress=progress, cancel=job.cancel)
        from ....core.tools import run_tool

        return run_tool(job.recipe, progress=progress, cancel=job.cancel)
    except (CancelledError, RefusalError) as ending:
        # The queue keeps the outcome, and its frames would keep the plan and the buffers.
        ending.__context__ = ending.__cause__ = None
        return ending.with_traceback(None)


def warm_up() -> None:
    """Importing numba holds the interpreter lock, which would stall the window in a job."""
    from ....core.engine import executor  # noqa: F401
    from ....core.engine.cpu.lane import kernels

    kernels()
