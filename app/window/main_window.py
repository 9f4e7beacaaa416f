"""The window's frame: its panels, drops and shortcuts."""

from __future__ import annotations

import os
from pathlib import Path

from PySide6.QtCore import QEvent, QMimeData, QSize, Qt
from PySide6.QtGui import (
    QCloseEvent,
    QDragEnterEvent,
    QDragLeaveEvent,
    QDragMoveEvent,
    QDropEvent,
    QKeySequence,
    QShortcut,
)
from PySide6.QtWidgets import (
    QApplication,
    QFileDialog,
    QMainWindow,
    QStackedWidget,
    QWidget,
)

from ...core.units import counted
from .link import Link
from .menus import Menus
from .pages import Pages, library_panel
from .state.session import Topic
from .state.uses import Use
from .theme import apply_theme, colours, theme_named
from .widgets.dialogs import is_agreed
from .widgets.drops import accept_as_copy, local_files
from .widgets.header import Header
from .widgets.key_tree import KeyTree
from .widgets.lazy import LazyPage
from .widgets.lora_stack import LoraStack
from .widgets.messages import MessageList
from .widgets.output_bar import OutputBar
from .widgets.parts import (
    Paragraph,
    button,
    column,
    delay,
    framed,
    splitter,
    styled,
)
from .widgets.welcome import Welcome

_GAP = 10
_IDLE_MS, _KEEP_MS = 600, 2000
_MOST_NOTICES = 3
_USUAL_SIZE = QSize(1440, 900)
_PANES = {"rows": [330, 640], "columns": [250, 1000, 310]}


class MainWindow(QMainWindow):
    def __init__(self) -> None:
        super().__init__()
        self.setAcceptDrops(True)
        link = self.link = Link(self)
        session = self.session = link.session

        self.notices = MessageList(session.take, session.dismiss)
        self._more_notices = Paragraph(role="small")
        self.welcome = Welcome(link, self.choose_files, self.choose_folder)
        self.key_tree, self.tabs = KeyTree(link), Pages(link)
        self.library = LazyPage(link, library_panel)
        self.library.setMinimumWidth(220)
        self.job_panel = self.tabs.jobs
        self.stack = LoraStack(link)
        self.stack.add_requested.connect(lambda: self.choose_files(as_loras=True))
        self.stack.blocks_requested.connect(self._show_blocks)
        self.output_bar = OutputBar(link)
        tip = "Browse your models and LoRAs (Ctrl+B)"
        self.library_switch = button("Library", None, "quiet", "books", tip)
        self.library_switch.setCheckable(True)
        self.library_switch.toggled.connect(self.library.setVisible)
        self.menus = Menus(self)
        opening = button("Open", self.choose_files, "quiet", "file-plus", "Open files (Ctrl+O)")
        self.header = Header(link, self.menus, self.library_switch, opening)

        self._top, self._tab_panel = QStackedWidget(), framed(column(self.tabs), "panel")
        self._top.addWidget(self.welcome)
        self._top.addWidget(self.key_tree)
        rows = zip((self._top, self._tab_panel), _PANES["rows"], strict=True)
        workbench = splitter(Qt.Orientation.Vertical, dict(rows))
        columns = zip((self.library, workbench, self.stack), _PANES["columns"], strict=True)
        body = splitter(Qt.Orientation.Horizontal, dict(columns))
        body.setStretchFactor(1, 1)
        self._splitters = {"rows": workbench, "columns": body}
        layout = column(
            self.header,
            self.notices,
            self._more_notices,
            body,
            self.output_bar,
            spacing=_GAP,
            margins=(12, 8, 12, 12),
        )
        layout.setStretchFactor(body, 1)
        self.setCentralWidget(content := framed(layout))
        content.setFocus()
        QShortcut(QKeySequence("Esc"), self, session.cancel)
        self._restore_layout()
        QApplication.styleHints().colorSchemeChanged.connect(self._follow_theme)

        self._idle = delay(self, _IDLE_MS, self.warm_up)
        self._is_warm = False
        link.watch(self._wait_for_idle, *Topic)
        keeping = delay(self, _KEEP_MS, session.document.keep_copy)
        link.watch(keeping.start, Topic.RECIPE, Topic.DOCUMENT)
        link.watch(self._show_page, Topic.RECIPE, Topic.INPUTS, Topic.JOB, Topic.DOCUMENT)
        link.watch(self._show_notices, Topic.NOTICES)

    def _restore_layout(self) -> None:
        settings, room = self.session.settings, self.screen().availableSize()
        sizes = {k: [max(1, min(n, 1 << 14)) for n in v] for k, v in settings.layout.items()}
        size = sizes.get("window", [])
        self.resize(room.boundedTo(QSize(*size) if len(size) == 2 else _USUAL_SIZE))
        if settings.maximised:
            self.setWindowState(Qt.WindowState.WindowMaximized)
        for name, panes in self._splitters.items():
            if len(sizes.get(name, ())) == panes.count():
                panes.setSizes(sizes[name])
        self.library.hide()
        if settings.show_library:
            # The window is painted first.
            delay(self, 1, lambda: self.library_switch.setChecked(True)).start()

    def remember_layout(self) -> None:
        settings, size = self.session.settings, self.normalGeometry().size()
        settings.maximised = self.isMaximized()
        settings.show_library = self.library_switch.isChecked()
        settings.layout["window"] = [size.width(), size.height()]
        for name, panes in self._splitters.items():
            usual = settings.layout.get(name, [])
            usual = usual if len(usual) == panes.count() else _PANES[name]
            if sum(map(bool, sizes := panes.sizes())) > 1:  # a hidden pane has none
                settings.layout[name] = [new or old for new, old in zip(sizes, usual, strict=True)]

    def set_theme(self, name: str) -> None:
        self.session.settings.theme = name
        self._follow_theme()

    def _follow_theme(self) -> None:
        theme, application = theme_named(self.session.settings.theme), QApplication.instance()
        if theme is not colours() and isinstance(application, QApplication):
            apply_theme(application, theme)

    def search_library(self) -> None:
        self.library_switch.setChecked(True)
        self.library.panel.search.take_focus()

    def _show_blocks(self, use: Use) -> None:
        self.tabs.reveal(self.tabs.blocks)
        self.tabs.blocks.panel.show_lora(use)

    def choose_files(self, *, as_loras: bool = False) -> None:
        title = "Add LoRAs" if as_loras else "Open a model, LoRAs, a recipe or a workflow"
        names, _ = QFileDialog.getOpenFileNames(self, title)
        self.session.open(map(Path, names), as_loras=as_loras)

    def choose_folder(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Open a model's or LoRA's folder"):
            self.session.open([Path(name)])

    def warm_up(self) -> None:
        self._is_warm = True
        self._idle.stop()
        self.job_panel.prepare_plot()
        self.session.warm_up()

    def _wait_for_idle(self) -> None:
        if not self._is_warm:
            self._idle.start()

    def _show_page(self) -> None:
        session = self.session
        model, recipe, document = session.inputs.model, session.recipe, session.document
        self._top.setCurrentIndex(1 if model else 0)
        self._tab_panel.setVisible(bool(model or session.queue.jobs))
        self.stack.setVisible(bool(recipe.model or recipe.loras))
        self.output_bar.setVisible(bool(recipe.model or recipe.loras or session.queue.jobs))
        name = model and model.checkpoint.name
        if document.path:
            name = f"{document.path.name}*" if document.is_unsaved else document.path.name
        self.setWindowTitle(f"{name} – Tensorweld" if name else "Tensorweld")

    def _show_notices(self) -> None:
        notices = self.session.notices
        self.notices.show_messages(notices[:_MOST_NOTICES])
        hidden = max(0, len(notices) - _MOST_NOTICES)
        more = f"{counted(hidden, 'more message')}. Dismiss these to see the rest."
        self._more_notices.show_text(more if hidden else "")

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.ActivationChange and self.isActiveWindow():
            self.session.look_again()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        self.dragMoveEvent(event)
        if event.source():  # refusing a drag as it starts in the library would end it
            event.accept()

    def dragMoveEvent(self, event: QDragMoveEvent) -> None:
        data, is_on_library = event.mimeData(), self._is_on(self.library, event)
        is_wanted = local_files(data) or (data.hasText() and not data.hasUrls())
        if not is_wanted or (event.source() and is_on_library) or not accept_as_copy(event):
            event.ignore()
            self._mark_targets()
        elif self._is_on(self.stack, event):
            self._mark_targets(self.stack)
        else:
            self._mark_targets(self.welcome, self.key_tree)

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        self._mark_targets()

    def dropEvent(self, event: QDropEvent) -> None:
        self._mark_targets()
        if not accept_as_copy(event):
            return
        on_library = local_files(event.mimeData()) if self._is_on(self.library, event) else []
        # pathlib's own test raises for a folder that may not be read.
        if folders := list(filter(os.path.isdir, on_library)):
            self.session.shelf.change_folders(add=folders)
        else:
            self.take(event.mimeData(), as_loras=self._is_on(self.stack, event))

    def take(self, data: QMimeData, *, as_loras: bool = False) -> None:
        """Files, or else a prompt or workflow, that were dropped or pasted."""
        if paths := local_files(data):
            self.session.open(paths, as_loras=as_loras)
        else:
            self.session.mixes.paste(data.text())

    def _is_on(self, panel: QWidget, event: QDropEvent) -> bool:
        point = panel.mapFrom(self, event.position().toPoint())
        return panel.isVisible() and panel.rect().contains(point)

    def _mark_targets(self, *targets: QWidget) -> None:
        for panel in (self.welcome, self.key_tree, self.stack):
            styled(panel, active=panel in targets)

    def closeEvent(self, event: QCloseEvent) -> None:
        pending = counted(len(self.session.queue.pending), "job")
        question = f"Stop {pending} and close? What is unfinished will not be written."
        if self.session.is_running and not is_agreed(self, question):
            event.ignore()
            return
        self.remember_layout()
        self.hide()
        self.session.close()
