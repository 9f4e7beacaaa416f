"""The library's folders, and keeping its list of items true to them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from time import monotonic

import msgspec
from msgspec.structs import replace

from ..errors import CancelledError, RefusalError
from ..families import all_families
from ..user_files import config_folder, read_cache, read_toml, replace_file, write_cache
from .facts import described
from .items import Item
from .walking import Walk

_SETTINGS, _CACHE = "library.toml", "library"
_FIRST_REPORT, _REPORT_EVERY, _SAVE_EVERY = 0.05, 0.25, 20


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    folders: list[str] = []


class _Cache(msgspec.Struct):
    reader: str
    items: list[Item]


def saved_folders() -> list[Path]:
    """The folders that the person has added, which the window and the command line share."""
    path = config_folder() / _SETTINGS
    try:
        settings = msgspec.convert(read_toml(path) if path.exists() else {}, _Settings)
    except msgspec.ValidationError as error:
        raise RefusalError(str(error), file=path, remedy="Correct it, or remove it.") from None
    return [Path(each).expanduser() for each in settings.folders]


def save_folders(folders: Iterable[Path]) -> None:
    import tomlkit

    listed = list(dict.fromkeys(os.fspath(folder.absolute()) for folder in folders))
    replace_file(config_folder() / _SETTINGS, tomlkit.dumps({"folders": listed}).encode())


class Library:
    """`items` are sorted by name, and any thread may read them while one scans.

    After a scan, `watched` are the folders in which a change calls for another scan, and
    `unreadable` those that could not be listed.
    """

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = tuple(folders)
        self.items: tuple[Item, ...] = ()
        self.watched: tuple[Path, ...] = ()
        self.unreadable: tuple[Path, ...] = ()
        self._known: dict[str, Item] = {}

    def paths(self) -> Iterable[Path]:
        """Every model and LoRA, found as it is asked for and without reading any."""
        return (item.path for item in Walk(self.folders) if item)

    def scan(
        self,
        changed: Callable[[tuple[Item, ...]], object] | None = None,
        cancel: threading.Event | None = None,
    ) -> tuple[Item, ...]:
        """List the folders, then read the headers of whatever is new or has changed.

        `changed` gets all the items, on this thread, a few times a second while they change. With
        nothing new it is not called, and the scan costs one listing of the folders.
        """
        reader = _reader()
        if not self._known and (cache := read_cache(_CACHE, _Cache)) and cache.reader == reader:
            self._known = {item.location: item for item in cache.items}
        found: dict[str, Item] = {}
        due, is_first = monotonic() + _FIRST_REPORT, not self.items

        def check_in(*, may_publish: bool, at_once: bool = False) -> None:
            nonlocal due
            if cancel is not None and cancel.is_set():
                raise CancelledError
            if at_once or (may_publish and monotonic() > due):
                items = tuple(sorted(found.values(), key=lambda item: item.name.casefold()))
                if items != self.items:
                    self.items = items
                    if changed:
                        changed(items)
                due = monotonic() + _REPORT_EVERY

        walk = Walk(self.folders)
        for item in walk:
            if item:
                found[item.location] = self._recalled(item)
            # A list that is already shown must not shrink while the folders are listed again.
            check_in(may_publish=is_first and bool(found))
        self.watched, self.unreadable = tuple(walk.visited), tuple(walk.unreadable)
        check_in(may_publish=True, at_once=True)

        pending = [item for item in self.items if item.kind == "pending"]
        saved = monotonic()
        try:
            for item in pending:
                found[item.location] = self._known[item.location] = described(item)
                check_in(may_publish=True)
                if monotonic() > saved + _SAVE_EVERY:
                    self._save(reader, found)
                    saved = monotonic()
        finally:
            if pending:
                self._save(reader, found)
                check_in(may_publish=True, at_once=True)
        return self.items

    def _recalled(self, item: Item) -> Item:
        known = self._known.get(item.location)
        if known is None or known.stamp != item.stamp:
            return item
        if (known.folder, known.preview_location) == (item.folder, item.preview_location):
            return known
        return replace(known, folder=item.folder, preview_location=item.preview_location)

    def _save(self, reader: str, found: dict[str, Item]) -> None:
        """Keeps what is known of a disk that is unplugged, but not why a file was unreadable."""
        listed = set(map(os.fspath, self.watched))
        items = [
            item
            for location, item in self._known.items()
            if location in found or location.rpartition(os.sep)[0] not in listed
            if item.kind != "unreadable" and _is_text(location)
        ]
        write_cache(_CACHE, _Cache(reader, items))


def _is_text(location: str) -> bool:
    """Linux allows names that are no UTF-8, which the cache cannot hold."""
    return location.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in location)


def _reader() -> str:
    """Cached facts hold for as long as the program and its families are the same."""
    return repr((version("tensorweld"), [family.title for family in all_families()]))
