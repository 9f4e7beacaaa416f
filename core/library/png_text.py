"""The text that ComfyUI and Forge leave in their images."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Collection
from os import SEEK_CUR
from pathlib import Path

from ..errors import RefusalError, refusing_os_errors

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MAX_CHUNKS = 200_000


def png_texts(path: Path, wanted: Collection[str], limit: int) -> dict[str, str]:
    """By keyword. The picture itself is skipped, and all texts together take `limit` at most."""
    texts = {}
    too_long = RefusalError(f"its text is over the limit of {limit:,} bytes", file=path)
    with refusing_os_errors(path, "read it"), path.open("rb") as stream:
        stream.seek(len(SIGNATURE))
        for _ in range(_MAX_CHUNKS):
            if len(head := stream.read(8)) < 8:
                break
            length, kind = struct.unpack(">I4s", head)
            if kind not in (b"tEXt", b"zTXt", b"iTXt"):
                stream.seek(length + 4, SEEK_CUR)
                continue
            if length > limit:
                raise too_long
            keyword, _, data = stream.read(length + 4)[:length].partition(b"\0")
            if (name := keyword.decode("latin-1")) in wanted:
                try:
                    data = _unpacked(kind, data, limit + 1)
                except zlib.error:
                    raise RefusalError("the image's text is damaged", file=path) from None
                texts[name] = data.decode("utf-8" if kind == b"iTXt" else "latin-1", "replace")
            if (limit := limit - max(length, len(data))) < 0:
                raise too_long
    return texts


def _unpacked(kind: bytes, data: bytes, limit: int) -> bytes:
    is_packed = kind == b"zTXt" or (kind == b"iTXt" and data[:1] == b"\1")
    if kind != b"tEXt":
        # After the method come, in iTXt, a language and a translated keyword.
        data = data[1:] if kind == b"zTXt" else data[2:].split(b"\0", 2)[-1]
    return zlib.decompressobj().decompress(data, limit) if is_packed else data
