"""The window's frame: its panels, drops and shortcuts."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import QMimeData, QSize, Qt, QTimer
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
    QFileDialog,
    QLabel,
    QMainWindow,
    QMessageBox,
    QStackedWidget,
    QTabWidget,
    QWidget,
)

from .link import Link
from .mapping.panel import MappingPanel
from .state.jobs import Job
from .state.session import Topic
from .theme import logo
from .widgets.job_panel import JobPanel
from .widgets.key_tree import KeyTree
from .widgets.lora_stack import LoraStack
from .widgets.messages import MessageList
from .widgets.output_bar import OutputBar
from .widgets.parts import STRETCH, Label, button, column, framed, row, splitter, styled
from .widgets.welcome import Welcome

_GAP = 10
_IDLE_MS = 600
_MOST_NOTICES = 3


class MainWindow(QMainWindow):
    def __init__(self) -> None:
        super().__init__()
        self.setAcceptDrops(True)
        self.resize(self.screen().availableSize().boundedTo(QSize(1440, 900)))
        link = self.link = Link(self)
        session = self.session = link.session
        self._shown_job: Job | None = None

        self.notices = MessageList(lambda action: session.edit(**action.edits), session.dismiss)
        self.welcome = Welcome(link, self.choose_files, self.choose_folder)
        self.key_tree = KeyTree(link)
        self.mapping, self.job_panel = MappingPanel(link), JobPanel(link)
        self.tabs = QTabWidget()
        self.tabs.addTab(self.mapping, "Mapping")
        self.tabs.addTab(self.job_panel, "Job")
        self.stack = LoraStack(link)
        self.stack.add_requested.connect(lambda: self.choose_files(as_loras=True))
        self.output_bar = OutputBar(link)

        tab_panel = framed(column(self.tabs), "panel")
        workbench = splitter(Qt.Orientation.Vertical, {self.key_tree: 380, tab_panel: 560})
        self._pages = QStackedWidget()
        self._pages.addWidget(self.welcome)
        self._pages.addWidget(workbench)
        body = splitter(Qt.Orientation.Horizontal, {self._pages: 1000, self.stack: 330})
        body.setStretchFactor(0, 1)
        layout = column(
            self._header(),
            self.notices,
            body,
            self.output_bar,
            spacing=_GAP,
            margins=(12, 8, 12, 12),
        )
        layout.setStretchFactor(body, 1)
        self.setCentralWidget(content := framed(layout))
        content.setFocus()
        self._add_shortcuts()

        self._idle = QTimer(self, singleShot=True, interval=_IDLE_MS)
        self._idle.timeout.connect(self.warm_up)
        self._is_warm = False
        link.watch(self._wait_for_idle, *Topic)
        link.watch(self._show_page, Topic.RECIPE, Topic.INPUTS)
        link.watch(self._show_notices, Topic.NOTICES)
        link.watch(self._show_job, Topic.JOB)

    def _header(self) -> QWidget:
        mark = QLabel()
        mark.setPixmap(logo().pixmap(22, 22))
        tools = (
            button("Open", self.choose_files, "quiet", "file-plus", "Open files (Ctrl+O)"),
            button("Open folder", self.choose_folder, "quiet", "folder-open", "Ctrl+Shift+O"),
        )
        name = Label("Tensorweld", "title")
        return framed(row(mark, 4, name, STRETCH, *tools, spacing=4, margins=(2, 0, 0, 0)))

    def _add_shortcuts(self) -> None:
        actions: dict[str, Callable[[], object]] = {
            "Ctrl+O": self.choose_files,
            "Ctrl+Shift+O": self.choose_folder,
            "Ctrl+L": lambda: self.choose_files(as_loras=True),
            "Ctrl+F": lambda: (self.key_tree.filter.setFocus(), self.key_tree.filter.selectAll()),
            "Ctrl+Return": self.output_bar.start_job,
            "Ctrl+Enter": self.output_bar.start_job,
            "Esc": self.session.cancel,
            "Ctrl+Q": self.close,
        }
        for position in range(self.tabs.count()):
            actions[f"Ctrl+{position + 1}"] = lambda tab=position: self.tabs.setCurrentIndex(tab)
        for keys, action in actions.items():
            QShortcut(QKeySequence(keys), self, action)

    def choose_files(self, *, as_loras: bool = False) -> None:
        title = "Add LoRAs" if as_loras else "Open a model, LoRAs or an AOA program"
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
        model, recipe = self.session.inputs.model, self.session.recipe
        self._pages.setCurrentIndex(1 if model else 0)
        for panel in (self.stack, self.output_bar):
            panel.setVisible(bool(recipe.model or recipe.loras))
        self.setWindowTitle(f"{model.checkpoint.name} – Tensorweld" if model else "Tensorweld")

    def _show_notices(self) -> None:
        self.notices.show_messages(self.session.notices[:_MOST_NOTICES])

    def _show_job(self) -> None:
        if self.session.job is not self._shown_job:
            self._shown_job = self.session.job
            self.tabs.setCurrentWidget(self.job_panel)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        self.dragMoveEvent(event)

    def dragMoveEvent(self, event: QDragMoveEvent) -> None:
        if _local_files(event.mimeData()):
            event.setDropAction(Qt.DropAction.CopyAction)
            event.accept()
            is_on_stack = self._is_on_stack(event)
            self._mark_targets(*([self.stack] if is_on_stack else [self.welcome, self.key_tree]))

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        self._mark_targets()

    def dropEvent(self, event: QDropEvent) -> None:
        self._mark_targets()
        self.session.open(_local_files(event.mimeData()), as_loras=self._is_on_stack(event))
        # Accepting a move would tell a file manager to delete the original.
        event.setDropAction(Qt.DropAction.CopyAction)
        event.accept()

    def _is_on_stack(self, event: QDropEvent) -> bool:
        point = self.stack.mapFrom(self, event.position().toPoint())
        return self.stack.isVisible() and self.stack.rect().contains(point)

    def _mark_targets(self, *targets: QWidget) -> None:
        for panel in (self.welcome, self.key_tree, self.stack):
            styled(panel, active=panel in targets)

    def closeEvent(self, event: QCloseEvent) -> None:
        question = "A job is running. Stop it and close? Nothing will be written."
        if self.session.is_running and (
            QMessageBox.question(self, "Tensorweld", question) != QMessageBox.StandardButton.Yes
        ):
            event.ignore()
            return
        self.hide()
        self.session.close()


def _local_files(data: QMimeData) -> list[Path]:
    return [Path(url.toLocalFile()) for url in data.urls() if url.isLocalFile()]
