"""A job as it runs, and its summary afterwards."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QScrollArea, QStackedWidget, QWidget

from ....core.engine.report import Report
from ..link import Link
from ..state.session import Topic
from ..state.summary import FIGURES, fidelity_rows, job_figures, job_messages
from ..theme import colours
from .messages import MessageList
from .parts import Label, ask_where_to_save, button, column, framed, row
from .tables import Table

if TYPE_CHECKING:
    from .job_plot import JobPlot


class JobPanel(QStackedWidget):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._session = link.session
        self._rows: list[tuple[str, str, str]] = []
        self.plot: JobPlot | None = None
        empty = Label("Speed, memory and a summary appear here when you fuse.", tone="muted")
        empty.setAlignment(Qt.AlignmentFlag.AlignCenter)

        self.figures = {name: Label(role="figure") for name in FIGURES}
        figures = row(spacing=8)
        for name, label in self.figures.items():
            label.setFixedWidth(104 if name == "Speed" else 88)
            figures.addLayout(column(Label(name, "small"), label, spacing=1))
        figures.addStretch()
        self._buttons = framed(
            row(
                button("Show in folder", self._show_folder, "quiet", "folder-open"),
                button("Save report", self._save_report, "quiet", "export"),
                spacing=2,
            )
        )
        figures.addWidget(self._buttons)
        self.messages = MessageList()
        self.table = Table("Rounding by tensor", {"Tensor": 0, "Kept": 66, "Noise": 62})
        self.table.picked.connect(self._select)
        self.table.shade = self._shade
        self._left = column(self.messages, spacing=10)
        self._left.addStretch()
        left = QScrollArea(widgetResizable=True)
        left.setWidget(framed(self._left))
        left.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        body = row(left, self.table, spacing=14)
        body.setStretch(0, 5)
        body.setStretch(1, 4)
        page = QWidget()
        page.setLayout(column(figures, body, spacing=12, margins=(14, 12, 12, 10)))
        self.addWidget(empty)
        self.addWidget(page)
        link.watch(self._refresh, Topic.JOB)
        link.watch(self._show_progress, Topic.PROGRESS)
        link.watch(self.table.viewport().update, Topic.SELECTION)

    def prepare_plot(self) -> JobPlot:
        """pyqtgraph takes a while to import, so the window calls this when it is idle."""
        if self.plot is None:
            from .job_plot import JobPlot

            self.plot = JobPlot()
            self._left.insertWidget(1, self.plot, 1)
        return self.plot

    @property
    def _report(self) -> Report | None:
        outcome = self._session.job.outcome if self._session.job else None
        return outcome if isinstance(outcome, Report) else None

    def _refresh(self) -> None:
        if (job := self._session.job) is None:
            return
        self.setCurrentIndex(1)
        self.prepare_plot().setVisible(job.outcome is None or self._report is not None)
        self._show_progress()
        self.messages.show_messages(job_messages(job))
        rows = self._rows = fidelity_rows(self._report) if self._report else []
        if rows or self.table.rows.count:
            self.table.show_rows(len(rows), rows.__getitem__)
        self.table.setVisible(bool(rows))
        self._buttons.setVisible(self._report is not None)

    def _show_progress(self) -> None:
        if job := self._session.job:
            self.prepare_plot().show_samples(job.samples)
            for name, text in job_figures(job).items():
                self.figures[name].setText(text)

    def _select(self, position: int) -> None:
        if slices := self._session.preview.slices:
            self._session.select(slices.around_outputs(self._rows[position][:1], self))

    def _shade(self, position: int) -> str | None:
        is_selected = self._rows[position][0] in self._session.selection.outputs
        return colours().selected if is_selected else None

    def _show_folder(self) -> None:
        if self._report and self._report.output:
            QDesktopServices.openUrl(QUrl.fromLocalFile(self._report.output.parent))

    def _save_report(self) -> None:
        if (report := self._report) and report.output:
            suggestion = Path(f"{report.output}.report.json")
            if path := ask_where_to_save(self, "Save report", suggestion):
                self._session.export(path, report.to_json)
