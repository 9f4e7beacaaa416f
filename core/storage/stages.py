"""The hidden folder in which an output is written. Its lock shows whether its job is alive."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import RefusalError

if TYPE_CHECKING:
    from filelock import BaseFileLock

_SUFFIX = ".tensorweld-partial"
_PATIENCE = 0.5
"""Seconds to wait for a stage that a job on another output may be clearing away."""


@dataclass(frozen=True, slots=True)
class Stage:
    folder: Path

    @staticmethod
    def of(target: Path) -> Stage:
        return Stage(target.with_name(f".{target.name}{_SUFFIX}"))

    @property
    def new(self) -> Path:
        return self.folder / "new"

    @property
    def _old(self) -> Path:
        """Where a folder that is being replaced waits to be deleted."""
        return self.folder / "old"

    @property
    def _lock_file(self) -> Path:
        return self.folder / "lock"

    @property
    def _target(self) -> Path:
        return self.folder.with_name(self.folder.name[1:].removesuffix(_SUFFIX))

    @contextmanager
    def held(self, output: Path) -> Iterator[None]:
        """It is empty and this job's within the block, and gone after it."""
        lock = self._wait_for_lock(output)
        try:
            self._empty()
            yield
        finally:
            self._remove(lock)

    def commit(self, names: Collection[str] | None) -> None:
        """Put `new` in its place. `names` are a folder's files, and None for a single file."""
        if names is not None:
            for folder in {(self.new / name).parent for name in names}:
                _sync_folder(folder)
            if self._target.exists():
                self._target.rename(self._old)
        self.new.replace(self._target)
        _sync_folder(self._target.parent)

    def remove_if_abandoned(self) -> None:
        if lock := self._try_lock():
            self._remove(lock)

    def _wait_for_lock(self, output: Path) -> BaseFileLock:
        deadline = time.monotonic() + _PATIENCE
        while True:
            with suppress(FileNotFoundError, FileExistsError):
                self.folder.mkdir(exist_ok=True)
                if lock := self._try_lock():
                    return lock
            if time.monotonic() > deadline:
                raise RefusalError("another job is writing this output", file=output)
            time.sleep(_PATIENCE / 50)

    def _try_lock(self) -> BaseFileLock | None:
        """Its lock, unless a living job holds it."""
        from filelock import FileLock, Timeout

        lock = FileLock(self._lock_file, timeout=0, thread_local=False)
        before = _inode(self._lock_file)
        try:
            lock.acquire()
        except Timeout:
            return None
        # A job that ends deletes the file, and a lock on a deleted file keeps nobody out.
        if (held := _inode(self._lock_file)) is not None and before in (None, held):
            return lock
        lock.release()
        return None

    def _empty(self) -> None:
        # With both there, the job died between the renames. Alone, the old may be half deleted.
        if self.new.exists() and self._old.exists() and not self._target.exists():
            self._old.rename(self._target)
        for path in (self.new, self._old):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _remove(self, lock: BaseFileLock) -> None:
        try:
            self._empty()
            # While it is held, or it might be the next job's. On Windows releasing deletes it.
            with suppress(OSError):
                self._lock_file.unlink()
        finally:
            lock.release()
        with suppress(OSError):
            self.folder.rmdir()


def clear_abandoned(folder: Path) -> None:
    """Remove what killed jobs have left in this folder."""
    for stage in _stages(folder):
        with suppress(OSError):
            stage.remove_if_abandoned()


def staged_bytes(folder: Path) -> int:
    total = 0
    for stage in _stages(folder):
        with suppress(OSError):
            total += sum(path.stat().st_size for path in stage.folder.rglob("*") if path.is_file())
    return total


def _stages(folder: Path) -> list[Stage]:
    paths = folder.glob(f".*{_SUFFIX}")
    return [Stage(path) for path in paths if path.is_dir() and not path.is_symlink()]


def _inode(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
