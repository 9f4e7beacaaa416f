"""The small JSON files beside a model: configs and shard indexes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import RefusalError
from .checkpoint import CONFIG
from .faults import MAX_HEADER_BYTES
from .safetensors_format import read_start
from .tensors import InputFile


def read_json_object(path: Path) -> dict[str, Any]:
    size = InputFile.at(path).size
    if size > MAX_HEADER_BYTES:
        raise RefusalError(f"the file is over the limit of {MAX_HEADER_BYTES:,} bytes", file=path)
    try:
        value = json.loads(read_start(path, size))
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"this is not valid JSON ({error})", file=path) from None
    if not isinstance(value, dict):
        raise RefusalError("the file does not hold a JSON object", file=path)
    return value


def read_config(folder: Path) -> dict[str, Any] | None:
    return read_json_object(folder / CONFIG) if (folder / CONFIG).is_file() else None


def json_bytes(value: Mapping[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
