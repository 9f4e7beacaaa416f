"""File access that bypasses the page cache, whose first touch costs more than the arithmetic."""

from __future__ import annotations

import errno
import os
import sys
from io import FileIO
from pathlib import Path

PAGE = 4096
"""Direct transfers start and end on multiples of this, in the file and in memory."""


def open_direct(path: Path, mode: str) -> FileIO:
    """Open for page-aligned transfers: direct where the system and file system allow it."""
    flag = getattr(os, "O_DIRECT", 0)
    try:
        stream = FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | flag))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return FileIO(path, mode)
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(stream, fcntl.F_NOCACHE, 1)
    return stream
