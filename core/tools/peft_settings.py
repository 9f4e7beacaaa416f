"""Ranks and alphas as peft and diffusers read them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..adapters.peft_config import METADATA_ENTRY

Settings = Mapping[str, Any]


def rank_settings(modules: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """For modules with these ranks and alphas."""
    usual = Counter(modules.values()).most_common(1)[0][0]
    odd = tuple(f".{name}" for name, each in modules.items() if each != usual)
    # A pattern also matches the end of a longer name, and the first match wins.
    named = sorted((name for name in modules if f".{name}".endswith(odd)), key=len, reverse=True)
    return {
        "r": usual[0],
        "lora_alpha": usual[1],
        "use_rslora": False,
        "rank_pattern": {name: modules[name][0] for name in named},
        "alpha_pattern": {name: modules[name][1] for name in named},
    }


def as_metadata(by_folder: Mapping[str, Settings]) -> dict[str, str]:
    entries = {
        f"{folder}.{field}" if folder else field: value
        for folder, settings in by_folder.items()
        for field, value in settings.items()
    }
    return {METADATA_ENTRY: json.dumps(entries)}
