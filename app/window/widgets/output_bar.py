"""Where and how the model is written, and the button that starts it."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import (
    QFileDialog,
    QFrame,
    QProgressBar,
    QStyledItemDelegate,
    QStyleOptionViewItem,
)

from ....core.plan.casting import DTYPES
from ....core.plan.recipe import LAYOUTS, ROUNDINGS
from ..link import Link
from ..state.session import Session, Topic
from ..state.status import Status, describe_status, queue_message
from ..state.wording import fidelity_text, plain_tip
from ..theme import colours
from .controls import Choice, RecipeLine
from .messages import ToneIcon
from .options import Options
from .parts import Label, Paragraph, button, column, delay, framed, replace_widgets, row, styled
from .tables import Index

_FORECAST_AFTER_MS = 400
_ROUNDING_TIP = (
    "auto keeps the whole update with little noise.\n"
    "nearest can round a small update away.\n"
    "stochastic keeps it on average, with more noise.\n"
    "best takes longer, to disturb the model least."
)
_FIDELITY_TIP = (
    "Kept is the share of the LoRAs' update that survives rounding.\n"
    "Noise is the rounding error, as a multiple of the update."
)


class _ForecastColumn(QStyledItemDelegate):
    """Writes each type's prediction beside it in the list."""

    def __init__(self, parent: Choice, session: Session) -> None:
        super().__init__(parent)
        self._session = session

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        super().paint(painter, option, index)
        forecasts, dtype = self._session.forecasts, index.data()
        if fidelity := forecasts.by_dtype.get(dtype):
            text = fidelity_text(fidelity)
        else:
            is_coming = forecasts.is_possible and dtype not in forecasts.by_dtype
            text = "predicting…" if is_coming else ""
        painter.setPen(colours().muted if fidelity else colours().faint)
        right = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        painter.drawText(option.rect.adjusted(0, 0, -8, 0), right, text)  # pyright: ignore[reportAttributeAccessIssue]


class OutputBar(QFrame):
    def __init__(self, link: Link) -> None:
        super().__init__()
        styled(self, role="panel")
        session = self._session = link.session
        self.status: Status = describe_status(session)
        self.path = RecipeLine("Output", "A .safetensors file, or a folder")
        self.dtype = Choice("Type", _FIDELITY_TIP)
        self.dtype.setItemDelegate(_ForecastColumn(self.dtype, session))
        self.dtype.view().setMinimumWidth(300)
        self.rounding = Choice("Rounding", _ROUNDING_TIP)
        self.layout_choice = Choice("Layout", "The naming of the output's tensors")
        self.options = Options(link, self)
        self._more = button("Options", self._show_options, "quiet", "sliders-horizontal")
        browse = button("", self._browse, "quiet", "folder-open", "Choose the output")
        settings = row(Label("Output", tone="muted"), self.path, browse, spacing=6)
        for choice in (self.dtype, self.rounding, self.layout_choice):
            settings.addSpacing(10)
            settings.addWidget(Label(choice.accessibleName(), tone="muted"))
            settings.addWidget(choice)
        settings.addSpacing(6)
        settings.addWidget(self._more)

        self._tone, self.text, self.detail = ToneIcon(), Paragraph(), Label(role="small")
        self._actions = row()
        self.progress = QProgressBar(textVisible=False, maximum=1000)
        self.progress.setFixedWidth(340)
        self.cancel = button("Cancel", session.cancel, tip="Stop, and write nothing (Esc)")
        self.start = button("Fuse", self.start_job, "primary", tip="Write the output (Ctrl+Enter)")
        for each in (self.cancel, self.start):
            each.setMinimumWidth(112)
        words = column(self.text, self.detail, spacing=1)
        state = row(self._tone, words, self._actions, self.progress, 6, self.cancel, self.start)
        state.setStretch(1, 1)
        self.settings = framed(settings)
        self.setLayout(column(self.settings, state, spacing=10, margins=(14, 10, 12, 10)))

        self.path.typed.connect(session.edit_output)
        self.path.editingFinished.connect(self._finish_typing)
        self.dtype.chosen.connect(lambda dtype: session.edit(dtype=dtype))
        self.dtype.opening.connect(lambda: session.forecasts.make(every_dtype=True))
        self.rounding.chosen.connect(lambda rounding: session.edit(rounding=rounding))
        self.layout_choice.chosen.connect(lambda layout: session.edit(layout=layout))
        pause = delay(self, _FORECAST_AFTER_MS, self._forecast)
        link.watch(self._show_progress, Topic.PROGRESS)
        link.watch(pause.start, Topic.PREVIEW)
        link.watch(self.dtype.view().viewport().update, Topic.FORECASTS)
        link.watch(self._show_choices, Topic.RECIPE, Topic.INPUTS)
        link.watch(self._show_status, Topic.RECIPE, Topic.INPUTS, Topic.PREVIEW, Topic.NOTICES)
        link.watch(self._show_status, Topic.JOB, Topic.FORECASTS)

    def start_job(self) -> None:
        if self.status.can_start:
            self._finish_typing()
            self._session.start(force=self.status.replaces)

    def _forecast(self) -> None:
        self._session.forecasts.make(every_dtype=self.dtype.view().isVisible())

    def _show_choices(self) -> None:
        recipe, opened = self._session.recipe, self._session.inputs.model
        self.path.show_value(str(recipe.output or ""))
        self.dtype.offer(((dtype, dtype) for dtype in DTYPES), recipe.dtype)
        self.rounding.offer(((name, name) for name in ROUNDINGS), recipe.rounding)
        family = opened.model.components[0].family if opened else None
        layouts = [(name, name) for name in LAYOUTS if family and name in family.layouts]
        self.layout_choice.offer([(None, "keep"), *layouts], recipe.layout)
        self.layout_choice.setEnabled(len(layouts) > 1)

    def _show_status(self) -> None:
        session, before = self._session, self.status.message
        status = self.status = describe_status(session)
        message = status.message
        self._tone.show_tone(message.tone)
        self._tone.setVisible(message.tone != "muted")
        styled(self.text, tone="muted" if message.tone == "muted" else "plain")
        self.text.setText(message.text.partition("\n")[0])
        self.text.setToolTip(plain_tip(message.text))
        self.detail.setText(message.detail.replace("\n", " "))
        self.detail.setToolTip(plain_tip(message.detail))
        self.detail.setVisible(bool(message.detail))
        if message.actions != before.actions:
            buttons = (button(a.title, partial(session.edit, **a.edits)) for a in message.actions)
            replace_widgets(self._actions, buttons)
        if session.queue.running and session.queue.running.progress is None:
            self.progress.reset()
        self.progress.setVisible(session.is_running)
        self.cancel.setVisible(session.is_running)
        self.settings.setVisible(bool(session.recipe.model or session.recipe.loras))
        self.start.setVisible(status.can_start or not session.is_running)
        self.start.setEnabled(status.can_start)
        self.start.setText(status.verb)

    def _show_progress(self) -> None:
        if (job := self._session.queue.running) and job.progress:
            self.progress.setValue(round(1000 * job.progress.fraction))
            self.text.setText(queue_message(self._session).text)

    def _finish_typing(self) -> None:
        self.path.setModified(False)
        self.path.show_value(str(self._session.recipe.output or ""))

    def _browse(self) -> None:
        option = QFileDialog.Option.DontConfirmOverwrite
        chosen, _ = QFileDialog.getSaveFileName(self, "Output", self.path.text(), options=option)
        if chosen:
            self.path.setModified(False)
            self._session.edit(output=Path(chosen))

    def _show_options(self) -> None:
        self.options.adjustSize()
        corner = self._more.mapToGlobal(self._more.rect().topRight())
        self.options.move(corner - QPoint(self.options.width(), self.options.height() + 6))
        self.options.show()
        self.options.shards.setFocus()
