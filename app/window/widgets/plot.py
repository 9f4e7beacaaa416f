"""pyqtgraph's plot in the window's colours, with nothing to drag or zoom."""

from __future__ import annotations

import pyqtgraph
from PySide6.QtCore import QSize

from ..theme import colours, small_font


class Plot(pyqtgraph.PlotWidget):
    def __init__(self, name: str) -> None:
        super().__init__(enableMenu=False)
        self.setAccessibleName(name)
        self.setAcceptDrops(False)
        self.setMinimumHeight(70)
        self.setMouseEnabled(False, False)
        self.hideButtons()
        for side in ("left", "bottom"):
            self.getAxis(side).enableAutoSIPrefix(False)
            self.getAxis(side).setStyle(tickFont=small_font(), tickLength=0, maxTextLevel=0)
        self.retint()

    def retint(self) -> None:
        theme = colours()
        self.setBackground(theme.panel)
        for side in ("left", "bottom"):
            self.getAxis(side).setPen(theme.strong_border)
            self.getAxis(side).setTextPen(theme.muted)

    def sizeHint(self) -> QSize:
        return self.minimumSize()
