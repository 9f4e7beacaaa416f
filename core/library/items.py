"""What the library knows about one model or LoRA."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ..families import Model

Kind = Literal["pending", "lora", "model", "unreadable"]
Stamp = tuple[tuple[str, int, int], ...]
"""The name, size and time of each file that an item's facts came from."""


class Item(Struct, frozen=True, dict=True):
    """`kind` is "pending" until the header is read, and `problem` says why one is "unreadable".

    `folder` is its place under the library's folder, such as "loras/styles". `families` are the
    titles it may be for, and `alias` is the name it was trained under, which prompts may use.
    `strength` is the one that a sidecar file suggests. All texts come from strangers.
    """

    location: str
    name: str
    folder: str
    size: int
    stamp: Stamp
    preview_location: str | None = None
    kind: Kind = "pending"
    families: tuple[str, ...] = ()
    variant: str = ""
    ranks: tuple[int, ...] = ()
    kinds: tuple[str, ...] = ()
    trigger_words: tuple[str, ...] = ()
    title: str = ""
    alias: str = ""
    description: str = ""
    strength: float | None = None
    problem: str = ""

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def preview(self) -> Path | None:
        """An image file, not yet checked to be one."""
        return Path(self.preview_location) if self.preview_location else None

    @property
    def family(self) -> str:
        """For a badge: "Flux.1 Fill", "Chroma or Flux.1", or nothing."""
        return self.variant or " or ".join(self.families)

    @cached_property
    def search_text(self) -> str:
        names = (f"{self.folder}/{self.name}", self.title, self.alias, self.family, self.kind)
        return "\n".join((*names, *self.kinds, *self.trigger_words)).casefold().replace("_", " ")


def search(items: Iterable[Item], query: str) -> list[Item]:
    """Those with every word in their name, folder, title, family, kind or trigger words."""
    found = list(items)
    for word in query.casefold().replace("_", " ").split():
        found = [item for item in found if word in item.search_text]
    return found


def fits(item: Item, model: Model) -> bool | None:
    """Whether a LoRA was made for the model's family. None if either family is unknown."""
    if item.kind != "lora" or not item.families or model.components[0].family is None:
        return None
    return any(each.family and each.family.title in item.families for each in model.components)
