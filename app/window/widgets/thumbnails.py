"""Preview images, decoded off the interface's thread and only up to a size."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from PySide6.QtCore import QObject, Qt
from PySide6.QtGui import QImage, QImageReader

from ....core.errors import RefusalError
from ....core.storage import InputFile
from ..state.requests import Request, Requests
from .parts import delay

SIDE = 96
_MOST_BYTES, _MOST_PIXELS, _MOST_KEPT = 32_000_000, 25_000_000, 600
_FORMATS = (b"png", b"jpeg", b"jpg", b"webp")


def read_thumbnail(path: Path) -> QImage:
    """A square from the middle. Null for a file that is too large, or no plain picture."""
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return QImage()
    except OSError:
        return QImage()
    reader = QImageReader(str(path))
    reader.setDecideFormatFromContent(True)
    reader.setAutoTransform(True)  # a photograph says which way is up
    if reader.format().data() not in _FORMATS:
        return QImage()
    size = reader.size()
    if not size.isValid() or size.width() * size.height() > _MOST_PIXELS:
        return QImage()
    if (image := reader.read()).isNull():
        return image
    width, height = image.width(), image.height()
    side = min(width, height)
    square = image.copy((width - side) // 2, (height - side) // 2, side, side)
    return square.scaled(SIDE, SIDE, mode=Qt.TransformationMode.SmoothTransformation)


class Thumbnails(QObject):
    def __init__(self, parent: QObject, requests: Requests, arrived: Callable[[], object]) -> None:
        super().__init__(parent)
        self._requests, self._arrived = requests, arrived
        self.images: dict[Path, QImage] = {}
        self._files: dict[Path, InputFile | None] = {}
        self._checked: set[Path] = set()
        self._wanted: dict[Path, None] = {}
        self._is_reading = False
        self._soon = delay(self, 0, self._read)

    def get(self, path: Path) -> QImage | None:
        """None if it is not read yet, in which case it will be."""
        if path not in self._checked and not self._is_reading:
            self._wanted[path] = None
            self._soon.start()
        return self.images.get(path)

    def check_again(self) -> None:
        """Each image stays until it is next asked for and its file turns out to have changed."""
        self._checked.clear()

    def _read(self) -> None:
        wanted, self._wanted, self._is_reading = self._wanted, {}, True
        known = dict(self._files)
        self._checked.update(wanted)

        def work(request: Request) -> None:
            for path in wanted:
                file = None
                with suppress(RefusalError):
                    file = InputFile.at(path)
                if not (request.superseded.is_set() or (file and file == known.get(path))):
                    request.reply(self._keep, path, file, read_thumbnail(path))
            request.reply(self._finish)

        self._requests.submit("thumbnails", work, lambda _: None)

    def _keep(self, path: Path, file: InputFile | None, image: QImage) -> None:
        self.images[path], self._files[path] = image, file
        if len(self.images) > _MOST_KEPT:
            oldest = next(iter(self.images))
            del self.images[oldest], self._files[oldest]
            self._checked.discard(oldest)
        self._arrived()

    def _finish(self) -> None:
        self._is_reading = False
        self._arrived()
