"""A tool's form, checked as it is filled in, and queued when it is accepted."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QFormLayout, QWidget

from ....core.errors import RefusalError
from ..state.outputs import recipe_beside
from ..state.requests import Request
from ..state.session import Session
from ..state.tools import RESIZE, SEVERAL, SWEEP, Field, Rehearsal, Tool, rehearse
from ..state.wording import refusal_message
from .controls import Choice, FileBox, Tick, line_edit
from .dialogs import ask_where_to_save, is_agreed
from .messages import MessageList
from .parts import STRETCH, Label, Paragraph, button, column, delay, row

if TYPE_CHECKING:
    from .resize_curve import ResizeCurve

_TOPIC = "rehearsal"


class ToolDialog(QDialog):
    def __init__(self, parent: QWidget, session: Session, tool: Tool) -> None:
        super().__init__(parent)
        self.setWindowTitle(tool.title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(620)
        self._session, self._tool, self._recipe = session, tool, session.recipe
        self._rehearsal: Rehearsal | None = None
        self.values: dict[str, Any] = {}
        self.inputs: dict[str, Any] = {}
        form = QFormLayout(horizontalSpacing=16, verticalSpacing=8)
        form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        for field in tool.fields(self._recipe):
            self.values[field.name] = field.value
            self.inputs[field.name] = self._input(field)
            form.addRow(Label(field.label, tone="muted"), self.inputs[field.name])
        self.curve: ResizeCurve | None = None
        if tool is RESIZE:
            from .resize_curve import ResizeCurve

            self.curve = ResizeCurve(session)
            self.curve.picked.connect(self._take_rank)
            self.finished.connect(self.curve.stop)
            form.insertRow(1, self.curve)
        self.status = MessageList()
        said = row(self.status)
        said.addStrut(56)
        self.start = button(tool.verb, self._queue, "primary")
        cancel = button("Cancel", self.reject)
        self.save = button("Save recipe…", self._save, "quiet")
        for other in (self.save, cancel):
            other.setAutoDefault(False)
        self.start.setDefault(True)
        heading = column(
            Label(tool.title, "figure"), Paragraph(tool.about, tone="muted"), spacing=2
        )
        self.setLayout(
            column(
                heading,
                form,
                said,
                STRETCH,
                row(self.save, STRETCH, cancel, self.start),
                spacing=14,
                margins=20,
            )
        )
        self.save.setVisible(tool not in (SWEEP, SEVERAL))  # a recipe holds one job
        self._fit = delay(self, 0, self._grow)  # once the new message is laid out
        self.finished.connect(lambda: session.requests.cancel(_TOPIC))
        self._check()

    def _input(self, field: Field) -> QWidget:
        def take(value: object) -> None:
            self.values[field.name] = value
            self._check()

        if field.kind == "choice":
            choice = Choice(field.label)
            choice.offer(field.options, field.value)
            choice.chosen.connect(take)
            return choice
        if field.kind == "tick":
            tick = Tick(field.hint)
            tick.toggled.connect(take)
            return tick
        if field.kind == "text":
            edit = line_edit(field.label, field.hint)
            edit.setText(field.value)
            edit.textChanged.connect(lambda text: take(text.strip()))
            return edit
        box = FileBox(field.label, field.hint, is_output=field.kind == "output")
        box.show_path(field.value)
        box.changed.connect(take)
        return box

    def _take_rank(self, rank: int) -> None:
        self.inputs["share"].clear()
        self.inputs["rank"].setText(str(rank))

    def _check(self) -> None:
        values, taken = dict(self.values), self._session.queue.outputs
        self._rehearsal = None
        self.start.setEnabled(False)
        self.save.setEnabled(False)
        if self.curve:
            self.curve.follow(values)

        def work(request: Request) -> None:
            request.reply(self._show, rehearse(self._tool, values, self._recipe, taken))

        self._session.requests.submit(_TOPIC, work, self._refuse)

    def _refuse(self, refusal: RefusalError) -> None:
        self._show(Rehearsal(refusal_message(refusal)))

    def _show(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self.status.show_messages([rehearsal.message])
        self._fit.start()
        self.start.setEnabled(bool(rehearsal.jobs))
        self.save.setEnabled(bool(rehearsal.jobs))
        self.start.setText("Replace…" if rehearsal.replaces else self._tool.verb)

    def _grow(self) -> None:
        self.resize(self.width(), max(self.height(), self.heightForWidth(self.width())))

    def _save(self) -> None:
        if not (self._rehearsal and self._rehearsal.jobs):
            return
        job = self._rehearsal.jobs[0]
        output = getattr(job, "output", None) or Path("comparison")
        if path := ask_where_to_save(self, "Save recipe", recipe_beside(output)):
            self._session.document.save_job(job, path)

    def _queue(self) -> None:
        if not ((rehearsal := self._rehearsal) and rehearsal.jobs):
            return
        if not rehearsal.replaces or is_agreed(self, "Replace the earlier output?"):
            self._session.enqueue(rehearsal.jobs)
            self.accept()
