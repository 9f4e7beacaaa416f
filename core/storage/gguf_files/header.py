"""The GGUF header. Fields stay as the bytes they were, so an output repeats them exactly.

The gguf package's reader maps the whole file and takes seconds over a large vocabulary.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from ...errors import RefusalError
from ...geometry import Shape
from ..faults import MAX_HEADER_BYTES, cut_short, damaged

MAGIC = b"GGUF"
SUFFIX = ".gguf"
_MAX_ENTRIES = 1_000_000
_MAX_AXES = 8
_UINT32, _INT32, _STRING, _ARRAY = 4, 5, 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    """A tensor as the header lists it, but with its shape outermost first."""

    name: str
    shape: Shape
    type: int
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Header:
    """Each field is its type's number and then its value, as stored."""

    fields: Mapping[str, bytes] = field(default_factory=dict)
    entries: Mapping[str, Entry] = field(default_factory=dict)
    version: int = 3

    def value(self, name: str) -> Any:
        """A string, a number or a tuple of numbers. Anything else, or nothing, is None."""
        data = self.fields.get(name)
        if data is None:
            return None
        kind = struct.unpack_from("<I", data)[0]
        if kind == _STRING:
            return data[12:].decode(errors="replace")
        if kind != _ARRAY:
            return struct.unpack_from(f"<{_NUMBERS[kind]}", data, 4)[0]
        kind, count = struct.unpack_from("<IQ", data, 4)
        if kind not in _NUMBERS:
            return None
        return struct.unpack_from(f"<{count}{_NUMBERS[kind]}", data, 16)

    @property
    def texts(self) -> dict[str, str]:
        return {name: self.value(name) for name, data in self.fields.items() if data[0] == _STRING}

    @property
    def architecture(self) -> str:
        return str(self.value("general.architecture") or "")

    @property
    def alignment(self) -> int:
        return self.value("general.alignment") or 32

    def to_bytes(self) -> bytes:
        """Everything before the first tensor's data."""
        parts = [MAGIC, struct.pack("<IQQ", self.version, len(self.entries), len(self.fields))]
        for name, data in self.fields.items():
            parts += [_string(name), data]
        for name, shape, kind, offset in self.entries.values():
            layout = f"<I{len(shape)}QIQ"
            parts += [_string(name), struct.pack(layout, len(shape), *shape[::-1], kind, offset)]
        data = b"".join(parts)
        return data + bytes(-len(data) % self.alignment)


def text_field(text: str) -> bytes:
    return struct.pack("<I", _STRING) + _string(text)


def count_field(count: int) -> bytes:
    return struct.pack("<II", _UINT32, count)


def shape_field(shape: Sequence[int]) -> bytes:
    return struct.pack(f"<IIQ{len(shape)}i", _ARRAY, _INT32, len(shape), *shape)


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(data)) + data


def read_header(stream: BinaryIO) -> tuple[Header, int]:
    """The header, and where the data starts."""
    cursor = _Cursor(stream)
    _, version, tensor_count, field_count = cursor.numbers("4sIQQ")
    if version not in (2, 3):
        kind = "big-endian" if version >> 16 else f"version {version}"
        raise RefusalError(
            f"this is a {kind} GGUF; Tensorweld reads little-endian versions 2 and 3"
        )
    if tensor_count + field_count > _MAX_ENTRIES:
        raise damaged(f"it lists over {_MAX_ENTRIES:,} tensors and fields")
    fields = _unique((cursor.string(), cursor.field()) for _ in range(field_count))
    listed = (cursor.entry() for _ in range(tensor_count))
    header = Header(fields, _unique((entry.name, entry) for entry in listed), version)
    alignment = header.alignment
    if type(alignment) is not int or not 0 < alignment <= 1 << 20 or alignment.bit_count() != 1:
        raise damaged("its alignment is not a power of two")
    return header, cursor.position + -cursor.position % alignment


def _unique(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, item in items:
        if name in found:
            raise damaged(f"the name {name[:200]!r} is used twice")
        found[name] = item
    return found


class _Cursor:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._data, self.position = stream, bytearray(), 0

    def _take(self, size: int) -> int:
        """Step over so many bytes, and say where they start."""
        start = self.position
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise damaged(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        if self.position > len(self._data):
            self._data += self._stream.read(self.position - len(self._data) + (1 << 20))
        if self.position > len(self._data):
            raise cut_short(len(self._data), "within its header")
        return start

    def numbers(self, layout: str) -> tuple[Any, ...]:
        start = self._take(struct.calcsize(f"<{layout}"))
        return struct.unpack_from(f"<{layout}", self._data, start)

    def string(self) -> str:
        start = self._take(*self.numbers("Q"))
        return self._data[start : self.position].decode(errors="replace")

    def entry(self) -> Entry:
        name, (axes,) = self.string(), self.numbers("I")
        if axes > _MAX_AXES:
            raise damaged(f"{name[:200]} has {axes:,} axes")
        *shape, kind, offset = self.numbers(f"{axes}QIQ")
        return Entry(name, tuple(reversed(shape)), kind, offset)

    def field(self) -> bytes:
        start = self.position
        self._skip(*self.numbers("I"), count=1, depth=0)
        return bytes(self._data[start : self.position])

    def _skip(self, kind: int, count: int, depth: int) -> None:
        if kind in _NUMBERS:
            self._take(count * struct.calcsize(_NUMBERS[kind]))
        elif kind == _STRING and 8 * count <= MAX_HEADER_BYTES:
            self._skip_strings(count)
        elif kind == _ARRAY and depth < _MAX_AXES and count <= _MAX_ENTRIES:
            for _ in range(count):
                inner_kind, inner_count = self.numbers("IQ")
                self._skip(inner_kind, inner_count, depth + 1)
        else:
            raise damaged(f"a field holds {count:,} values of type {kind}")

    def _skip_strings(self, count: int) -> None:
        # A vocabulary has hundreds of thousands, so the loop makes no calls that it can avoid.
        data, length_at = self._data, _LENGTH.unpack_from
        at, loaded = self.position, len(data) - 8
        for _ in range(count):
            if at > loaded:
                self._take(at + 8 - self.position)
                loaded = len(data) - 8
            at += 8 + length_at(data, at)[0]
        self._take(at - self.position)
