"""Jobs, run one after another."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ....core.engine.report import Report
from ....core.errors import CancelledError
from ....core.plan.recipe import Recipe
from .inputs import Files
from .jobs import Job, Work, run_job
from .requests import Request, Requests
from .topics import Announce, Topic

if TYPE_CHECKING:
    from ....core.engine.workers import Progress
    from .jobs import Outcome

_PROGRESS_SECONDS = 0.1


class JobQueue:
    """`batch` holds the jobs added since the queue was last idle. `shown` is the one in view."""

    def __init__(
        self, requests: Requests, announce: Announce, files: Files, ended: Callable[[Job], object]
    ) -> None:
        self._requests, self._announce, self._files, self._ended = requests, announce, files, ended
        self.jobs: list[Job] = []
        self.batch: list[Job] = []
        self.running: Job | None = None
        self.shown: Job | None = None

    @property
    def pending(self) -> list[Job]:
        return [job for job in self.batch if job.outcome is None]

    @property
    def outputs(self) -> set[Path]:
        """What is yet to be written."""
        return {job.output for job in self.pending if job.output}

    def add(self, works: Iterable[Work], made_from: Recipe) -> None:
        jobs = [Job(work, made_from) for work in works]
        self.batch = [*(self.batch if self.running else ()), *jobs]
        self.jobs += jobs
        self._start_next()
        self._announce(Topic.JOB)

    def show(self, job: Job) -> None:
        if job is not self.shown:
            self.shown = job
            self._announce(Topic.JOB)

    def cancel(self, *jobs: Job) -> None:
        for job in jobs:
            job.cancel.set()
            if job is not self.running and job.outcome is None:
                job.outcome = CancelledError()
        self._announce(Topic.JOB)

    def clear_finished(self) -> None:
        self.jobs = [job for job in self.jobs if job.outcome is None or job is self.shown]
        self._announce(Topic.JOB)

    def _start_next(self) -> None:
        if self.running or not self.pending:
            return
        job = self.running = self.shown = self.pending[0]
        job.has_started, next_show = True, 0.0

        def work(request: Request) -> None:
            outcome = run_job(job, self._files, lambda now: request.reply(advance, now))
            request.reply(finish, outcome)

        def advance(progress: Progress) -> None:
            nonlocal next_show
            job.record(progress)
            # Counting from the end of a redraw keeps a slow one from building a backlog.
            if time.monotonic() >= next_show:
                self._announce(Topic.PROGRESS)
                next_show = time.monotonic() + _PROGRESS_SECONDS

        def finish(outcome: Outcome) -> None:
            job.outcome, self.running = outcome, None
            _log(outcome)
            self._announce(Topic.JOB)
            self._ended(job)
            if self.pending:
                self._start_next()
                self._announce(Topic.JOB)

        self._requests.submit("job", work, finish)


def _log(outcome: Outcome) -> None:
    log = logging.getLogger("tensorweld")
    if isinstance(outcome, Report):
        log.info("Wrote %d bytes in %.1f s on %s", outcome.size, outcome.seconds, outcome.device)
    elif isinstance(outcome, Exception):
        log.info("A job ended with %s: %s", type(outcome).__name__, outcome)
