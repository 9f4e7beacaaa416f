"""The log, which stays on this computer and never outgrows three small files."""

from __future__ import annotations

import logging
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ..folders import state_folder
from .identity import NAME

MAX_BYTES = 1_000_000
_EARLIER_FILES = 2

log = logging.getLogger(NAME)


def log_file() -> Path:
    return state_folder() / "log" / f"{NAME}.log"


def start_log() -> None:
    """A folder that cannot be written costs the log, not the window."""
    with suppress(OSError):
        log_file().parent.mkdir(parents=True, exist_ok=True)
        handler = RotatingFileHandler(
            log_file(), "a", MAX_BYTES, _EARLIER_FILES, "utf-8", errors="backslashreplace"
        )
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)


def recent_lines(count: int) -> list[str]:
    try:
        return log_file().read_text("utf-8", "replace").splitlines()[-count:]
    except OSError:
        return []
