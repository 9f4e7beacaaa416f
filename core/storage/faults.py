"""What is said about a file that cannot be what it claims to be."""

from __future__ import annotations

from pathlib import Path

from ..errors import RefusalError

MAX_HEADER_BYTES = 100_000_000
"""safetensors' own limit, which serves for every kind of description."""
_DOWNLOAD_AGAIN = "Download it again."


def damaged(fault: str, path: Path | None = None) -> RefusalError:
    return RefusalError(f"the file is damaged: {fault}", file=path, remedy=_DOWNLOAD_AGAIN)


def cut_short(size: int, expectation: str, path: Path | None = None) -> RefusalError:
    return RefusalError(
        f"the file ends after {size:,} bytes, {expectation}",
        file=path,
        remedy=f"The download was probably cut short. {_DOWNLOAD_AGAIN}",
    )


def not_a_model(path: Path, start: bytes) -> RefusalError:
    """What a failed download has left, going by its first bytes."""
    text = start.decode("utf-8-sig", "replace").lstrip().lower()
    if not start:
        problem, remedy = "the file is empty", _DOWNLOAD_AGAIN
    elif text.startswith("version https://git-lfs"):
        problem = "this is a Git LFS pointer, not the file it points to"
        remedy = "Run `git lfs pull`, or download the file itself."
    elif text.startswith("<"):
        problem = "this is a web page, not a model"
        remedy = "The site probably wanted a login. Download it again with its download button."
    elif text.startswith("{") and "\0" not in text:
        problem = "this is JSON text, not a model"
        remedy = "If it was downloaded, it may hold the site's error message."
    elif not any(start):
        problem, remedy = "the file starts with zeros, so it was never finished", _DOWNLOAD_AGAIN
    else:
        problem, remedy = "this is not a model or LoRA in a format that Tensorweld reads", ""
    return RefusalError(problem, file=path, remedy=remedy)
