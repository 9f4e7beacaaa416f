"""Catching what nothing else caught: at once if Python survives, or else at the next start."""

from __future__ import annotations

import faulthandler
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from PySide6.QtCore import QCoreApplication, QObject, Qt, QtMsgType, Signal, qInstallMessageHandler

from .log import log, log_file


class _Reporter(QObject):
    crashed = Signal(str, str)

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()
        self._is_showing = False
        self.crashed.connect(self.show, Qt.ConnectionType.QueuedConnection)

    def report(self, error: BaseException | None) -> None:
        """Any thread may call this. A fault that repeats, as in painting, is reported once."""
        if not isinstance(error, Exception):
            return
        crash = "".join(traceback.format_exception(error))
        if crash not in self._seen:
            self._seen.add(crash)
            log.error("%s", crash.rstrip())
            print(crash, file=sys.stderr)
            self.crashed.emit("Something went wrong", crash)

    def show(self, heading: str, crash: str) -> None:
        from .dialogs import CrashDialog

        if not self._is_showing:
            self._is_showing = True
            CrashDialog(heading, crash).exec()
            self._is_showing = False


@contextmanager
def reporting_crashes() -> Iterator[None]:
    """May be entered before the application exists. Dialogs wait for its event loop."""
    reporter = _Reporter()
    hooks = sys.excepthook, threading.excepthook
    sys.excepthook = lambda _, error, __: reporter.report(error)
    threading.excepthook = lambda raised: reporter.report(raised.exc_value)
    qInstallMessageHandler(_log_qt_message)
    with ExitStack() as stack:
        with suppress(OSError):
            if earlier := stack.enter_context(_recording_fatal_errors()):
                log.error("The last session crashed: %s", earlier.partition("\n")[0])
                reporter.crashed.emit("Tensorweld closed unexpectedly last time", earlier)
        try:
            yield
        except Exception:
            log.exception("The window did not start")
            if QCoreApplication.instance():
                reporter.show("Tensorweld could not start", traceback.format_exc())
            raise
        finally:
            qInstallMessageHandler(None)
            sys.excepthook, threading.excepthook = hooks


@contextmanager
def _recording_fatal_errors() -> Iterator[str]:
    """Gives the stacks that the last session left, if it died."""
    with log_file().with_name("crash.txt").open("a+", encoding="utf-8", errors="replace") as record:
        record.seek(0)
        earlier = record.read()
        record.truncate(0)
        faulthandler.enable(record)
        try:
            yield earlier
        finally:
            faulthandler.disable()
            record.truncate(0)  # Windows also records faults that a library went on to handle


def _log_qt_message(kind: QtMsgType, _: object, message: str) -> None:
    print(message, file=sys.stderr)
    if kind not in (QtMsgType.QtDebugMsg, QtMsgType.QtInfoMsg):
        log.warning("Qt: %s", message)
