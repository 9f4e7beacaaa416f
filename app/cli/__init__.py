"""The command line. It works with no display, and imports Qt only to open the window."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
from pathlib import Path

from ...core.errors import CancelledError, RefusalError
from ..signals import on_stop
from .commands import COMMANDS, cli
from .terminal import say


def main(arguments: list[str] | None = None) -> None:
    is_own_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or (arguments[0] not in COMMANDS and _names_a_file(arguments[0])):
        arguments = ["open", *arguments]
    if arguments[0] != "open":
        # Leave as Ctrl-C does, so that the half-written output is removed.
        on_stop(signal.default_int_handler)
        if is_own_process:
            # Imports and plans make many objects and little garbage, and exit frees them all.
            gc.set_threshold(1_000_000)
            atexit.register(gc.freeze)
    try:
        cli(arguments, prog_name="tensorweld")
    except RefusalError as refusal:
        say(f"error: {refusal}", error=True)
        sys.exit(1)
    except CancelledError:
        sys.exit(130)


def _names_a_file(argument: str) -> bool:
    """Anything else is a mistyped command, and gets the list of commands."""
    return not argument.startswith("-") and (
        bool(Path(argument).suffix) or os.path.lexists(argument)
    )
