"""The signals that ask the program to stop."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from types import FrameType


def on_stop(handler: Callable[[int, FrameType | None], object]) -> None:
    """For SIGTERM, and for a closed terminal unless `nohup` asked the job to outlive it."""
    signal.signal(signal.SIGTERM, handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:

        def hang_up(number: int, frame: FrameType | None) -> None:
            # The shell and the terminal each send one, and the second must not stop the clean-up.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            handler(number, frame)

        signal.signal(signal.SIGHUP, hang_up)
