"""What the window remembers between runs. A new key needs a default; a new meaning, a version."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from ....core.errors import RefusalError
from ....core.user_files import config_folder, read_toml, replace_file

VERSION = 1
THEMES = ("system", "dark", "light")
_FILE = "window.toml"
_MOST_RECENT = 12


class Settings(msgspec.Struct):
    """`layout` holds sizes in pixels: the window's, and those of each splitter's panes."""

    version: int = VERSION
    theme: str = "system"
    maximised: bool = False
    show_library: bool = False
    recent: list[str] = []
    layout: dict[str, list[int]] = {}

    def remember(self, paths: Iterable[Path]) -> None:
        names = (name for name in map(str, paths) if name.isprintable())
        self.recent = list(dict.fromkeys((*names, *self.recent)))[:_MOST_RECENT]

    def save(self) -> None:
        """A newer version's file is left alone, and a read-only folder stops nothing."""
        import tomlkit

        if self.version == VERSION:
            with suppress(RefusalError):
                text = tomlkit.dumps(msgspec.to_builtins(self))
                replace_file(config_folder() / _FILE, text.encode())


def load_settings() -> Settings:
    with suppress(RefusalError, msgspec.ValidationError):
        table = read_toml(config_folder() / _FILE)
        if isinstance(version := table.get("version"), int) and version > VERSION:
            return Settings(version)
        return msgspec.convert(table | {"version": VERSION}, Settings)
    return Settings()
