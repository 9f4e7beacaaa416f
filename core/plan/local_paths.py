"""Keeping the folders of a trainer's machine, and so their user name, out of what we copy."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import RefusalError
from ..storage.checkpoint import CONFIG
from ..storage.folders import PIPELINE
from ..storage.json_files import json_bytes, read_json_object

_MODEL_FIELDS = ("_name_or_path", "name_or_path", "base_model_name_or_path")
_MODULAR_PIPELINE, _SOURCE = f"modular_{PIPELINE}", "pretrained_model_name_or_path"
_TOKENIZER_FIELD = re.compile(r"\w+_(file|spm)|(src_|tgt_)?vocab_path|cache_dir")
_HUB_NAME = re.compile(r"(\w[\w.-]*(/\w[\w.-]*)?)?")
_ROOT = r"(/[\w.-]+/|~[\\/]|[A-Za-z]:[\\/]+\w|\\\\+\w[\w.$-]*\\)"
_ABSOLUTE = re.compile(_ROOT)
_QUOTED_ROOT = re.compile(f'"{_ROOT}')
_HOME = re.compile(r".*[\\/](home|Users)[\\/]+[^\\/]+[\\/]*")
_UNDER_HOME = r"\S*[\\/](home|Users)[\\/]+[^\\/\n]+[\\/]+(?=\S)"
_SENTENCE_GOES_ON = r"[,;:!?]\s|(?<=\.)[A-Za-z]\w*\s|\s[\\/]|(?<=[\\/])\s|\n|$"
_PATH = re.compile(rf"(?<!\S)(?={_ROOT})({_UNDER_HOME})?.+?(?={_SENTENCE_GOES_ON})")
_SLASHED_WORD = re.compile(r"/(?!home/|Users/)[\w.-]+/([^/\s]*\s[^/]*)?")
"""A forum or a command, as in /r/name or /imagine/."""
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{256,}={0,2}\s*")
"""Every JPEG's starts with /9j/."""
_HOME_WITHIN = re.compile(
    r"""(?<=[\s(='"])(/home/|/Users/|[A-Za-z]:[\\/]+Users[\\/]+)[^\\/\s"]+(?=[\\/])"""
)


def shareable_settings(settings: Mapping[str, Any], *, is_tokenizer: bool = False) -> Any:
    """Without the fields that only say where a model or tokenizer lay. Hub names stay."""

    def is_local(field: str, value: object) -> bool:
        if not isinstance(value, str):
            return False
        if field in _MODEL_FIELDS:
            return not _HUB_NAME.fullmatch(value)
        names_file = is_tokenizer and _TOKENIZER_FIELD.fullmatch(field)
        return bool(names_file and re.search(r"[\\/]", value))

    return _rebuilt(settings, lambda pairs: {k: v for k, v in pairs if not is_local(k, v)})


def shareable_side_files(files: Mapping[str, Path | bytes]) -> dict[str, Path | bytes]:
    """A file with no local path keeps its bytes, and so does one that no loader could read."""
    shareable = dict(files)
    for name, content in files.items():
        if name.endswith((CONFIG, PIPELINE)):
            with suppress(RefusalError, RecursionError):
                old = (
                    read_json_object(content) if isinstance(content, Path) else json.loads(content)
                )
                new = shareable_settings(old, is_tokenizer=name.endswith(f"tokenizer_{CONFIG}"))
                if name == _MODULAR_PIPELINE:
                    new = _without_own_sources(new, {each.rpartition("/")[0] for each in files})
                if new != old:
                    shareable[name] = json_bytes(new)
    return shareable


def _without_own_sources(index: Mapping[str, Any], folders: Collection[str]) -> Any:
    """diffusers needs a modular pipeline's source only for a part that is not in its folder."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        part = dict(pairs)
        is_here = bool(part.get("subfolder")) and str(part["subfolder"]) in folders
        is_local = not _HUB_NAME.fullmatch(str(part.get(_SOURCE)))
        return part | {_SOURCE: None} if is_here and is_local else part

    return _rebuilt(index, table)


def shareable_text(text: str) -> str:
    """A metadata entry with a leading absolute path cut to its last name, inside JSON too, and
    with ~ for any other home folder."""
    if text.startswith(("{", "[")) and _QUOTED_ROOT.search(text):
        with suppress(ValueError, RecursionError):
            old = json.loads(text)
            if (new := _rebuilt(old, _with_short_keys, _last_name)) != old:
                text = json.dumps(new)
    return _HOME_WITHIN.sub("~", _last_name(text))


def _last_name(text: str) -> str:
    is_path = _ABSOLUTE.match(text) and not _BASE64.fullmatch(text)
    return _PATH.sub(_shortened, text) if is_path else text


def _shortened(found: re.Match[str]) -> str:
    if _SLASHED_WORD.fullmatch(path := found[0]):
        return path
    return "~" if _HOME.fullmatch(path) else re.split(r"[\\/]", path.rstrip("\\/"))[-1]


def _with_short_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Trainers count tags by folder, and two folders may have one name."""
    table: dict[str, Any] = {}
    for number, (key, value) in enumerate(pairs, 1):
        name = _last_name(key)
        table[f"{name} ({number})" if name in table else name] = value
    return table


def _rebuilt(
    value: Any, table: Callable[[list[tuple[str, Any]]], Any], text: Callable[[str], str] = str
) -> Any:
    if isinstance(value, Mapping):
        return table([(key, _rebuilt(each, table, text)) for key, each in value.items()])
    if isinstance(value, list):
        return [_rebuilt(each, table, text) for each in value]
    return text(value) if isinstance(value, str) else value
