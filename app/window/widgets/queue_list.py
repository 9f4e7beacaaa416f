"""The queue: a row for each job."""

from __future__ import annotations

from PySide6.QtWidgets import QWidget

from ..link import Link
from ..state.session import Topic
from ..state.summary import job_state, job_title
from ..theme import colours
from .parts import STRETCH, button, column, row
from .tables import Table


class QueueList(QWidget):
    """Hidden while there is only one job."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        queue = self._queue = link.session.queue
        self.setFixedWidth(250)
        self.table = Table("Queue", {"Queue": 0, "State": 76})
        self.table.shade = lambda n: colours().selected if queue.jobs[n] is queue.shown else None
        self.table.ink = self._ink
        self.table.picked.connect(lambda n: queue.show(queue.jobs[n]))
        self.cancel = button(
            "Cancel this", lambda: queue.shown and queue.cancel(queue.shown), "link"
        )
        self.cancel_all = button("Cancel all", lambda: queue.cancel(*queue.pending), "link")
        self.clear = button("Clear finished", queue.clear_finished, "link")
        links = row(self.cancel, self.cancel_all, STRETCH, self.clear)
        self.setLayout(column(self.table, links, spacing=4, margins=(10, 6, 0, 8)))
        link.watch(self._refresh, Topic.JOB, Topic.PROGRESS)

    def _ink(self, position: int, place: int) -> str | None:
        return getattr(colours(), job_state(self._queue.jobs[position]).tone) if place else None

    def _refresh(self) -> None:
        queue, jobs = self._queue, self._queue.jobs
        self.table.show_rows(
            len(jobs),
            lambda n: (job_title(jobs[n]), job_state(jobs[n]).text),
            is_same=len(jobs) == self.table.rows.count,
        )
        if queue.shown in jobs:  # or else gaining the focus would pick the first row
            self.table.setCurrentIndex(self.table.rows.index(jobs.index(queue.shown), 0))
        self.setVisible(len(jobs) > 1)
        self.cancel.setVisible(queue.shown in queue.pending)
        self.cancel_all.setVisible(len(queue.pending) > 1)
