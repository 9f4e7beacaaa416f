"""The window. `state` holds its decisions and imports no Qt; the widgets show them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path


def run(files: Sequence[Path]) -> int:
    """Open the window with these files, and give the exit status when it closes."""
    from .application import run_application

    return run_application(files)
