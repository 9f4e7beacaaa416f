"""The empty window: a drop zone that says what to drop."""

from __future__ import annotations

from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QLabel

from ..link import Link
from ..state.session import Topic
from ..theme import logo
from .parts import STRETCH, Label, Paragraph, button, column, row, styled


class Welcome(QFrame):
    def __init__(
        self, link: Link, open_files: Callable[[], object], open_folder: Callable[[], object]
    ) -> None:
        super().__init__()
        styled(self, role="drop")
        self._session = link.session
        mark = QLabel()
        mark.setPixmap(logo().pixmap(72, 72))
        self._title = Label(role="hero")
        hint = Paragraph(
            "A safetensors file, a sharded set or a Hugging Face folder, with any number of LoRAs."
            "\nEach file is recognised by its content, and none is changed.",
            tone="muted",
        )
        for label in (mark, self._title, hint):
            label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.example = button("Try an example", link.session.open_example)
        files = button("Open files…", open_files, "primary")
        buttons = row(STRETCH, files, button("Open folder…", open_folder), self.example, STRETCH)
        self.restore = button("Restore unsaved work", link.session.document.recover, "link")
        restore = row(STRETCH, self.restore, STRETCH)
        self.setLayout(
            column(STRETCH, mark, 12, self._title, hint, 18, buttons, 6, restore, STRETCH)
        )
        link.watch(self._refresh, Topic.RECIPE, Topic.NOTICES, Topic.PREVIEW)

    def _refresh(self) -> None:
        session = self._session
        if session.opener.arriving or (session.recipe.model and not session.preview.refusal):
            self._title.setText("Reading…")
        else:
            has_loras = bool(session.recipe.loras)
            self._title.setText("Now drop the model" if has_loras else "Drop a model and its LoRAs")
        self.restore.setVisible(bool(session.document.recoverable and not session.history.past))
        self.example.setVisible(not session.recipe.loras)
