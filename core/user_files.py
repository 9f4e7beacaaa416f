"""Small files of the user's own: settings, caches and text that people edit."""

from __future__ import annotations

import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import msgspec
from platformdirs import user_cache_path, user_config_path

from .errors import RefusalError, refusing_os_errors

_Value = TypeVar("_Value")


def home_folder() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111 (pathlib raises for an unknown user)


def config_folder() -> Path:
    return user_config_path("tensorweld", appauthor=False)


def cache_folder() -> Path:
    return user_cache_path("tensorweld", appauthor=False)


def read_text(path: Path, limit: int) -> str:
    with refusing_os_errors(path, "read it"):
        if path.stat().st_size > limit:
            raise RefusalError(f"the file is over the limit of {limit:,} bytes", file=path)
        if not path.is_file():
            raise RefusalError("this is not a regular file", file=path)
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            remedy = "Save it as UTF-8."
            raise RefusalError("this is not UTF-8 text", file=path, remedy=remedy) from None


def read_toml(path: Path, limit: int = 1 << 20) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        is_escape = "\\" in str(error) or "hex" in str(error)
        remedy = "Write a path with / between its folders." if is_escape else ""
        raise RefusalError(f"cannot read it as TOML: {error}", file=path, remedy=remedy) from None


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    target = path.resolve()
    staged = target.with_name(f".{uuid4().hex}.tmp")
    with refusing_os_errors(path, "write it"):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged.open("xb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            staged.replace(target)
        finally:
            staged.unlink(missing_ok=True)


def read_cache(name: str, shape: type[_Value]) -> _Value | None:
    """None if it is absent or damaged: whatever a cache holds can be worked out again."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.msgpack.decode((cache_folder() / name).read_bytes(), type=shape)
    return None


def write_cache(name: str, value: object) -> None:
    with suppress(RefusalError):
        replace_file(cache_folder() / name, msgspec.msgpack.encode(value))
