"""Telling files apart quickly. Recipes keep these for ever, so the method must never change."""

from __future__ import annotations

from functools import lru_cache
from hashlib import sha256

from ..adapters.peft_config import own_config
from ..errors import refusing_os_errors
from ..storage import Checkpoint, InputFile
from ..storage.checkpoint import CONFIG

_WHOLE_UP_TO = 4 << 20
_HEAD = 1 << 20
_MAX_HEADER = 100_000_000
_SAMPLE, _SAMPLES, _FEWEST_SAMPLES = 4096, 128, 8


def fingerprint(checkpoint: Checkpoint) -> str | None:
    """Covers each file's size, header and samples of its data, and the configs, but no name.

    None for tensors in memory. A file is read once for as long as it stays the same.
    """
    if not checkpoint.files:
        return None
    sides = (path for path in checkpoint.side_files.values() if path.name == CONFIG)
    configs = [InputFile.at(path) for path in (*sides, own_config(checkpoint)) if path]
    samples = max(_FEWEST_SAMPLES, _SAMPLES // len(checkpoint.files))
    digests = sorted(_digest(file, samples) for file in (*checkpoint.files, *configs))
    return sha256(b"".join(digests)).hexdigest()[:32]


@lru_cache(maxsize=8192)
def _digest(file: InputFile, samples: int) -> bytes:
    digest = sha256(file.size.to_bytes(8, "little"))
    with refusing_os_errors(file.path, "read it"), file.path.open("rb") as stream:
        start = stream.read(9)
        # A safetensors file starts with the length of its header, which may exceed the head.
        header = min(_MAX_HEADER, int.from_bytes(start[:8], "little")) if start[8:] == b"{" else 0
        head = file.size if file.size <= _WHOLE_UP_TO else max(_HEAD, 8 + header)
        digest.update(start + stream.read(max(0, head - len(start))))
        if head >= file.size:
            return digest.digest()
        for number in range(1, samples + 1):
            stream.seek(head + (file.size - head) * number // samples - _SAMPLE)
            digest.update(stream.read(_SAMPLE))
    return digest.digest()
