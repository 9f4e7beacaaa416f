"""Messages, shown beside what caused them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QFrame, QLabel, QWidget

from ..state.wording import Action, Message, Tone, plain_tip
from ..theme import colours, icon
from .parts import STRETCH, Label, Paragraph, button, column, framed, replace_widgets, row, styled

_GLYPHS = {"muted": "info", "good": "check-circle", "warning": "warning", "error": "warning-circle"}


class ToneIcon(QLabel):
    def __init__(self, tone: Tone = "muted") -> None:
        super().__init__()
        self.setFixedSize(16, 17)
        self.show_tone(tone)

    def show_tone(self, tone: Tone) -> None:
        if self.property("tone") != tone:
            self.setProperty("tone", tone)
            self.retint()

    def retint(self) -> None:
        tone = self.property("tone")
        self.setPixmap(icon(_GLYPHS[tone], getattr(colours(), tone)).pixmap(16, 16))


class MessageList(QWidget):
    """Takes no room while it is empty. With `dismiss`, each message has a close button."""

    def __init__(
        self,
        act: Callable[[Action], object] | None = None,
        dismiss: Callable[[Message], object] | None = None,
    ) -> None:
        super().__init__()
        self._act, self._dismiss = act, dismiss
        self._list = column(spacing=6)
        self.messages: tuple[Message, ...] = ()
        self.setLayout(self._list)
        self.hide()

    def show_messages(self, messages: Sequence[Message]) -> None:
        if tuple(messages) != self.messages:
            self.messages = tuple(messages)
            replace_widgets(self._list, map(self._box, messages))
            self.setVisible(bool(messages))

    def _box(self, message: Message) -> QFrame:
        body = column(Paragraph(message.text), spacing=3)
        if message.detail:
            body.addWidget(Paragraph(message.detail, "small"))
        for example in message.examples:
            # A key has no spaces to wrap at, so it is cut short.
            line = (Paragraph if " " in example else Label)(example, "small", "plain")
            line.setToolTip(plain_tip(example))
            body.addWidget(line)
        if message.actions:
            links = [
                button(
                    action.title.replace("&", "&&"), partial(self._take, message, action), "link"
                )
                for action in message.actions
            ]
            body.addLayout(row(*links, STRETCH, spacing=14))
        layout = row(column(ToneIcon(message.tone), STRETCH), margins=(10, 8, 10, 8))
        layout.addLayout(body, 1)
        if self._dismiss:
            close = button("", partial(self._dismiss, message), "link", "x", "Dismiss")
            layout.addWidget(close, alignment=Qt.AlignmentFlag.AlignTop)
        return styled(framed(layout, "message"), tone=message.tone)

    def _take(self, message: Message, action: Action) -> None:
        if action.ask:
            if not (name := QFileDialog.getOpenFileName(self, action.title.rstrip("…"))[0]):
                return
            action.ask(Path(name))
        elif self._act:
            self._act(action)
        if self._dismiss:
            self._dismiss(message)
