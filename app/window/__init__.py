"""The window. `state` holds its decisions and imports no Qt; the widgets show them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path


def run(files: Sequence[Path]) -> int:
    """Open the window with these files, or give them to the one that is open. Gives the status."""
    from ..desktop.launching import launch

    return launch(files)
