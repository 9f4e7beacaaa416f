"""Ranks and alphas as peft and diffusers read them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..adapters.dialects import PEFT_PREFIX
from ..adapters.peft_config import METADATA_ENTRY
from ..plan.local_paths import shareable_settings
from .targets import Target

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
        for field, value in shareable_settings(settings).items()
    }
    return {METADATA_ENTRY: json.dumps(entries)}


def peft_settings(
    targets: Sequence[Target], dialect: str, ranks: Mapping[str, int]
) -> dict[str, Settings]:
    """Every scale is folded into the factors, so each alpha is its rank."""
    by_folder: dict[str, list[Target]] = {}
    for target in targets if dialect == "peft" else ():
        if target.layer in ranks and not target.is_bias:
            folder = "" if target.prefix == PEFT_PREFIX else target.prefix.removesuffix(".")
            by_folder.setdefault(folder, []).append(target)
    return {
        folder: {
            "peft_type": "LORA",
            "target_modules": [target.module for target in own],
            "fan_in_fan_out": any(target.turned for target in own),
            **rank_settings({each.module: (ranks[each.layer], ranks[each.layer]) for each in own}),
        }
        for folder, own in by_folder.items()
    }
