"""The safetensors header: checked once on opening, and trusted afterwards."""

from __future__ import annotations

import stat
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from ..dtypes import DType
from ..errors import RefusalError, refusing_os_errors
from ..geometry import Shape
from .tensors import FileTensor, InputFile, Stored

SUFFIXES = (".safetensors", ".sft")
MAX_HEADER_BYTES = 100_000_000
_DOWNLOAD_AGAIN = "Download it again."

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct, gc=False):
    dtype: DType
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[_Count, _Count]


_decode_entry = msgspec.json.Decoder(_Entry).decode


class Contents(NamedTuple):
    """What one file holds, with its tensors in the order of their data."""

    file: InputFile
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def read_start(path: Path, size: int = 512) -> bytes:
    with refusing_os_errors(path, "open it"):
        try:
            mode = path.stat().st_mode
        except ValueError:  # an index may hold any text
            raise RefusalError("no file can have this name", file=path) from None
        if not stat.S_ISREG(mode):
            raise RefusalError("this is not a regular file", file=path)
        with path.open("rb") as stream:
            return stream.read(size)


def read_safetensors(path: Path) -> Contents:
    start = read_start(path)
    file = InputFile.at(path)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > MAX_HEADER_BYTES:
        raise _not_safetensors(path, start)
    if 8 + length > file.size:
        raise _cut_short(file, f"its header alone takes {8 + length:,}")
    entries, metadata = _parse(path, read_start(path, 8 + length)[8:])
    tensors: dict[str, Stored] = {}
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if begin != position:
            fault = "overlaps the tensor before it" if begin < position else "follows a gap"
            raise _damaged(path, f"{name} {fault}, or a name is used twice")
        if prod(entry.shape) * entry.dtype.bits != 8 * (end - begin):
            size = f"{list(entry.shape)} {entry.dtype.label}"
            raise _damaged(path, f"{name} is {size} but has {end - begin:,} bytes")
        tensors[name] = FileTensor(entry.shape, entry.dtype, file, 8 + length + begin)
        position = end
    expected = 8 + length + position
    if file.size < expected:
        raise _cut_short(file, f"its header describes {expected:,}")
    if file.size > expected:
        raise _damaged(path, f"it has {file.size:,} bytes, but its header describes {expected:,}")
    return Contents(file, tensors, metadata)


def _parse(path: Path, header: bytes) -> tuple[dict[str, _Entry], dict[str, str]]:
    name = "the header"
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        name = "__metadata__"
        metadata = msgspec.json.decode(raw.pop(name, b"null"), type=dict[str, str] | None)
        entries = {}
        for name, text in raw.items():
            entries[name] = _decode_entry(text)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _damaged(path, f"{name} cannot be read ({error})") from None
    return entries, metadata or {}


def _damaged(path: Path, fault: str) -> RefusalError:
    return RefusalError(f"the file is damaged: {fault}", file=path, remedy=_DOWNLOAD_AGAIN)


def _cut_short(file: InputFile, expectation: str) -> RefusalError:
    return RefusalError(
        f"the file ends after {file.size:,} bytes, but {expectation}",
        file=file.path,
        remedy=f"The download was probably cut short. {_DOWNLOAD_AGAIN}",
    )


def _not_safetensors(path: Path, start: bytes) -> RefusalError:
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


def make_header(tensors: Iterable[tuple[str, Shape, DType]], metadata: Mapping[str, str]) -> bytes:
    """Everything before the data, for tensors stored back to back in this order."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    position = 0
    for name, shape, dtype in tensors:
        if name == "__metadata__":
            raise RefusalError("a tensor cannot be named __metadata__")
        end = position + dtype.nbytes(prod(shape))
        entries[name] = _Entry(dtype, shape, (position, end))
        position = end
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise RefusalError(
            f"the output's header would take {len(text):,} bytes, more than safetensors allows",
            remedy="Write a folder of smaller shards with --max-shard-size.",
        )
    return len(text).to_bytes(8, "little") + text
