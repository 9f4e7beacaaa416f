"""The output's choices that most jobs leave alone, in a pop-up."""

from __future__ import annotations

from dataclasses import replace

from PySide6.QtCore import QRegularExpression, Qt
from PySide6.QtGui import QRegularExpressionValidator
from PySide6.QtWidgets import (
    QFormLayout,
    QFrame,
)

from ....core.plan.recipe import DEFAULT_MEMORY, Sharding
from ....core.units import format_size
from ..link import Link
from ..state.session import Topic
from .controls import Choice, line_edit
from .parts import Label, styled

_MB, _GB = 10**6, 10**9
_SHARD_SIZES = (None, 500 * _MB, _GB, 2 * _GB, 5 * _GB, 10 * _GB, 50 * _GB)
_MEMORY_SIZES = sorted({128 * _MB, 256 * _MB, DEFAULT_MEMORY, _GB, 2 * _GB, 4 * _GB})
_VRAM_SIZES = (None, 256 * _MB, 512 * _MB, _GB, 2 * _GB, 4 * _GB, 8 * _GB)


class Options(QFrame):
    def __init__(self, link: Link, parent: QFrame) -> None:
        super().__init__(parent, Qt.WindowType.Popup)
        styled(self, role="popover")
        session = self._session = link.session
        self.shards = Choice("Largest shard", "Write a folder of files of at most this size")
        self.parallel = Choice("Tensor-parallel shards", "Write a folder with a shard for each GPU")
        self.seed = line_edit("Seed", "0")
        self.seed.setToolTip("For stochastic rounding and DARE. The same seed gives the same file.")
        self.seed.setValidator(QRegularExpressionValidator(QRegularExpression("[0-9]{0,18}"), self))
        self.device = Choice("Device")
        self.memory = Choice("Memory budget", "Budgets change the speed, never the result")
        self.vram = Choice("GPU memory budget", self.memory.toolTip())
        form = QFormLayout(self, horizontalSpacing=16, verticalSpacing=8)
        form.setContentsMargins(14, 14, 14, 14)
        for choice in (self.shards, self.parallel, self.seed, self.device, self.memory, self.vram):
            choice.setMinimumWidth(190)
            form.addRow(Label(choice.accessibleName(), tone="muted"), choice)
        self.shards.chosen.connect(lambda size: session.edit(max_shard_size=size))
        self.parallel.chosen.connect(self._cut)
        self.seed.textEdited.connect(lambda text: session.edit(seed=int(text or 0)))
        self.device.chosen.connect(lambda name: session.edit_resources(device=name))
        self.device.opening.connect(session.devices.find)
        self.memory.chosen.connect(lambda size: session.edit_resources(memory=size))
        self.vram.chosen.connect(lambda size: session.edit_resources(vram=size))
        link.watch(self._refresh, Topic.RECIPE, Topic.DEVICES)

    def _cut(self, count: int | None) -> None:
        sharding = self._session.recipe.sharding or Sharding(0)
        self._session.edit(sharding=replace(sharding, count=count) if count else None)

    def _refresh(self) -> None:
        recipe = self._session.recipe
        counts = [(None, "None"), *((count, str(count)) for count in (2, 4, 8, 16))]
        self.parallel.offer(counts, recipe.sharding and recipe.sharding.count)
        if (self.seed.text() or "0") != str(recipe.seed):
            self.seed.setText(str(recipe.seed))
        devices = self._session.devices.listed or [("auto", "Automatic"), ("cpu", "CPU")]
        self.device.offer(devices, recipe.resources.device)
        for choice, sizes, current in (
            (self.shards, _SHARD_SIZES, recipe.max_shard_size),
            (self.memory, _MEMORY_SIZES, recipe.resources.memory),
            (self.vram, _VRAM_SIZES, recipe.resources.vram),
        ):
            titles = [(s, format_size(s) if s else "Automatic") for s in (*sizes, current)]
            choice.offer(titles, current)
