"""The tabs. Those that need numpy or pyqtgraph are imported when they are first shown."""

from __future__ import annotations

from collections.abc import Callable

from PySide6.QtWidgets import QTabWidget, QWidget

from ...core.plan.recipe import Recipe
from .link import Link
from .state.jobs import Job
from .state.model_edits import edits_components
from .state.session import Topic
from .widgets.job_panel import JobPanel
from .widgets.lazy import LazyPage


def _impact(link: Link) -> QWidget:
    from .widgets.impact import ImpactPanel

    return ImpactPanel(link)


def _overlap(link: Link) -> QWidget:
    from .widgets.overlap import OverlapPanel

    return OverlapPanel(link)


def _tensor(link: Link) -> QWidget:
    from .widgets.tensor import TensorPanel

    return TensorPanel(link)


def _blocks(link: Link) -> QWidget:
    from .widgets.blocks import BlocksPanel

    return BlocksPanel(link)


def _metadata(link: Link) -> QWidget:
    from .widgets.metadata import MetadataPanel

    return MetadataPanel(link)


def library_panel(link: Link) -> QWidget:
    from .widgets.library import LibraryPanel

    return LibraryPanel(link)


def _merge(link: Link) -> QWidget:
    from .widgets.merge import MergePanel

    return MergePanel(link)


def _components(link: Link) -> QWidget:
    from .widgets.components import ComponentsPanel

    return ComponentsPanel(link)


def _mapping(link: Link) -> QWidget:
    from .mapping.panel import MappingPanel

    return MappingPanel(link)


class Pages(QTabWidget):
    """A tab for a rarer edit stays away until it is asked for, or the recipe uses it."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        session = self._session = link.session
        self._batch: Job | None = None
        self._program: object = None
        self._left: QWidget | None = None
        self.impact, self.overlap, self.tensor, self.blocks, self.mapping, self.metadata = (
            LazyPage(link, build)
            for build in (_impact, _overlap, _tensor, _blocks, _mapping, _metadata)
        )
        self.merge, self.components = LazyPage(link, _merge), LazyPage(link, _components)
        self.jobs = JobPanel(link)
        self.usual: dict[str, QWidget] = {
            "Impact": self.impact,
            "Overlap": self.overlap,
            "Tensor": self.tensor,
            "Blocks": self.blocks,
            "Mapping": self.mapping,
            "Jobs": self.jobs,
        }
        self.rare: dict[str, tuple[QWidget, Callable[[Recipe], object]]] = {
            "Merge": (self.merge, lambda recipe: recipe.merge),
            "Components": (self.components, edits_components),
            "Metadata": (self.metadata, lambda recipe: recipe.metadata),
        }
        for title, page in self.usual.items():
            self.addTab(page, title)
        for title, (page, _) in self.rare.items():
            self.setTabVisible(self.addTab(page, title), False)
        self.tabBar().setAccessibleName("Views")
        link.watch(self._follow_recipe, Topic.RECIPE)
        link.watch(self._follow_queue, Topic.JOB)
        link.watch(
            lambda: session.analysis.difference and self.reveal(self.impact), Topic.COMPARISON
        )

    def reveal(self, page: QWidget) -> None:
        self.setTabVisible(self.indexOf(page), True)
        self.setCurrentWidget(page)

    def _follow_recipe(self) -> None:
        recipe, left, self._left = self._session.recipe, self._left, None
        if left and self.currentWidget() is self.jobs:
            self.setCurrentWidget(left)
        for page, is_used in self.rare.values():
            if not self.isTabVisible(self.indexOf(page)) and is_used(recipe):
                self.reveal(page)
        program = recipe.aoa and recipe.aoa.path
        if program and program != self._program:
            self.reveal(self.mapping)
        self._program = program

    def _follow_queue(self) -> None:
        """Only the first job of a batch takes the view, and the next edit gives it back."""
        waiting = len(self._session.queue.pending)
        self.setTabText(self.indexOf(self.jobs), f"Jobs ({waiting})" if waiting else "Jobs")
        if (first := next(iter(self._session.queue.batch), None)) is not self._batch:
            self._batch = first
            self._left = self._left if self.currentWidget() is self.jobs else self.currentWidget()
            self.reveal(self.jobs)
