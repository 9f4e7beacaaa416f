"""The library as the window shows it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ....core.errors import RefusalError
from ....core.units import format_size
from .requests import Request, Requests
from .topics import Announce, Topic
from .wording import Message, rank_text, refusal_message

if TYPE_CHECKING:
    from ....core.library import Item, Library

_RECENT_SECONDS = 120


class Shelf:
    """`folders` is None until the saved ones are read."""

    def __init__(self, requests: Requests, announce: Announce) -> None:
        self._requests, self._announce = requests, announce
        self._library: Library | None = None
        self.folders: tuple[Path, ...] | None = None
        self.items: Sequence[Item] = ()
        self.watched: Sequence[Path] = ()
        self.messages: Sequence[Message] = ()
        self.is_scanning = False

    @property
    def has_file_on_its_way(self) -> bool:
        """Whether an unreadable file was written so lately that it may still be growing."""
        since = (time.time() - _RECENT_SECONDS) * 1e9
        unreadable = (item for item in self.items if item.kind == "unreadable")
        return any(changed > since for item in unreadable for *_, changed in item.stamp)

    def scan(self) -> None:
        def work(request: Request) -> None:
            from ....core.library import Library, saved_folders

            folders = tuple(saved_folders())
            if self._library is None or self._library.folders != folders:
                self._library = Library(folders)
            library = self._library
            library.scan(lambda _: request.reply(self._show, library, True), request.superseded)
            request.reply(self._show, library, False)

        self.is_scanning = True
        self._requests.submit("library", work, self._failed)

    def change_folders(self, *, add: Sequence[Path] = (), remove: Sequence[Path] = ()) -> None:
        from ....core.library import save_folders, saved_folders

        try:
            save_folders(each for each in (*saved_folders(), *add) if each not in remove)
        except RefusalError as refusal:
            self._failed(refusal)
        else:
            self.scan()

    def _show(self, library: Library, is_scanning: bool) -> None:
        self.folders, self.items, self.is_scanning = library.folders, library.items, is_scanning
        self.watched = library.watched
        self.messages = [Message("warning", f"Cannot read {p}") for p in library.unreadable[:2]]
        self._announce(Topic.LIBRARY)

    def _failed(self, refusal: RefusalError) -> None:
        self.messages, self.is_scanning = [refusal_message(refusal)], False
        self._announce(Topic.LIBRARY)


def item_facts(item: Item) -> str:
    if item.kind in ("pending", "unreadable"):
        return "Reading…" if item.kind == "pending" else "Cannot be read"
    kind = f"model · {format_size(item.size)}" if item.kind == "model" else rank_text(item.ranks)
    return " · ".join(filter(None, (item.family, kind))) or "LoRA"


def item_tip(item: Item, fits: bool | None) -> str:
    lines = (
        item.title,
        f"{item.folder}/{item.path.name}".lstrip("/"),
        f"Triggers: {', '.join(item.trigger_words)}" if item.trigger_words else None,
        item.problem,
        "Made for another family than the open model" if fits is False else None,
    )
    return "\n".join(line[:160] for line in lines if line)
