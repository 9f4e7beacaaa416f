"""The two ways a job ends without a result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath


class RefusalError(Exception):
    """A job that cannot be done right, with the file at fault and what to do about it."""

    def __init__(
        self, problem: str, *, file: PurePath | str | None = None, remedy: str = ""
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.file = file
        self.remedy = remedy

    def __str__(self) -> str:
        subject = f"{self.file}: " if self.file else ""
        stop = "" if self.problem.endswith((".", "?")) else "."
        gap = "\n" if "\n" in self.problem else " "
        return f"{subject}{self.problem}{stop}{gap}{self.remedy}".rstrip()


class CancelledError(Exception):
    """The caller asked the job to stop. Nothing was written."""


@contextmanager
def naming_file(file: PurePath | None) -> Iterator[None]:
    """Name this file in any refusal that names none."""
    try:
        yield
    except RefusalError as refusal:
        refusal.file = refusal.file or file
        raise


@contextmanager
def refusing_os_errors(file: PurePath, action: str) -> Iterator[None]:
    """Turn the system's error into a refusal: "cannot <action>: <its reason>"."""
    try:
        yield
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
        raise RefusalError(f"cannot {action}: {reason}", file=file) from error
