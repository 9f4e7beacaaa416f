"""Reading an item's header and the files beside it."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..adapters import adapter_from, is_adapter
from ..adapters.details import json_object, one_line
from ..errors import RefusalError
from ..families import Model
from ..plan.match import adapter_families
from ..storage import open_checkpoint
from ..user_files import read_text
from .items import Item

_MAX_SIDECAR = 4_000_000
_MAX_TEXT, _MAX_WORDS = 2000, 24
_STATED = re.compile(r"^\W*(?:trigger|activation|trained)[ _]?\w*\s*[:=](.+)", re.I | re.M)


def described(item: Item) -> Item:
    try:
        item = _from_header(item)
    except RefusalError as refusal:
        return replace(item, kind="unreadable", problem=refusal.problem[:_MAX_TEXT])
    if item.path.is_dir():
        return item
    # Weakest first: a person's own notes in Forge outrank the publisher's.
    for name, *_ in reversed(item.stamp[1:]):
        with suppress(RefusalError):
            item = _with_sidecar(item, item.path.with_name(name))
    return item


def _from_header(item: Item) -> Item:
    checkpoint = open_checkpoint(item.path)
    item = replace(item, size=sum(file.size for file in checkpoint.files))
    if not is_adapter(checkpoint):
        model = Model.of(checkpoint)
        family = model.components[0].family
        families = (family.title,) if family else ()
        title = _line(checkpoint.metadata.get("modelspec.title"))
        return replace(
            item, kind="model", families=families, variant=model.title or "", title=title
        )
    adapter = adapter_from(checkpoint)
    return replace(
        item,
        kind="lora",
        families=tuple(sorted(family.title for family in adapter_families(adapter))),
        ranks=adapter.ranks,
        kinds=adapter.kinds,
        trigger_words=adapter.trigger_words,
        title=adapter.training.get("Title", ""),
        alias=_line(checkpoint.metadata.get("ss_output_name")),
    )


def _with_sidecar(item: Item, path: Path) -> Item:
    text = read_text(path, _MAX_SIDECAR)
    if path.suffix.lower() == ".txt":
        text = text[:_MAX_TEXT].strip()
        # A single short line is how people note a trigger; anything longer is prose.
        is_note = "\n" not in text and len(text) < 200 and not text.endswith((".", "!"))
        words = _STATED.findall(text) or ([text] if is_note and "://" not in text else [])
        return replace(item, trigger_words=_words(words) or item.trigger_words, description=text)
    fields = json_object(text) or {}
    model, trained = fields.get("model"), fields.get("trainedWords")
    words = [fields.get("activation text"), *(trained if isinstance(trained, list) else ())]
    about = _line(fields.get("description") or fields.get("notes"))
    strength = fields.get("preferred weight")
    # Forge writes 0 for "no preference".
    is_given = isinstance(strength, int | float) and 0 < abs(strength) < 1e6
    return replace(
        item,
        trigger_words=_words(words) or item.trigger_words,
        title=_line(model.get("name") if isinstance(model, dict) else None) or item.title,
        description=_line(html.unescape(re.sub(r"<[^<>]*>", " ", about))) or item.description,
        strength=float(strength or 0) if is_given else item.strength,
    )


def _words(texts: Iterable[Any]) -> tuple[str, ...]:
    words = (word.strip() for text in texts for word in _line(text).split(","))
    return tuple(dict.fromkeys(filter(None, words)))[:_MAX_WORDS]


def _line(value: Any) -> str:
    return one_line(value, _MAX_TEXT) if isinstance(value, str) else ""
