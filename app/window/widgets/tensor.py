"""One tensor as a picture, a histogram and figures."""

from __future__ import annotations

from functools import partial

import pyqtgraph
from PySide6.QtWidgets import QButtonGroup, QGridLayout

from ....core.analysis import QUANTITIES, TensorView, matrix_shape, view_tensor
from ....core.errors import RefusalError
from ....core.plan.plan import Plan
from ..link import Link
from ..state.maps import scale_top
from ..state.requests import Request
from ..state.session import Topic
from ..state.tensors import TITLES, Window, tensor_faults, tensor_figures
from ..state.wording import Message, joined, refusal_message
from ..theme import colours, translucent
from .heat import Legend
from .lazy import Page
from .messages import MessageList
from .parts import STRETCH, Hint, Label, button, column, framed, replace_widgets, row
from .picture import Picture
from .plot import Plot

_NO_RESULT = Message("muted", "The job cannot run as it is set, so it has no result to show.")


class TensorPanel(Page):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._key: str | None = None
        self._answer: tuple[TensorView, Window] | None = None
        self._chosen, self._has_result = 0, True
        self.switches = QButtonGroup(self)
        for position, quantity in enumerate(QUANTITIES):
            self.switches.addButton(switch := button(TITLES[quantity], None, "quiet"), position)
            switch.setCheckable(True)
        self.switches.button(0).setChecked(True)
        self.readout, self.hint, self.faults = Label(role="small"), Hint(), MessageList()
        self.picture, self.legend = Picture(), Legend("", is_signed=True)
        self.histogram, self._figures = Plot("Histogram"), QGridLayout()
        self.histogram.hideAxis("left")
        self._figures.setVerticalSpacing(2)
        self.count_all = button("Count every value", partial(self._ask, complete=True), "link")
        side = framed(column(self.faults, self.histogram, self._figures, self.count_all, spacing=4))
        side.setFixedWidth(230)
        heading = row(*self.switches.buttons(), STRETCH, self.legend, spacing=2)
        self._body = framed(
            column(
                heading,
                row(column(self.picture, self.readout, spacing=4), side, spacing=12),
                spacing=6,
            )
        )
        self.setLayout(column(self._body, self.hint, margins=(10, 6, 12, 10)))
        self.switches.idClicked.connect(self._choose)
        self.picture.moved.connect(self._ask)
        self.picture.pointed.connect(self._read_out)
        self.watch(self._follow, Topic.SELECTION, Topic.PREVIEW)

    @property
    def _plan(self) -> Plan | None:
        slices = self.session.preview.slices
        return slices.plan if slices else None

    def _choose(self, position: int) -> None:
        self._chosen = position
        self.retint()

    def _follow(self) -> None:
        plan, selected = self._plan, self.session.selection.outputs
        keys = (key for key in plan.tensors if key in selected) if plan else ()
        key = max(keys, key=lambda key: len(plan.tensors[key].shape) if plan else 0, default=None)
        if not (plan and key and all(shape := matrix_shape(plan.tensors[key].shape))):
            self.session.requests.cancel("tensor")
            if not plan and self.session.preview.refusal:
                self._say(_NO_RESULT.text)
            elif plan and self.session.selection.sources:
                self._say("This tensor is empty." if key else "This tensor is not in the output.")
            else:
                self._say("Select a tensor in the list, or a cell of the impact map.")
            return
        if (key, shape) != (self._key, self.picture.part.shape):
            self._say("Reading…")
            self._key, self.picture.part = key, Window.whole(shape)
        self._ask()

    def _say(self, text: str) -> None:
        self._key = self._answer = None
        self.hint.show_text(text)
        self._body.hide()

    def _ask(self, *, complete: bool = False) -> None:
        plan, key, part = self._plan, self._key, self.picture.part
        # A refused job is drawn from a stand-in, which lacks its type, its merge or a LoRA.
        has_result = plan is self.session.preview.plan

        def work(request: Request) -> None:
            assert plan and key
            view = view_tensor(
                plan, key, part.rows, part.columns, complete=complete, cancel=request.superseded
            )
            request.reply(answer, view)

        def answer(view: TensorView) -> None:
            self._answer, self._has_result = (view, part), has_result
            self.hint.hide()
            self._body.show()
            self.retint()

        def failed(refusal: RefusalError) -> None:
            self._say(refusal_message(refusal).text)

        if plan and key:
            self.session.requests.submit("tensor", work, failed)

    def retint(self) -> None:
        if self._answer is None:
            return
        for switch in self.switches.buttons()[1:]:
            switch.setEnabled(self._has_result)
        self.switches.button(self._chosen if self._has_result else 0).setChecked(True)
        (view, part), quantity = self._answer, QUANTITIES[self.switches.checkedId()]
        top, accent = scale_top(view.values[quantity]), colours().accent
        self.picture.show_values(view, quantity, part, top)
        self.legend.low.setText(f"−{top:.2g}")
        self.legend.high.setText(f"{top:.2g}")
        counts, edges = view.histogram(quantity)
        self.histogram.clear()
        self.histogram.addItem(
            pyqtgraph.PlotCurveItem(
                edges,
                counts,
                stepMode="center",
                fillLevel=0,
                pen=accent,
                brush=translucent(accent, 0.3),
            )
        )
        replace_widgets(self._figures, ())
        for place, (name, text) in enumerate(tensor_figures(view, quantity).items()):
            figure = framed(
                row(Label(name, "small"), Label(text, "small", "plain"), STRETCH, spacing=5)
            )
            self._figures.addWidget(figure, *divmod(place, 2))
        faults = tensor_faults(view, quantity)
        self.faults.show_messages(faults if self._has_result else [_NO_RESULT, *faults])
        self.count_all.setVisible(not view.is_complete)
        self._read_out("")

    def _read_out(self, value: str) -> None:
        if self._answer:
            view, part = self._answer
            self.readout.setText(value or joined(f"{view.key} {part}", view.stored_as))
