"""What a file's metadata says about its training, for people to read."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

_TRAINING = {
    "Title": ("modelspec.title", "ss_output_name", "name"),
    "Author": ("modelspec.author",),
    "Base model": ("ss_sd_model_name", "base_model_name_or_path"),
    "Base version": ("ss_base_model_version", "modelspec.architecture"),
    "Network": ("ss_network_module", "peft_type"),
    "Rank": ("ss_network_dim", "r"),
    "Alpha": ("ss_network_alpha", "lora_alpha"),
    "Steps": ("ss_steps", "ss_max_train_steps", "step"),
    "Epochs": ("ss_epoch", "ss_num_epochs", "epoch"),
    "Images": ("ss_num_train_images",),
    "Resolution": ("ss_resolution", "modelspec.resolution"),
    "Learning rate": ("ss_learning_rate",),
    "Optimiser": ("ss_optimizer",),
    "Clip skip": ("ss_clip_skip",),
}
_TRIGGER_ENTRIES = ("modelspec.trigger_phrase", "trigger_words", "trigger_word")
_MOST_TRIGGERS = 8
_LONGEST_TEXT = 200


def json_object(text: str | None) -> dict[str, Any] | None:
    try:
        value = json.loads(text or "")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def network_arguments(metadata: Mapping[str, str]) -> dict[str, str]:
    arguments = json_object(metadata.get("ss_network_args")) or {}
    dim = {"dim": metadata.get("ss_network_dim", "")}
    return dim | {name: str(value) for name, value in arguments.items()}


def training_details(metadata: Mapping[str, str], config: Mapping[str, Any]) -> dict[str, str]:
    known = {**config, **(json_object(metadata.get("training_info")) or {}), **metadata}
    details = {}
    for label, entries in _TRAINING.items():
        texts = (one_line(str(known.get(entry))) for entry in entries)
        if text := next((text for text in texts if text not in ("", "None")), None):
            details[label] = text
    return details


def trigger_words(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """The stated trigger phrases, or else the tags that most training captions had."""
    for entry in _TRIGGER_ENTRIES:
        if words := [word for word in map(one_line, metadata.get(entry, "").split(",")) if word]:
            return tuple(words[:_MOST_TRIGGERS])
    counts: Counter[str] = Counter()
    for folder in (json_object(metadata.get("ss_tag_frequency")) or {}).values():
        for tag, count in folder.items() if isinstance(folder, dict) else ():
            if isinstance(count, int) and tag.strip():
                counts[one_line(tag)] += count
    common = counts.most_common(_MOST_TRIGGERS)
    return tuple(tag for tag, count in common if 2 * count >= common[0][1])


def one_line(text: str, limit: int = _LONGEST_TEXT) -> str:
    """A stranger's text, without line breaks or control characters."""
    return "".join(filter(str.isprintable, " ".join(text[:limit].split())))
