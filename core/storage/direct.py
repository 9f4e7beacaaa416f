"""File access that bypasses the page cache, whose first touch costs more than the arithmetic."""

from __future__ import annotations

import errno
import os
import sys
from io import FileIO
from pathlib import Path
from random import Random

PAGE = 4096
"""Direct transfers start and end on multiples of this, in the file and in memory."""
_chance = Random()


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


def is_cached(stream: FileIO, offset: int, size: int) -> bool:
    """Whether a stretch seems to be in the page cache, where Linux will say so."""
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    # Asking brings that page in, so always asking for the same one would fool the next job.
    probe = offset + _chance.randrange(size)
    try:
        return os.preadv(stream.fileno(), [bytearray(1)], probe, os.RWF_NOWAIT) == 1
    except OSError:
        return False
