"""What the app is called on a desktop, and which files it opens."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

NAME = "tensorweld"
TITLE = "Tensorweld"
SUMMARY = "Bake LoRAs into model checkpoints"
# AppStream and macOS demand a domain, and the project has none.
APP_ID = "org.example.tensorweld"
HOMEPAGE = "https://example.org/tensorweld"
RESOURCES = Path(__file__).parents[2] / "resources" / "desktop"


@dataclass(frozen=True, slots=True)
class FileType:
    """Windows and macOS see only a name's last suffix, so there `shared` replaces `suffixes`."""

    name: str
    title: str
    mime: str
    suffixes: Sequence[str]
    parent: str = "application/octet-stream"
    shared: str | None = None


def file_types() -> list[FileType]:
    table = tomllib.loads((RESOURCES / "file_types.toml").read_text("utf-8"))
    return [FileType(name, **fields) for name, fields in table.items()]
