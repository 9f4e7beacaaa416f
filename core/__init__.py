"""Tensorweld's library. Names load on first use, so that importing it costs nothing."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .collector import collector_paused
from .errors import CancelledError, RefusalError

if TYPE_CHECKING:
    from .api import convert, fuse, merge, remap, run
    from .engine.report import Report
    from .engine.workers import Progress
    from .inspection import inspect
    from .live.blocks import stream_blocks
    from .live.memory import clone_to, memory_use, move
    from .live.modules import fuse_module
    from .live.state_dicts import fuse_state_dict

__all__ = [
    "CancelledError",
    "Progress",
    "RefusalError",
    "Report",
    "clone_to",
    "convert",
    "fuse",
    "fuse_module",
    "fuse_state_dict",
    "inspect",
    "memory_use",
    "merge",
    "move",
    "remap",
    "run",
    "stream_blocks",
]

_HOMES = {
    "api": ("convert", "fuse", "merge", "remap", "run"),
    "engine.report": ("Report",),
    "engine.workers": ("Progress",),
    "inspection": ("inspect",),
    "live.blocks": ("stream_blocks",),
    "live.memory": ("clone_to", "memory_use", "move"),
    "live.modules": ("fuse_module",),
    "live.state_dicts": ("fuse_state_dict",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            with collector_paused():
                return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
