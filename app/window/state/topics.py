"""How the parts of a session say that they have changed."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto


class Topic(Enum):
    RECIPE = auto()
    INPUTS = auto()
    PREVIEW = auto()
    NOTICES = auto()
    JOB = auto()
    PROGRESS = auto()
    HOVER = auto()
    SELECTION = auto()
    FORECASTS = auto()
    DEVICES = auto()
    SURVEY = auto()
    SPECTRA = auto()
    COMPARISON = auto()
    LIBRARY = auto()
    DOCUMENT = auto()


Announce = Callable[[Topic], None]
