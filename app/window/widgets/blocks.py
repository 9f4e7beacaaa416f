"""One LoRA's block weights: drawn, typed by layer type or component, pasted, or from a preset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from PySide6.QtWidgets import QFormLayout, QInputDialog

from ....core.adapters import COMPONENT_TITLES
from ....core.errors import RefusalError
from ....core.families.component import TEXT_ENCODERS
from ....core.plan.block_lists import INPUT_LAYERS, OUTPUT_LAYERS
from ....core.plan.block_presets import presets, read_weights, save_preset, user_presets
from ....core.plan.block_weights import NO_WEIGHTS, BlockWeights
from ....core.plan.blocks import Blocks, blocks_of
from ....core.plan.recipe import LoraEntry
from ..link import Link
from ..state.session import Topic
from ..state.uses import Use, title_of, uses_of
from ..state.wording import refusal_message
from ..theme import colours
from .controls import Choice, NumberBox, RecipeLine
from .equaliser import Equaliser
from .lazy import Page
from .messages import MessageList
from .parts import (
    STRETCH,
    Hint,
    Label,
    button,
    column,
    framed,
    menu_button,
    row,
    scrolled,
    styled,
    tab_through,
)

_HOW = "Drag across the bars to weight each block"
_BAND_TITLES = {
    **{role: COMPONENT_TITLES[role].removesuffix(" text encoder") for role in TEXT_ENCODERS},
    INPUT_LAYERS: "input layers",
    OUTPUT_LAYERS: "output layers",
}


class BlocksPanel(Page):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._chosen: Use | None = None
        self._listed: Blocks | None = None
        self.boxes: dict[str, NumberBox] = {}
        self.lora = Choice("LoRA to weight")
        self.lora.setMaximumWidth(220)
        self.readout, self.hint, self.problems = Label(_HOW, tone="muted"), Hint(), MessageList()
        self.equaliser = Equaliser()
        self.text = RecipeLine(
            "Block weights as text", "Paste a list such as 1,0,0,1,… or type rules such as mlp=0.5"
        )
        self.presets = menu_button("Presets", "caret-down", self._preset_entries)
        tools = (
            button(
                "All off",
                self._silence,
                "quiet",
                tip="Set every block to 0, then draw those to keep",
            ),
            button("Reset", self._reset, "quiet"),
            self.presets,
        )
        self._form = QFormLayout(horizontalSpacing=8, verticalSpacing=3)
        self._form.setContentsMargins(0, 4, 4, 0)
        side = self._side = scrolled(self._form)
        side.setFixedWidth(172)
        heading = row(self.lora, 10, self.readout, STRETCH, *tools, spacing=2)
        middle = row(column(self.equaliser, self.text, spacing=4), side, spacing=14)
        self._body = framed(column(heading, middle, self.problems, spacing=6))
        self.setLayout(column(self._body, self.hint, margins=(12, 8, 8, 10)))
        self.lora.chosen.connect(self.show_lora)
        self.equaliser.drawn.connect(self._draw)
        self.equaliser.pointed.connect(lambda text: self.readout.setText(text or _HOW))
        self.text.typed.connect(self._typed)
        self.watch(self.retint, Topic.RECIPE, Topic.INPUTS)

    def show_lora(self, use: Use) -> None:
        self._chosen = use
        self.text.setModified(False)
        self.retint()

    @property
    def _use(self) -> Use:
        uses = uses_of(self.session.recipe)
        return self._chosen if self._chosen and self._chosen in uses else next(iter(uses))

    @property
    def _entry(self) -> LoraEntry:
        return uses_of(self.session.recipe)[self._use]

    @property
    def _blocks(self) -> Blocks:
        assert self.session.inputs.target
        return blocks_of(self.session.inputs.target)

    @property
    def _weights(self) -> BlockWeights:
        """Weights that were made for another model give way to an edit."""
        try:
            self._blocks.check(self._entry.block_weights)
        except RefusalError:
            return NO_WEIGHTS
        return self._entry.block_weights

    def retint(self) -> None:
        loras = list(uses_of(self.session.recipe))
        is_ready = bool(loras and self.session.inputs.model)
        self._body.setVisible(is_ready)
        self.hint.show_text("" if is_ready else "Add a LoRA to choose the blocks that it acts on.")
        if not is_ready:
            return
        entry, blocks, weights = self._entry, self._blocks, self._weights
        self.lora.offer(((use, title_of(use)) for use in loras), self._use)
        if blocks is not self._listed:
            self._list_boxes(blocks)
        curve = blocks.curve(weights)
        colour = colours().lora(loras.index(self._use))
        self.equaliser.show_curve({name: curve[name] for name in blocks.names}, colour)
        values = curve | dict(blocks.layer_rules(weights))
        for selector, box in self.boxes.items():
            box.show_value(values.get(selector, 1.0))
        if self.text.show_value(str(entry.block_weights)):
            self.text.setCursorPosition(0)
            self._attempt(lambda: blocks.check(entry.block_weights))

    def _list_boxes(self, blocks: Blocks) -> None:
        self._listed = blocks
        while self._form.rowCount():
            self._form.removeRow(0)
        bands = {site.band for site in blocks.sites.values()}
        selectors = [
            *blocks.layer_types,
            *(band for band in _BAND_TITLES if band in bands),
        ]
        self.boxes = {}
        for selector in selectors:
            title = _BAND_TITLES.get(selector, selector.replace("_", " "))
            box = self.boxes[selector] = NumberBox(f"Weight of {title}", 52)
            box.edited.connect(partial(self._weigh, selector))
            self._form.addRow(Label(title, "small"), styled(box, role="compact"))
        tab_through(self.text, [self._side])

    def _set(self, weights: BlockWeights) -> None:
        self.session.edit_lora(self._use, block_weights=weights)

    def _draw(self, changes: Mapping[str, float]) -> None:
        self._set(self._blocks.with_curve(self._weights, changes))

    def _reset(self) -> None:
        self._set(NO_WEIGHTS)
        self.show_lora(self._use)

    def _silence(self) -> None:
        self.text.setModified(False)
        self._draw({"all": 0.0})

    def _weigh(self, selector: str, weight: float) -> None:
        if selector in self._blocks.layer_types:
            weights = self._weights
            others = self._blocks.layer_rules(weights.with_rule(selector, None))
            self._set(weights.with_rule(selector, weight if weight != 1 or others else None))
        else:
            self._draw({selector: weight})

    def _typed(self, text: str) -> None:
        def apply() -> None:
            self._blocks.check(weights := read_weights(text))
            self._set(weights)

        self._attempt(apply)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except RefusalError as refusal:
            self.problems.show_messages([refusal_message(refusal)])
        else:
            self.problems.show_messages([])

    def _preset_entries(self) -> Iterator[tuple[str, Callable[[], object]]]:
        self.text.setModified(False)
        try:
            fitting, own = presets(self.session.inputs.target), user_presets()
        except RefusalError as refusal:
            self.session.complain(refusal)
            return
        yield from ((name, partial(self._set, weights)) for name, weights in fitting.items())
        yield "Save as a preset…", self._ask_name
        for name, weights in own.items():
            if str(weights) == str(self._entry.block_weights):
                yield f"Delete {name}", partial(self._attempt, partial(save_preset, name, None))

    def _ask_name(self) -> None:
        name, is_given = QInputDialog.getText(self, "Save as a preset", "Name")
        if is_given:
            self._attempt(partial(save_preset, name, self._entry.block_weights))
