"""An output appears whole or not at all, and never at the cost of another file."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import RefusalError, refusing_os_errors
from ..units import format_size
from . import folders

if TYPE_CHECKING:
    from filelock import BaseFileLock

_SUFFIX = ".tensorweld-partial"
_NEW, _OLD, _LOCK = "new", "old", "lock"
_PATIENCE = 0.5
"""Seconds to wait for a stage that a job on another output may be clearing away."""
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


class OutputExistsError(RefusalError):
    """The only obstacle is an earlier output, which `force` replaces."""


@dataclass(frozen=True, slots=True)
class Destination:
    """Where an output goes. `names` are a folder's files, and None for a single file."""

    path: Path
    size: int
    inputs: Collection[Path]
    force: bool = False
    names: Collection[str] | None = None

    @property
    def _target(self) -> Path:
        # A linked folder is filled where it is. A linked file is replaced, as it may be a cache's.
        if self.names is not None:
            return self.path.resolve()
        return self.path.absolute()

    @property
    def _stage(self) -> Path:
        return self._target.with_name(f".{self._target.name}{_SUFFIX}")

    @property
    def staged(self) -> Path:
        """The file or folder to write while `staging`."""
        return self._stage / _NEW

    def check(self) -> None:
        with refusing_os_errors(self.path, "write there"):
            self._check_place()
            home = next(filter(Path.exists, self._target.parents), Path(self._target.anchor))
            if not home.is_dir() or not os.access(home, os.W_OK):
                raise RefusalError(f"{home} is not a folder you can write to", file=self.path)
            free = shutil.disk_usage(home).free + sum(_size(each) for each in _stages(home))
        if free < self.size:
            raise RefusalError(
                f"the output needs {format_size(self.size)}, "
                f"and the disk has {format_size(free)} free",
                file=self.path,
                remedy="Free some space, or choose another disk or a narrower dtype.",
            )

    def _check_place(self) -> None:
        if not self.path.exists():
            return
        refuse_overwriting(self.path, self.inputs)
        if self.names is None and not self.path.is_file():
            raise RefusalError("this exists, and is not a file", file=self.path)
        if self.names is not None:
            if not self.path.is_dir():
                raise RefusalError(
                    "this is a file, but an output with this name is a folder",
                    file=self.path,
                    remedy="End the name in .safetensors to write one file.",
                )
            self._check_movable()
            if all(path.name in _LITTER for path in self.path.iterdir()):
                return
            self._check_replaceable(self.names)
        if not self.force:
            remedy = "Choose another name, or use --force to replace it."
            raise OutputExistsError("this already exists", file=self.path, remedy=remedy)
        if sys.platform == "win32" and self.names is None:
            # A file that another program holds cannot be replaced, which is better known now.
            self.path.open("r+b").close()

    def _check_movable(self) -> None:
        """A folder output takes the old folder's place by renaming."""
        if os.path.ismount(self._target):
            problem = "this is the top of a disk or volume"
        elif Path.cwd().is_relative_to(self._target):
            problem = "the program runs in this folder"
        else:
            return
        remedy = f"Name a new folder inside it, such as {self.path / 'fused'}."
        raise RefusalError(f"{problem}, so it cannot be replaced", file=self.path, remedy=remedy)

    def _check_replaceable(self, names: Collection[str]) -> None:
        """Replacing a folder deletes it, so it may hold nothing but an earlier output."""
        ours = {_unsharded(name) for name in names}
        for path in self.path.rglob("*"):
            name = path.relative_to(self.path).as_posix()
            if not path.is_dir() and path.name not in _LITTER and _unsharded(name) not in ours:
                raise RefusalError(
                    f"the folder holds {name}, which replacing it would delete",
                    file=self.path,
                    remedy="Choose a new or empty folder.",
                )

    @contextmanager
    def staging(self) -> Iterator[None]:
        """Write to `staged` inside this block. Leaving it normally puts the output in place."""
        self.check()
        with refusing_os_errors(self.path, "write it"):
            self._target.parent.mkdir(parents=True, exist_ok=True)
            for stage in _stages(self._target.parent):
                with suppress(OSError):
                    if lock := _claim(stage):
                        _clear(stage, lock)
            lock = self._claim_own()
            try:
                _empty(self._stage)
                yield
                self._check_place()
                self._commit()
            finally:
                _clear(self._stage, lock)

    def _claim_own(self) -> BaseFileLock:
        deadline = time.monotonic() + _PATIENCE
        while True:
            with suppress(FileNotFoundError, FileExistsError):
                self._stage.mkdir(exist_ok=True)
                if lock := _claim(self._stage):
                    return lock
            if time.monotonic() > deadline:
                raise RefusalError("another job is writing this output", file=self.path)
            time.sleep(_PATIENCE / 50)

    def _commit(self) -> None:
        if self.names is not None:
            for folder in {(self.staged / name).parent for name in self.names}:
                _sync_folder(folder)
            if self._target.exists():
                self._target.rename(self._stage / _OLD)
        self.staged.replace(self._target)
        _sync_folder(self._target.parent)


def refuse_overwriting(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, or a folder around one, by whatever name."""
    if not output.exists():
        return
    status = output.stat()
    for path in inputs:
        for place in {path, *path.absolute().parents, *path.resolve().parents}:
            if _is_same(output, status, place):
                raise RefusalError(
                    f"writing here would destroy the input {path.name}",
                    file=output,
                    remedy="Choose another output.",
                )


def _is_same(output: Path, status: os.stat_result, place: Path) -> bool:
    if not status.st_ino:  # some network drives number no files
        return output.resolve() == place.resolve()
    return place.exists() and os.path.samestat(status, place.stat())


def _unsharded(name: str) -> str:
    return folders.INDEX.sub("", folders.SHARD.sub("", folders.RANK.sub("", name)))


def _stages(folder: Path) -> list[Path]:
    return [path for path in folder.glob(f".*{_SUFFIX}") if path.is_dir() and not path.is_symlink()]


def _size(stage: Path) -> int:
    with suppress(OSError):
        return sum(path.stat().st_size for path in stage.rglob("*") if path.is_file())
    return 0


def _claim(stage: Path) -> BaseFileLock | None:
    """The stage's lock, unless a living job holds it."""
    from filelock import FileLock, Timeout

    lock = FileLock(stage / _LOCK, timeout=0, thread_local=False)
    before = _inode(stage / _LOCK)
    try:
        lock.acquire()
    except Timeout:
        return None
    # A job that ends deletes the file, and a lock on a deleted file keeps nobody out.
    if (held := _inode(stage / _LOCK)) is not None and before in (None, held):
        return lock
    lock.release()
    return None


def _inode(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None


def _empty(stage: Path) -> None:
    target = stage.with_name(stage.name[1:].removesuffix(_SUFFIX))
    # With both there, the job died between the two renames. Alone, the old one may be half deleted.
    if (stage / _NEW).exists() and (stage / _OLD).exists() and not target.exists():
        (stage / _OLD).rename(target)
    for path in (stage / _NEW, stage / _OLD):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _clear(stage: Path, lock: BaseFileLock) -> None:
    try:
        _empty(stage)
        # While it is held, or it might be the next job's by now. On Windows releasing deletes it.
        with suppress(OSError):
            (stage / _LOCK).unlink()
    finally:
        lock.release()
    with suppress(OSError):
        stage.rmdir()


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
