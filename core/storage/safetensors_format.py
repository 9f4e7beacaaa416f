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
from .faults import MAX_HEADER_BYTES, cut_short, damaged, not_a_model
from .tensors import FileTensor, InputFile, Stored

SUFFIXES = (".safetensors", ".sft")
_METADATA = "__metadata__"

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
    data_start = 8 + int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or data_start - 8 > MAX_HEADER_BYTES:
        raise not_a_model(path, start)
    if data_start > file.size:
        raise cut_short(file.size, f"but its header alone takes {data_start:,}", path)
    entries, metadata = _parse(path, memoryview(read_start(path, data_start))[8:])
    tensors: dict[str, Stored] = {}
    position = 0
    for name, entry in sorted(entries, key=lambda item: item[1].data_offsets):
        shape, dtype, (begin, end) = entry.shape, entry.dtype, entry.data_offsets
        if begin != position:
            fault = "overlaps the tensor before it" if begin < position else "follows a gap"
            raise damaged(f"{name} {fault}, or a name is used twice", path)
        if prod(shape) * dtype.bits != 8 * (end - begin):
            fault = f"{name} is {list(shape)} {dtype.label} but has {end - begin:,} bytes"
            raise damaged(fault, path)
        # The named constructor takes twice as long, and a file may hold 100,000 tensors.
        tensors[name] = tuple.__new__(FileTensor, (shape, dtype, file, data_start + begin))
        position = end
    expected = data_start + position
    if file.size < expected:
        raise cut_short(file.size, f"but its header describes {expected:,}", path)
    if file.size > expected:
        raise damaged(f"it has {file.size:,} bytes, but its header describes {expected:,}", path)
    return Contents(file, tensors, metadata)


def _parse(path: Path, header: memoryview) -> tuple[Iterable[tuple[str, _Entry]], dict[str, str]]:
    name = "the header"
    entries: list[_Entry] = []
    names: list[str] = []
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        name = _METADATA
        metadata = msgspec.json.decode(raw.pop(name, b"null"), type=dict[str, str] | None)
        names += raw
        entries += map(_decode_entry, raw.values())
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        name = names[len(entries)] if names else name
        raise damaged(f"{name} cannot be read ({error})", path) from None
    return zip(names, entries, strict=True), metadata or {}


def make_header(tensors: Iterable[tuple[str, Shape, DType]], metadata: Mapping[str, str]) -> bytes:
    """Everything before the data, for tensors stored back to back in this order."""
    entries: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    position = 0
    for name, shape, dtype in tensors:
        if name == _METADATA:
            raise RefusalError(f"a tensor cannot be named {_METADATA}")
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
