"""A job as it runs, and its summary afterwards."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices, QResizeEvent
from PySide6.QtWidgets import QGridLayout, QStackedWidget, QWidget

from ....core.plan.recipe import Recipe
from ..link import Link
from ..state.jobs import Job
from ..state.session import Topic
from ..state.summary import job_figures, job_messages, job_table
from ..theme import colours
from .dialogs import ask_where_to_save
from .messages import MessageList
from .parts import (
    STRETCH,
    Hint,
    Label,
    button,
    column,
    framed,
    replace_widgets,
    row,
    scrolled,
)
from .queue_list import QueueList
from .tables import Table

if TYPE_CHECKING:
    from .job_plot import JobPlot

_FIGURE_WIDTH = 104


class JobPanel(QStackedWidget):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._session = link.session
        self._rows: list[tuple[str, str, str]] = []
        self.plot: JobPlot | None = None
        self._listed: tuple[Job, object] | None = None
        self.figures: dict[str, Label] = {}
        self._figures = QGridLayout()
        self._figures.setSpacing(8)
        self._arranged: object = None
        self.queue = QueueList(link)
        self._folder = button("Show in folder", self._show_folder, "link")
        self._map = button("Show on the map", self._show_map, "link")
        report = button("Save report", self._save_report, "link")
        self._buttons = framed(row(self._folder, self._map, report, STRETCH, spacing=14))
        self.messages = MessageList()
        self.table = Table("Results by tensor", {"Tensor": 0, "Kept": 66, "Noise": 70})
        self.table.picked.connect(self._select)
        self.table.shade = self._shade
        self._left = column(self.messages, self._buttons, spacing=8)
        self._left.addStretch(1)
        self._body = row(self._left, self.table, spacing=14)
        self._body.setStretch(0, 5)
        self._body.setStretch(1, 4)
        self.table.setMinimumHeight(160)
        details = column(self._figures, self._body, spacing=12, margins=(14, 12, 12, 10))
        details.setStretch(1, 1)
        page = QWidget()
        page.setLayout(row(self.queue, scrolled(details), spacing=0))
        self.addWidget(Hint("Queued jobs, their speed and their summaries appear here."))
        self.addWidget(page)
        link.watch(self._refresh, Topic.JOB)
        link.watch(self._show_progress, Topic.PROGRESS)
        link.watch(self.table.viewport().update, Topic.SELECTION)

    def prepare_plot(self) -> JobPlot:
        """pyqtgraph takes a while to import, so the window calls this when it is idle."""
        if self.plot is None:
            from .job_plot import JobPlot

            self.plot = JobPlot()
            self._left.insertWidget(2, self.plot, 100)
        return self.plot

    def retint(self) -> None:
        self._show_progress()

    def _refresh(self) -> None:
        if (job := self._session.job) is None:
            return
        self.setCurrentIndex(1)
        has_plot = job.has_succeeded and isinstance(job.recipe, Recipe)
        self.prepare_plot().setVisible(has_plot or job is self._session.queue.running)
        self._show_progress()
        self.messages.show_messages(job_messages(job))
        if self._listed != (job, job.outcome):
            self._listed = job, job.outcome
            self.table.rows.headings, self._rows = job_table(job)
            self.table.show_rows(len(self._rows), self._rows.__getitem__)
        self.table.setVisible(bool(self._rows))
        self._buttons.setVisible(job.has_succeeded)
        self._folder.setVisible(job.output is not None)
        self._map.setVisible(job.output is None)

    def _show_progress(self) -> None:
        if (job := self._session.job) is None:
            return
        self.prepare_plot().show_samples(job.samples)
        figures = job_figures(job)
        self._arrange(list(figures))
        for name, text in figures.items():
            self.figures[name].setText(text)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._show_progress()

    def _arrange(self, names: list[str]) -> None:
        """Where there is little room, the figures wrap and the table goes under the rest."""
        room = self.width() - 36 - (0 if self.queue.isHidden() else self.queue.width())
        across = 6 if room >= 6 * _FIGURE_WIDTH else 3
        if (names, across) == self._arranged:
            return
        self._arranged = names, across
        self.figures = {name: Label(role="figure") for name in names}
        replace_widgets(self._figures, ())
        for place, (name, label) in enumerate(self.figures.items()):
            box = framed(column(Label(name, "small"), label, spacing=1))
            box.setMinimumWidth(_FIGURE_WIDTH - (0 if name == "Speed" else 20))
            self._figures.addWidget(box, *divmod(place, across))
        direction = self._body.Direction
        self._body.setDirection(direction.LeftToRight if across == 6 else direction.TopToBottom)

    def _select(self, position: int) -> None:
        if slices := self._session.preview.slices:
            self._session.select(slices.around_outputs(self._rows[position][:1], self))

    def _shade(self, position: int) -> str | None:
        is_selected = self._rows[position][0] in self._session.selection.outputs
        return colours().selected if is_selected else None

    def _show_folder(self) -> None:
        if (job := self._session.job) and job.output:
            QDesktopServices.openUrl(QUrl.fromLocalFile(job.output.parent))

    def _show_map(self) -> None:
        if job := self._session.job:
            self._session.show_on_map(job)

    def _save_report(self) -> None:
        job = self._session.job
        if job and job.outcome and not isinstance(job.outcome, Exception):
            suggestion = Path(f"{job.output or 'comparison'}.report.json")
            if path := ask_where_to_save(self, "Save report", suggestion):
                self._session.export(path, job.outcome.to_json)
