"""An output appears whole or not at all, and never at the cost of another file."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import RefusalError, refusing_os_errors
from ..units import format_size
from . import folders
from .stages import Stage, clear_abandoned, staged_bytes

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
    def staged(self) -> Path:
        """The file or folder to write while `staging`."""
        return Stage.of(self._target).new

    def check(self) -> None:
        with refusing_os_errors(self.path, "write there"):
            self._check_place()
            home = next(filter(Path.exists, self._target.parents), Path(self._target.anchor))
            if not home.is_dir() or not os.access(home, os.W_OK):
                raise RefusalError(f"{home} is not a folder you can write to", file=self.path)
            free = shutil.disk_usage(home).free + staged_bytes(home)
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
            clear_abandoned(self._target.parent)
            stage = Stage.of(self._target)
            with stage.held(self.path):
                yield
                self._check_place()
                stage.commit(self.names)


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
