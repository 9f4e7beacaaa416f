"""The LoRAs, a card each, in the order they apply."""

from __future__ import annotations

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QKeySequence, QMouseEvent, QShortcut
from PySide6.QtWidgets import QFormLayout, QFrame

from ....core.plan.recipe import LoraEntry
from ..link import Link
from ..state.cards import TEXT, LoraCard, describe_lora
from ..state.session import Session, Topic
from ..state.uses import Use, path_of, title_of, uses_of
from ..state.wording import plain_tip
from ..theme import colours
from .controls import Switch
from .messages import MessageList
from .parts import (
    STRETCH,
    Label,
    Paragraph,
    button,
    column,
    delay,
    framed,
    row,
    scrolled,
    styled,
    tab_through,
)
from .strength import Strength


class Card(QFrame):
    """Dragged by any part that is no control, it changes places with its neighbours."""

    blocks_requested = Signal(object)

    def __init__(self, session: Session, use: Use) -> None:
        super().__init__()
        styled(self, role="card")
        self._session, self._use, self._held = session, use, use
        self._facts_shown: tuple[tuple[str, str], ...] = ()
        self.switch = Switch("Use this LoRA")
        self.title = Label(role="title")
        self.title.setToolTip(plain_tip(str(path_of(use))))
        self.remove = button("", lambda: session.remove_lora(use), "link", "x", "Remove")
        self.strength = Strength("Strength")
        self.text_strength = Strength("Text encoder strength")
        self.follow = button("Use the main strength", lambda: self._set_text(None), "link")
        heading = row(Label("Text encoder", "small"), STRETCH, self.follow)
        self.text_part = framed(column(heading, self.text_strength, spacing=2))
        self.status, self.summary = Label(role="small"), Label(role="small")
        self.summary.elide = Qt.TextElideMode.ElideRight
        self.triggers = Paragraph(role="small")
        self.triggers.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.more = button("Details", self._toggle_facts, "link")
        tip = "Choose the blocks and layers that this LoRA acts on"
        self.blocks = button("Blocks", lambda: self.blocks_requested.emit(use), "link", tip=tip)
        self.title.setCursor(Qt.CursorShape.OpenHandCursor)
        for keys, step in (("Alt+Up", -1), ("Alt+Down", 1)):
            shortcut = QShortcut(QKeySequence(keys), self, lambda step=step: self._move(step))
            shortcut.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
        self._form = QFormLayout(horizontalSpacing=12, verticalSpacing=3)
        self._form.setContentsMargins(0, 2, 0, 0)
        self.facts = framed(self._form)
        self.facts.hide()
        self.messages = MessageList(lambda action: self._edit(**action.edits))
        self.setLayout(
            column(
                row(self.switch, self.title, STRETCH, self.remove),
                self.summary,
                self.strength,
                self.text_part,
                row(self.status, STRETCH, self.blocks, self.more),
                self.triggers,
                self.facts,
                self.messages,
                spacing=6,
                margins=12,
            )
        )
        self.switch.clicked.connect(lambda enabled: self._edit(enabled=enabled))
        self.strength.edited.connect(lambda value: self._edit(strength=value))
        self.text_strength.edited.connect(self._set_text)

    def show_card(self, entry: LoraEntry, card: LoraCard, colour: str) -> None:
        colour = colour if entry.enabled else colours().faint
        self.switch.colour = colour
        self.switch.setChecked(entry.enabled)
        self.switch.update()
        self.title.setText(title := title_of(self._use, card.title))
        self.setAccessibleName(title)
        self.blocks.setVisible(bool(card.facts and self._session.inputs.model))
        self.blocks.setText("Blocks: custom" if entry.block_weights else "Blocks")
        styled(self.title, tone="" if entry.enabled else "muted")
        self.strength.show_value(entry.strength, colour)
        self.text_part.setVisible(card.has_text_part or TEXT in entry.component_strengths)
        self.text_strength.show_value(entry.component_strengths.get(TEXT, entry.strength), colour)
        self.follow.setVisible(TEXT in entry.component_strengths)
        styled(self.status, tone=card.tone).setText(card.status)
        self.summary.setText(card.summary)
        self.triggers.show_text(f"Triggers: {', '.join(card.triggers)}" if card.triggers else "")
        self.messages.show_messages(card.messages)
        self.more.setVisible(bool(card.facts))
        if card.facts != self._facts_shown:
            self._facts_shown = card.facts
            while self._form.rowCount():
                self._form.removeRow(0)
            for label, text in card.facts:
                self._form.addRow(Label(label, "small"), Paragraph(text, "small", "plain"))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._held = self._use
        styled(self, active=event.button() == Qt.MouseButton.LeftButton)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        styled(self, active=False)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self.property("active") and (stack := self.parentWidget()):
            y = stack.mapFromGlobal(event.globalPosition()).y()
            others = (c for c in stack.findChildren(Card) if c._use != self._held and c.isVisible())
            position = sum(c.geometry().center().y() < y for c in others)
            self._held = self._session.move_lora(self._held, position)

    def _move(self, step: int) -> None:
        uses = list(uses_of(self._session.recipe))
        self._session.move_lora(self._use, uses.index(self._use) + step)

    def _toggle_facts(self) -> None:
        self.facts.setVisible(self.facts.isHidden())
        self.more.setText("Details" if self.facts.isHidden() else "Hide details")

    def _set_text(self, value: float | None) -> None:
        entry = uses_of(self._session.recipe)[self._use]
        strengths = {**entry.component_strengths, TEXT: value}
        self._edit(component_strengths={k: v for k, v in strengths.items() if v is not None})

    def _edit(self, **changes: object) -> None:
        self._session.edit_lora(self._use, **changes)


class LoraStack(QFrame):
    add_requested = Signal()
    blocks_requested = Signal(object)

    def __init__(self, link: Link) -> None:
        super().__init__()
        styled(self, role="panel")
        self.setMinimumWidth(290)
        self._session = link.session
        self.cards: dict[Use, Card] = {}
        self._read: set[Use] = set()
        self._shown: dict[Use, object] = {}
        self._newest: Use | None = None
        # A card has its size only once its layout has run.
        self._scrolling = delay(self, 30, self._scroll_to_newest)
        self._list = column()
        self._count = Label(tone="muted")
        hint = Label("Drop LoRAs here", tone="muted")
        hint.setAlignment(Qt.AlignmentFlag.AlignCenter)
        zone = framed(column(hint, margins=20), "drop")
        scroll = self._scroll = scrolled(column(self._list, zone, STRETCH, margins=(12, 0, 12, 12)))
        self._add = button("Add", self.add_requested.emit, "quiet", "plus", "Add LoRAs (Ctrl+L)")
        heading = row(
            Label("LoRAs", "title"), self._count, STRETCH, self._add, margins=(14, 11, 10, 10)
        )
        self.setLayout(column(heading, scroll, spacing=0))
        link.watch(self._refresh, Topic.RECIPE, Topic.INPUTS)

    def retint(self) -> None:
        self._refresh()

    def _refresh(self) -> None:
        session = self._session
        entries = uses_of(session.recipe)
        for use in self.cards.keys() - entries.keys():
            gone = self.cards.pop(use)
            self._list.removeWidget(gone)
            gone.hide()
            gone.deleteLater()
        shown, is_reordered = {}, list(entries) != list(self._shown)
        for position, (use, entry) in enumerate(entries.items()):
            if use not in self.cards:
                self.cards[use] = Card(session, use)
                self.cards[use].blocks_requested.connect(self.blocks_requested)
            card, lora = self.cards[use], session.inputs.loras.get(use)
            if self._list.indexOf(card) != position:
                self._list.insertWidget(position, card)
            shown[use] = entry, lora, (colour := colours().lora(position))
            if shown[use] != self._shown.get(use):
                before = card.messages.messages
                card.show_card(entry, describe_lora(entry, lora), colour)
                is_reordered |= card.messages.messages != before
        self._shown = shown
        if is_reordered:
            tab_through(self._add, (self.cards[use] for use in entries))
        newest = [use for use in entries if use in session.inputs.loras.keys() - self._read]
        self._read = set(session.inputs.loras)
        if newest:
            self._newest = newest[-1]
            self._scrolling.start()
        self._count.setText(str(len(entries) or ""))

    def _scroll_to_newest(self) -> None:
        if self._newest and self._newest in self.cards:
            self._scroll.ensureWidgetVisible(self.cards[self._newest], 0, 0)
