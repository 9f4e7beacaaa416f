"""Measured numbers, kept on disk for as long as their files stay the same."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.metadata import version

from ..storage import Checkpoint, InputFile
from ..user_files import cache_folder, read_cache, write_cache

_FOLDER = "analysis"
_MOST_FILES = 4000


class Numbers:
    """`values` holds one number for each tensor, and depends on nothing but these inputs."""

    def __init__(self, identities: Sequence[str | None]) -> None:
        self._name = None
        if None not in identities:
            self._name = f"{_FOLDER}/{sha256(repr((_version(), *identities)).encode()).hexdigest()}"
        self.values = (self._name and read_cache(self._name, dict[str, float])) or {}
        self._saved = len(self.values)

    def save(self) -> None:
        if self._name and len(self.values) > self._saved:
            write_cache(self._name, self.values)
            self._saved = len(self.values)


def identity(checkpoint: Checkpoint) -> str | None:
    """None for tensors in memory. Side files count, as peft keeps a LoRA's scale in one."""
    files = (*checkpoint.files, *map(InputFile.at, checkpoint.side_files.values()))
    return repr([(str(file.path.absolute()), *file[1:]) for file in files]) if files else None


def prune() -> None:
    with suppress(OSError):
        files = list((cache_folder() / _FOLDER).iterdir())
        if len(files) > _MOST_FILES:
            for path in sorted(files, key=lambda path: path.stat().st_mtime)[: _MOST_FILES // 2]:
                path.unlink()


@cache
def _version() -> str:
    return version("tensorweld")
