"""One tensor as a picture, a histogram and figures."""

from __future__ import annotations

from functools import partial

import numpy as np
import pyqtgraph
from PySide6.QtCore import QEvent, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QWheelEvent
from PySide6.QtWidgets import QButtonGroup, QGridLayout, QSizePolicy, QWidget

from ....core.analysis import QUANTITIES, TensorView, matrix_shape, view_tensor
from ....core.errors import RefusalError
from ....core.plan.plan import Plan
from ..link import Link
from ..state.maps import scale_top
from ..state.requests import Request
from ..state.session import Topic
from ..state.tensors import TITLES, Window, tensor_faults, tensor_figures
from ..state.wording import joined, refusal_message
from ..theme import colours, small_font, translucent
from .heat import Legend, coloured, image_of, ink_on
from .lazy import Page
from .messages import MessageList
from .parts import ARROWS, STRETCH, Hint, Label, button, column, framed, replace_widgets, row
from .plot import Plot

_ZOOMS = {Qt.Key.Key_Plus: 2, Qt.Key.Key_Equal: 2, Qt.Key.Key_Minus: 0.5, Qt.Key.Key_0: 1e-12}


class Picture(QWidget):
    """Until the values of `part` arrive, the last ones are drawn where they belong in it."""

    moved = Signal()
    pointed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.part = self._drawn = self._grabbed = Window.whole((1, 1))
        self._grip = QPointF()
        self.view: TensorView | None = None
        self.values = self._pixels = np.zeros((0, 0))
        self.setAccessibleName("Values of the tensor")
        self.setToolTip(
            "Scroll or press + and − to zoom, drag to move, and double-click to see all"
        )
        self.setMouseTracking(True)
        self.setCursor(Qt.CursorShape.CrossCursor)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def show_values(self, view: TensorView, quantity: str, part: Window, top: float) -> None:
        self.view, self.values, self._drawn = view, view.values[quantity], part
        pixels = coloured(self.values.astype(np.float64) / top, is_signed=True)
        fault = np.uint32(QColor(colours().fault).rgb())
        self._pixels = np.where(np.isfinite(self.values) & ~view.beyond, pixels, fault)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.values.size:
            return
        drawn, part = self._drawn, self.part
        across, down = self.width() / len(part.columns), self.height() / len(part.rows)
        left, top = drawn.columns.start - part.columns.start, drawn.rows.start - part.rows.start
        area = QRectF(
            left * across, top * down, len(drawn.columns) * across, len(drawn.rows) * down
        )
        with QPainter(self) as painter:
            painter.drawImage(area, image_of(self._pixels))
            painter.setFont(small_font())
            for i, j in (
                np.ndindex(self.values.shape) if across > 60 and down > 13 and drawn == part else ()
            ):
                painter.setPen(ink_on(int(self._pixels[i, j])))
                cell = QRectF(j * across, i * down, across, down)
                painter.drawText(cell, Qt.AlignmentFlag.AlignCenter, f"{self.values[i, j]:.3g}")
            if self.hasFocus():
                painter.setPen(colours().accent)
                painter.drawRect(self.rect().adjusted(0, 0, -1, -1))

    def _go(self, part: Window) -> None:
        if part != self.part:
            self.part = part
            self.moved.emit()
            self.update()

    def _shares(self, point: QPointF) -> tuple[float, float]:
        return point.y() / self.height(), point.x() / self.width()

    def wheelEvent(self, event: QWheelEvent) -> None:
        factor = 1.5 ** (event.angleDelta().y() / 120)
        self._go(self.part.zoomed(factor, *self._shares(event.position())))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._grip, self._grabbed = event.position(), self.part

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self._go(Window.whole(self.part.shape))
        self.mousePressEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons() & Qt.MouseButton.LeftButton:
            self._go(self._grabbed.moved(*self._shares(self._grip - event.position())))
        elif self.view and self.values.size and self._drawn == self.part:
            shares = np.clip(self._shares(event.position()), 0, 0.999999)
            i, j = (shares * self.values.shape).astype(int)
            self.pointed.emit(
                f"[{self.view.rows[i]}, {self.view.columns[j]}] = {self.values[i, j]:.7g}"
            )

    def leaveEvent(self, event: QEvent) -> None:
        self.pointed.emit("")

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if step := ARROWS.get(event.key()):
            self._go(self.part.moved(step[0] / 4, step[1] / 4))
        elif factor := _ZOOMS.get(Qt.Key(event.key())):
            self._go(self.part.zoomed(factor))
        else:
            super().keyPressEvent(event)


class TensorPanel(Page):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._key: str | None = None
        self._answer: tuple[TensorView, Window] | None = None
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
        self.switches.idClicked.connect(self.retint)
        self.picture.moved.connect(self._ask)
        self.picture.pointed.connect(self._read_out)
        self.watch(self._follow, Topic.SELECTION, Topic.PREVIEW)

    @property
    def _plan(self) -> Plan | None:
        slices = self.session.preview.slices
        return slices.plan if slices else None

    def _follow(self) -> None:
        plan, selected = self._plan, self.session.selection.outputs
        keys = (key for key in plan.tensors if key in selected) if plan else ()
        key = max(keys, key=lambda key: len(plan.tensors[key].shape) if plan else 0, default=None)
        if not (plan and key and all(shape := matrix_shape(plan.tensors[key].shape))):
            self.session.requests.cancel("tensor")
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

        def work(request: Request) -> None:
            assert plan and key
            view = view_tensor(
                plan, key, part.rows, part.columns, complete=complete, cancel=request.superseded
            )
            request.reply(answer, view)

        def answer(view: TensorView) -> None:
            self._answer = view, part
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
        self.faults.show_messages(tensor_faults(view, quantity))
        self.count_all.setVisible(not view.is_complete)
        self._read_out("")

    def _read_out(self, value: str) -> None:
        if self._answer:
            view, part = self._answer
            self.readout.setText(value or joined(f"{view.key} {part}", view.stored_as))
