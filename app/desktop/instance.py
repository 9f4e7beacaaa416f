"""One window for each user and screen. Later launches hand their files to it."""

from __future__ import annotations

import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from PySide6.QtCore import QCoreApplication, QEvent, QLockFile, QObject, QStandardPaths, Qt
from PySide6.QtGui import QFileOpenEvent
from PySide6.QtNetwork import QLocalServer, QLocalSocket
from PySide6.QtWidgets import QWidget

from .identity import NAME
from .log import log

_RETRY_SECONDS = 0.05
MAX_MESSAGE = 1 << 22
_TAKEN = b"\n"

Opener = Callable[[list[Path]], object]


class Instance:
    """A lock decides which process has the window, since a file manager may start many at once."""

    def __init__(self) -> None:
        screen = [os.environ.get(name) for name in ("WAYLAND_DISPLAY", "DISPLAY", "SESSIONNAME")]
        places = QStandardPaths.StandardLocation
        is_windows = sys.platform == "win32"
        folder = QStandardPaths.writableLocation(
            places.TempLocation if is_windows else places.RuntimeLocation
        )
        name = f"{NAME}-{zlib.crc32(ascii([folder, screen]).encode()):08x}"
        self.address = name if is_windows else f"{folder}/{name}"
        self._lock = QLockFile(f"{folder}/{name}.lock")
        self._lock.setStaleLockTime(0)  # stale when its process is gone, however long it ran
        self._server: QLocalServer | None = None

    def hand_over(self, files: Sequence[Path], patience: float) -> bool:
        """Whether a running window took the files. If not, this process should open one.

        `patience` is in seconds."""
        message = json.dumps([str(path.absolute()) for path in files]).encode() + b"\n"
        deadline = time.monotonic() + patience
        while not self._lock.tryLock(0):
            left = deadline - time.monotonic()
            if left <= 0 or self._lock.error() != QLockFile.LockError.LockFailedError:
                return False
            if self._send(message, round(1000 * left)):
                return True
            time.sleep(_RETRY_SECONDS)
        return False

    def _send(self, message: bytes, milliseconds: int) -> bool:
        if sys.platform == "win32":
            import ctypes

            # Only the process that the user started may let another come to the front.
            ctypes.windll.user32.AllowSetForegroundWindow(-1)
        socket = QLocalSocket()
        socket.connectToServer(self.address)
        if not socket.waitForConnected(milliseconds):
            return False
        socket.write(message)
        socket.flush()
        return socket.waitForReadyRead(milliseconds)

    def serve(self, window: QWidget, open_files: Opener) -> None:
        """From now on, files from later launches and from macOS's Finder arrive in this window."""

        def arrive(files: list[Path]) -> None:
            log.info("Files handed over: %d", len(files))
            open_files(files)
            window.setWindowState(window.windowState() & ~Qt.WindowState.WindowMinimized)
            window.raise_()
            window.activateWindow()

        if sys.platform == "darwin":  # a filter on the application slows every event
            watch_file_events(window, arrive)
        if not self._lock.isLocked():
            return
        server = self._server = QLocalServer()
        server.setSocketOptions(QLocalServer.SocketOption.UserAccessOption)
        server.newConnection.connect(
            lambda: _receive(server.nextPendingConnection(), window, arrive)
        )
        QLocalServer.removeServer(self.address)  # left by a crash
        if not server.listen(self.address):
            log.warning("Cannot listen for other launches: %s", server.errorString())
            self._lock.unlock()

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._lock.unlock()


def _receive(socket: QLocalSocket, window: QWidget, arrive: Opener) -> None:
    def read() -> None:
        if socket.bytesAvailable() > MAX_MESSAGE:
            socket.abort()
        elif socket.canReadLine():
            files = _paths(bytes(socket.readAll().data()))
            # A window that is closing leaves the files to the launch that brought them.
            if files is not None and window.isVisible():
                socket.write(_TAKEN)
                socket.flush()
                arrive(files)
            socket.disconnectFromServer()

    socket.readyRead.connect(read)
    socket.disconnected.connect(socket.deleteLater)
    read()


def _paths(message: bytes) -> list[Path] | None:
    try:
        names = json.loads(message)
        return [Path(name) for name in names] if isinstance(names, list) else None
    except (ValueError, TypeError, RecursionError):
        return None


def watch_file_events(owner: QObject, arrive: Opener) -> None:
    """macOS starts no second process for a file, and sends the application an event."""

    class Watcher(QObject):
        def eventFilter(self, watched: QObject, event: QEvent) -> bool:
            if not isinstance(event, QFileOpenEvent) or not event.file():
                return False
            arrive([Path(event.file())])
            return True

    if application := QCoreApplication.instance():
        application.installEventFilter(Watcher(owner))
