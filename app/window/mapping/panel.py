"""The editor beside the diagram and tables, all following one hover and one selection."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QButtonGroup, QFileDialog, QStackedWidget, QWidget

from ....core.aoa import AoaError
from ....core.plan.recipe import AoaSource
from ....core.plan.slice_table import table_csv, table_json
from ..link import Link
from ..state.outputs import starting_programs
from ..state.session import Topic
from ..state.slices import Focus
from ..state.status import program_messages
from ..state.wording import plain_tip
from ..widgets.dialogs import ask_where_to_save
from ..widgets.messages import MessageList
from ..widgets.parts import (
    STRETCH,
    button,
    column,
    framed,
    menu_button,
    row,
    splitter,
)
from .diagram_view import DiagramView
from .editor import Editor
from .slice_tables import FateTable, SliceTable

Entries = Iterator[tuple[str, Callable[[], object]]]
_EXPORTS = {
    ".svg": "Diagram as SVG…",
    ".png": "Diagram as PNG…",
    ".csv": "Table as CSV…",
    ".json": "Table as JSON…",
    ".aoa": "Program…",
}


class MappingPanel(QWidget):
    def __init__(self, link: Link) -> None:
        super().__init__()
        session = self._session = link.session
        self._text = ""
        self._is_loading = False
        self.editor, self.problems = Editor(), MessageList()
        self.start_from = menu_button("Start from", "file-text", self._starting_points)
        tip = "Run the program backwards"
        self.reverse = button("Reverse", self._toggle_reverse, "quiet", "arrows-left-right", tip)
        self.like = button("Like…", self._toggle_like, "quiet", "copy")
        tools = row(self.start_from, self.reverse, self.like, STRETCH, spacing=2)
        left = column(tools, self.editor, self.problems, spacing=6)
        left.setStretchFactor(self.editor, 1)

        self.diagram = DiagramView(session)
        self.table, self.fates = SliceTable(session), FateTable(session)
        self.views = QStackedWidget()
        self.switches = QButtonGroup(self)
        for title, view in (("Diagram", self.diagram), ("Table", self.table), ("Keys", self.fates)):
            self.switches.addButton(button(title, None, "quiet"), self.views.addWidget(view))
        for each in (self.reverse, self.like, *self.switches.buttons()):
            each.setCheckable(True)
        self.switches.button(0).setChecked(True)
        self.switches.idClicked.connect(self.views.setCurrentIndex)
        self.exports = menu_button("Export", "export", self._export_entries)
        heading = row(*self.switches.buttons(), STRETCH, self.exports, spacing=2)
        right = column(heading, self.views, spacing=6)
        halves = splitter(Qt.Orientation.Horizontal, {framed(left): 350, framed(right): 650})
        self.setLayout(column(halves, margins=(10, 6, 8, 10)))

        self.editor.textChanged.connect(self._typed)
        self.editor.pointed.connect(lambda line: session.point_at(self._around(line)))
        self.editor.picked.connect(lambda line: session.select(self._around(line)))
        link.watch(self._show_program, Topic.RECIPE)
        link.watch(self._show_preview, Topic.PREVIEW)
        link.watch(self._follow_selection, Topic.SELECTION)
        link.watch(self._mark, Topic.HOVER)

    def export(self, path: Path, suffix: str) -> None:
        slices = self.diagram.slices
        if suffix == ".aoa":
            self._session.export(path, self._text.encode)
        elif slices and suffix in (".csv", ".json"):
            table = table_csv if suffix == ".csv" else table_json
            self._session.export(path, partial(table, slices.plan))
        elif slices:
            self._session.export(path, partial(bytes, self.diagram.picture(suffix)))

    def _show_program(self) -> None:
        program = self._session.recipe.aoa or AoaSource("")
        if program.text != self._text:
            self._text, self._is_loading = program.text, True
            self.editor.replace_text(program.text)
            self._is_loading = False
        self.reverse.setChecked(program.reverse)
        self.like.setChecked(program.like is not None)
        self.like.setToolTip(
            plain_tip(
                f"The output must have the keys and shapes of {program.like.name}. "
                "Click to lift that."
            )
            if program.like
            else "Choose a model whose keys and shapes the output must have"
        )

    def _show_preview(self) -> None:
        session = self._session
        slices, model = session.preview.slices, session.inputs.model
        if slices:
            self.editor.keys = slices.program_inputs
            for table in (self.table, self.fates):
                table.show_slices(slices)
            dropped = len(slices.plan.dropped)
            self.switches.button(2).setText(f"Keys ({dropped:,} dropped)" if dropped else "Keys")
        elif model and not self.editor.keys:
            self.editor.keys = model.keys.keys
        before = self.diagram.slices
        self.diagram.show_slices(slices)
        if slices and not (before and before.patches) and not session.selection.sources:
            self.diagram.reveal(Focus(frozenset(slices.patches)))
        if (
            isinstance(error := session.preview.mapping_refusal, AoaError)
            and not self.editor.hasFocus()
        ):
            self.editor.reveal(error.line)
        self.exports.setEnabled(slices is not None or bool(self._text))
        self.problems.show_messages(program_messages(session.preview))
        if slices and self.editor.hasFocus():
            session.select(self._around(self.editor.line))
        self._mark()

    def _follow_selection(self) -> None:
        selection, slices = self._session.selection, self._session.preview.slices
        for view in (self.diagram, self.table, self.fates):
            if selection.origin is not view:
                view.reveal(selection)
        if slices and selection.origin is not self.editor and (lines := slices.lines_of(selection)):
            self.editor.reveal(min(lines))
        self._mark()

    def _mark(self) -> None:
        session = self._session
        slices, error = session.preview.slices, session.preview.mapping_refusal
        lines = [slices.lines_of(f) if slices else () for f in (session.selection, session.hover)]
        self.editor.mark(error if isinstance(error, AoaError) else None, *lines)
        for view in (self.diagram, self.table, self.fates):
            view.viewport().update()

    def _around(self, line: int) -> Focus:
        slices = self._session.preview.slices
        return slices.around_line(line, self.editor) if slices and line else Focus()

    def _typed(self) -> None:
        if not self._is_loading and (text := self.editor.toPlainText()) != self._text:
            self._text = text
            self._session.edit_program(text=text)

    def _toggle_reverse(self) -> None:
        self._session.edit_program(reverse=self.reverse.isChecked())

    def _toggle_like(self) -> None:
        name = ""
        if self.like.isChecked():
            name, _ = QFileDialog.getOpenFileName(self, "The model to imitate")
        self._session.edit_program(like=Path(name) if name else None)
        self._show_program()

    def _starting_points(self) -> Entries:
        session = self._session
        if opened := session.inputs.model:
            for title, program in starting_programs(opened.model):
                yield title, partial(session.edit, aoa=program, layout=None)
        yield "A file…", self._open_program
        yield "Nothing", partial(session.edit, aoa=None)

    def _open_program(self) -> None:
        if name := QFileDialog.getOpenFileName(self, "Open a program", filter="*.aoa")[0]:
            self._session.open([Path(name)])

    def _export_entries(self) -> Entries:
        for suffix, title in _EXPORTS.items():
            if self._text if suffix == ".aoa" else self._session.preview.slices:
                yield title, partial(self._ask_and_export, suffix)

    def _ask_and_export(self, suffix: str) -> None:
        folder = (self._session.recipe.output or Path()).parent
        if path := ask_where_to_save(self, "Export", folder / f"mapping{suffix}"):
            self.export(path, suffix)
