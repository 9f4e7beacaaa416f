"""The output's metadata: the model's own, with the person's edits."""

from __future__ import annotations

from PySide6.QtCore import QSignalBlocker, Qt, QTimer
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QTableWidget, QTableWidgetItem

from ....core.plan.embedded import HISTORY, RECIPE, is_editable
from ..link import Link
from ..state.session import Topic
from ..state.wording import Message
from ..theme import colours
from .controls import Tick, line_edit
from .lazy import Page
from .parts import STRETCH, button, column, row
from .tables import ROW_HEIGHT

_LONGEST_EDITED = 30_000
_USUAL = (
    "modelspec.title",
    "modelspec.author",
    "modelspec.description",
    "modelspec.trigger_phrase",
)


class MetadataPanel(Page):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.keys: list[str] = []
        self._shown: object = None
        table = self.table = QTableWidget(0, 2)
        table.setAccessibleName("Metadata")
        table.setHorizontalHeaderLabels(["Entry", "Value (double-click to edit)"])
        table.setShowGrid(False)
        table.setWordWrap(False)
        table.setTabKeyNavigation(False)
        table.setSelectionBehavior(QTableWidget.SelectionBehavior.SelectRows)
        table.verticalHeader().hide()
        table.verticalHeader().setDefaultSectionSize(ROW_HEIGHT + 4)
        table.horizontalHeader().setDefaultAlignment(Qt.AlignmentFlag.AlignLeft)
        table.horizontalHeader().setStretchLastSection(True)
        table.setColumnWidth(0, 250)
        self.name, self.value = line_edit("New entry", "New entry"), line_edit("Its value", "Value")
        self.record = Tick("Embed the recipe")
        self.record.setToolTip(
            "With it, the output can be reopened. It holds file names but no folders."
        )
        tools = (
            button("Add", self._add, "quiet", "plus"),
            button("Remove", self._remove, "quiet", "x", "Leave the selected entries out"),
            button("Reset", lambda: self.session.edit(metadata={}), "quiet"),
        )
        footer = row(self.name, self.value, *tools, STRETCH, self.record, spacing=4)
        self.setLayout(column(table, footer, margins=(12, 4, 12, 10)))
        self.value.returnPressed.connect(self._add)
        self.record.clicked.connect(self._set_recording)
        table.itemChanged.connect(self._edited)
        self.watch(self.retint, Topic.RECIPE, Topic.INPUTS)

    @property
    def _own(self) -> dict[str, str]:
        model = self.session.inputs.model
        return dict(model.checkpoint.metadata) if model else {}

    def retint(self) -> None:
        edits, theme = self.session.recipe.metadata, colours()
        if (shown := (edits, self.session.inputs.model, theme)) == self._shown:
            return
        self._shown = shown
        entries = (
            dict.fromkeys(_USUAL, "")
            | self._own
            | {k: v for k, v in edits.items() if v is not None}
        )
        self.keys = [key for key in entries if key not in (RECIPE, HISTORY)]
        self.record.setChecked(RECIPE not in edits)
        with QSignalBlocker(self.table):
            self.table.setRowCount(len(self.keys))
            for place, key in enumerate(self.keys):
                is_removed, text = edits.get(key, "") is None, entries[key]
                can_edit = is_editable(key) and len(text) <= _LONGEST_EDITED
                if key in edits:
                    colour = theme.faint if is_removed else theme.accent
                else:
                    colour = theme.text if text and can_edit else theme.muted
                for position, content in enumerate((key, text[:_LONGEST_EDITED])):
                    item, font = QTableWidgetItem(content), self.font()
                    font.setStrikeOut(is_removed)
                    item.setFont(font)
                    item.setForeground(QColor(colour))
                    if not (position and can_edit):
                        item.setFlags(item.flags() & ~Qt.ItemFlag.ItemIsEditable)
                    self.table.setItem(place, position, item)

    def _change(self, changes: dict[str, str | None]) -> None:
        if fixed := [key for key in changes if not is_editable(key)]:
            self.session.notify(
                Message("warning", f"Loaders depend on {fixed[0]}, so it cannot be edited.")
            )
            return
        edits, own = {**self.session.recipe.metadata, **changes}, self._own
        self.session.edit(
            metadata={k: v for k, v in edits.items() if k not in changes or v != own.get(k)}
        )

    def _edited(self, item: QTableWidgetItem) -> None:
        # The edit refills the table, which must wait until this item is done with.
        changes = {self.keys[item.row()]: item.text() or None}
        QTimer.singleShot(0, self, lambda: self._change(changes))

    def _add(self) -> None:
        if key := self.name.text().strip():
            self._change({key: self.value.text()})
            self.name.clear()
            self.value.clear()

    def _remove(self) -> None:
        self._change({self.keys[each.row()]: None for each in self.table.selectedIndexes()})

    def _set_recording(self, is_on: bool) -> None:
        edits = {
            k: v for k, v in self.session.recipe.metadata.items() if k not in (RECIPE, HISTORY)
        }
        self.session.edit(metadata=edits if is_on else edits | dict.fromkeys((RECIPE, HISTORY)))
