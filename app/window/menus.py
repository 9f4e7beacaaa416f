"""Every command of the window, with its shortcut."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QMimeData
from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QApplication, QMenu, QMenuBar

from .state import tools
from .state.outputs import recipe_beside
from .state.session import Topic
from .state.settings import THEMES
from .widgets.dialogs import ask_where_to_save

if TYPE_CHECKING:
    from .main_window import MainWindow


class Menus(QMenuBar):
    """`commands` are by title."""

    def __init__(self, window: MainWindow) -> None:
        super().__init__(nativeMenuBar=False)
        self._window, self._session = window, window.session
        self.commands: dict[str, QAction] = {}
        self._with_model: list[QAction] = []
        self.setAccessibleName("Menus")
        self._add_file(self.addMenu("&File"))
        self._add_edit(self.addMenu("&Edit"))
        self._add_tools(self.addMenu("&Tools"))
        self._add_view(self.addMenu("&View"))
        self.help = self.addMenu("&Help")
        self._add(self.help, "Try an example", self._session.open_example)
        window.link.watch(self._refresh, Topic.RECIPE, Topic.INPUTS)

    def _add(self, menu: QMenu, title: str, run: Callable[[], object], *keys: str) -> QAction:
        action = self.commands[title.rstrip("…")] = menu.addAction(title)
        action.setShortcuts([QKeySequence(each) for each in keys])
        action.triggered.connect(lambda: run())
        return action

    def _add_file(self, menu: QMenu) -> None:
        window, session, add = self._window, self._session, partial(self._add, menu)
        add("New", session.start_afresh, "Ctrl+N")
        add("Open…", window.choose_files, "Ctrl+O")
        add("Open folder…", window.choose_folder, "Ctrl+Shift+O")
        add("Add LoRAs…", partial(window.choose_files, as_loras=True), "Ctrl+L")
        self.recent = menu.addMenu("Recent")
        menu.aboutToShow.connect(self._list_recent)
        add("Restore unsaved work", session.document.recover).setVisible(
            bool(session.document.recoverable)
        )
        menu.addSeparator()
        add("Save recipe", lambda: self._save(session.document.path), "Ctrl+S")
        add("Save recipe as…", lambda: self._save(None), "Ctrl+Shift+S")
        menu.addSeparator()
        self._with_model.append(
            add("Fuse", window.output_bar.start_job, "Ctrl+Return", "Ctrl+Enter")
        )
        add("Quit", window.close, "Ctrl+Q")

    def _add_edit(self, menu: QMenu) -> None:
        session, add = self._session, partial(self._add, menu)
        add("Undo", session.undo, "Ctrl+Z")
        add("Redo", session.redo, "Ctrl+Shift+Z", "Ctrl+Y")
        menu.addSeparator()
        add("Paste a prompt or workflow", self._paste, "Ctrl+V")
        menu.addSeparator()
        tabs = self._window.tabs
        self._with_model += (
            add(title, partial(tabs.reveal, page)) for title, (page, _) in tabs.rare.items()
        )

    def _add_tools(self, menu: QMenu) -> None:
        for group in (
            (tools.SWEEP, tools.SEVERAL),
            (tools.COMBINE, tools.EXTRACT, tools.RESIZE, tools.CONVERT),
            (tools.COMPARE,),
        ):
            menu.addSeparator()
            for tool in group:
                self._add(menu, f"{tool.title}…", partial(self._open_tool, tool))

    def _add_view(self, menu: QMenu) -> None:
        window, add = self._window, partial(self._add, menu)
        add("Library", window.library_switch.click, "Ctrl+B")
        add("Search the library", window.search_library, "Ctrl+Shift+F")
        self._with_model.append(add("Filter tensors", window.key_tree.filter.take_focus, "Ctrl+F"))
        menu.addSeparator()
        for number, (title, page) in enumerate(window.tabs.usual.items(), 1):
            add(title, partial(window.tabs.reveal, page), f"Ctrl+{number}")
        menu.addSeparator()
        themes, group = menu.addMenu("Theme"), QActionGroup(self)
        for name in THEMES:
            action = self._add(themes, name.capitalize(), partial(window.set_theme, name))
            action.setCheckable(True)
            action.setChecked(name == self._session.settings.theme)
            group.addAction(action)

    def _refresh(self) -> None:
        session = self._session
        self.commands["Undo"].setEnabled(bool(session.history.past))
        self.commands["Redo"].setEnabled(bool(session.history.future))
        for action in self._with_model:
            action.setEnabled(session.inputs.model is not None)

    def _list_recent(self) -> None:
        self.recent.clear()
        for path in map(Path, self._session.settings.recent):
            title = f"{path.name}  ({path.parent.name})".replace("&", "&&")
            self.recent.addAction(title, partial(self._session.open, [path]))
        self.recent.setEnabled(not self.recent.isEmpty())

    def _save(self, path: Path | None) -> None:
        output = self._session.recipe.output or Path("mix")
        suggestion = self._session.document.path or recipe_beside(output)
        if path := path or ask_where_to_save(self._window, "Save recipe", suggestion):
            self._session.document.save(path)

    def _paste(self) -> None:
        self._window.take(QApplication.clipboard().mimeData() or QMimeData())

    def _open_tool(self, tool: tools.Tool) -> None:
        from .widgets.tool_dialog import ToolDialog

        ToolDialog(self._window, self._session, tool).open()
