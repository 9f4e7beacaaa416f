"""peft's settings, from adapter_config.json or from the metadata where diffusers keeps them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import RefusalError
from ..storage import Checkpoint
from ..storage.checkpoint import ADAPTER_CONFIG, ADAPTER_STEM
from ..storage.json_files import read_json_object
from .details import json_object
from .dialects import PEFT_PREFIX, Address

METADATA_ENTRY = "lora_adapter_metadata"
_TYPES = ("LORA", "LOHA", "LOKR", "IA3", "OFT", "BOFT", "TRAINABLE_TOKENS")
_MOVED_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_MOVED_BASE_REMEDY = (
    "Have peft save it as a plain LoRA, with save_pretrained's "
    "path_initial_model_for_weight_conversion, or merge it in peft."
)
_DEPENDS_ON_INPUT = ("alora_invocation_tokens", "arrow_config")
_UNSUPPORTED = ("use_qalora", "use_bdlora", "layer_replication")
_DEFAULT_ALPHA = 8
_TIED_NAMES = (".embed_tokens.", ".lm_head.")
_LANGUAGE_MODEL = re.compile(
    re.escape(PEFT_PREFIX)
    + r"(model\.(layers|decoder|language_model|visual)|language_model|(transformer\.)?h|lm_head)\."
)
_PLAIN_NAME = re.compile(r"[\w.]+")
_MAX_PATTERN = 500
_MOST_REPEATS = 5


class _Overrides:
    """A number for each pattern. The first that matches the end of a module's name counts."""

    def __init__(self, field: str, patterns: Any, file: str) -> None:
        if not isinstance(patterns, dict):
            raise RefusalError(f"{field} is not a table of names and numbers", file=file)
        # diffusers writes a pattern per layer, so plain names are looked up and not searched for.
        self._names: dict[str, tuple[int, float]] = {}
        self._expressions: list[tuple[re.Pattern[str], tuple[int, float]]] = []
        for order, (pattern, value) in enumerate(patterns.items()):
            entry = order, _number(f"{field} {pattern!r}", value, file)
            if _PLAIN_NAME.fullmatch(pattern):
                self._names[pattern] = entry
            else:
                self._expressions.append((_compiled(pattern, file, start=r"(.*\.)?"), entry))

    def find(self, module: str) -> float | None:
        words = module.split(".")
        endings = (".".join(words[first:]) for first in range(len(words)))
        found = [self._names[ending] for ending in endings if ending in self._names]
        found += [entry for pattern, entry in self._expressions if pattern.fullmatch(module)]
        return min(found)[1] if found else None


class PeftConfig:
    """One component's settings."""

    def __init__(self, fields: Mapping[str, Any], file: str) -> None:
        self.fields = dict(fields)
        if "alpha" in fields:  # LoHa and LoKr
            self.fields["lora_alpha"] = fields["alpha"]
        if fields.get("peft_type") in ("LORA", "LOHA", "LOKR"):
            self.fields.setdefault("lora_alpha", _DEFAULT_ALPHA)
        if self.fields.get("lora_alpha") is not None:
            _number("lora_alpha", self.fields["lora_alpha"], file)
        feedforward = fields.get("feedforward_modules")
        self._feedforward = _compiled(feedforward, file) if isinstance(feedforward, str) else None
        self._overrides = {
            field: _Overrides(table, fields[table], file)
            for field, table in (("lora_alpha", "alpha_pattern"), ("r", "rank_pattern"))
            if fields.get(table)
        }

    def for_module(self, module: str) -> Mapping[str, Any]:
        """The fields, with this module's own alpha and rank."""
        if not self._overrides and not self._feedforward:
            return self.fields
        found = ((field, each.find(module)) for field, each in self._overrides.items())
        own: dict[str, Any] = {field: value for field, value in found if value is not None}
        if self._feedforward:  # IA3 takes a list of names or one expression
            own["feedforward_modules"] = [module] if self._feedforward.fullmatch(module) else []
        return self.fields | own if own else self.fields

    def obstacle(self) -> tuple[str, str] | None:
        """Why no layer of the adapter can be fused, and what to do about it."""
        fields = self.fields
        if (kind := fields.get("peft_type") or "LORA") not in _TYPES:
            return f"it is a peft adapter of type {kind}, which Tensorweld cannot fuse", ""
        start = str(fields.get("init_lora_weights")).lower()
        moved = [f"init_lora_weights is {start}"] if start.startswith(_MOVED_BASE) else []
        moved += [
            f"{name} is set" for name in ("lora_ga_config", "kasa_config") if fields.get(name)
        ]
        if moved:
            problem = f"its training began from an altered base ({moved[0]}), so adding it is wrong"
            return problem, _MOVED_BASE_REMEDY
        for name in _DEPENDS_ON_INPUT:
            if fields.get(name):
                return f"its effect depends on the input ({name}), so it cannot be fused", ""
        for name in _UNSUPPORTED:
            if fields.get(name):
                return f"it uses peft's {name}, which Tensorweld cannot fuse", "Merge it in peft."
        return None


def _number(name: str, value: Any, file: str) -> float:
    if not isinstance(value, int | float) or not abs(value) < 1e30:
        raise RefusalError(f"{name} is {value!r}, which is not a usable number", file=file)
    return value


def _compiled(pattern: str, file: str, start: str = "") -> re.Pattern[str]:
    # Many repeats or choices, or a group that repeats, can take for ever to fail.
    forks = len(re.findall(r"[*+{]", pattern)) + len(re.findall(r"[?(]", pattern)) / 3
    if forks > _MOST_REPEATS or len(pattern) > _MAX_PATTERN or re.search(r"\)[*+{]", pattern):
        raise RefusalError(f"the pattern {pattern[:60]!r} is too complex", file=file)
    try:
        return re.compile(f"{start}({pattern})")
    except (re.error, OverflowError) as error:
        raise RefusalError(
            f"{pattern!r} is not a regular expression ({error})", file=file
        ) from None


def lists_module(names: Any, module: str) -> bool:
    """Whether one of a configuration's list of names is the end of this module's."""
    return isinstance(names, list) and any(module.endswith(str(name)) for name in names)


def written_before(config: Mapping[str, Any], minor_version: int) -> bool:
    """Whether a peft older than 0.`minor_version` wrote it. It has signed its files since 0.18."""
    version = re.match(r"0\.(\d{1,4})", str(config.get("peft_version") or "0.17"))
    return "peft_type" in config and version is not None and int(version[1]) < minor_version


class PeftConfigs:
    """The settings of every component, by diffusers' folder name. "" serves them all."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.by_folder: dict[str, PeftConfig] = {}
        path = checkpoint.path
        if beside := own_config(checkpoint):
            fields = dict(read_json_object(beside))
            # peft ties only what it finds under these names, and otherwise just warns.
            if not any(name in key for key in checkpoint.tensors for name in _TIED_NAMES):
                fields.pop("ensure_weight_tying", None)
            self.by_folder[""] = PeftConfig(fields, str(beside))
            return
        if text := checkpoint.metadata.get(METADATA_ENTRY):
            if (entries := json_object(text)) is None:
                raise RefusalError(
                    f"its metadata entry {METADATA_ENTRY} is not a JSON object, so its scale is "
                    "unknown",
                    file=path,
                )
            grouped: dict[str, dict[str, Any]] = {}
            for entry, value in entries.items():
                folder, _, field = entry.rpartition(".")
                grouped.setdefault(folder, {})[field] = value
            self.by_folder = {name: PeftConfig(each, str(path)) for name, each in grouped.items()}

    def for_layer(self, name: str, address: Address) -> Mapping[str, Any]:
        if config := self.by_folder.get(address.folder or "?"):
            return config.for_module(address.module)
        if config := self.by_folder.get(""):
            return config.for_module(name.removeprefix(PEFT_PREFIX))
        return {}


def own_config(checkpoint: Checkpoint) -> Path | None:
    """A LoRA in a downloads folder does not own a configuration that happens to lie there."""
    if (path := checkpoint.path) is None:
        return None
    folder = path if path.is_dir() else path.parent
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    if folder == path or path.name.startswith(f"{ADAPTER_STEM}."):
        return folder / ADAPTER_CONFIG
    is_taken = any(folder.glob(f"{ADAPTER_STEM}.*"))
    return folder / ADAPTER_CONFIG if has_peft_names(checkpoint) and not is_taken else None


def needs_config(checkpoint: Checkpoint) -> bool:
    """Whether only peft loads this file, which takes the scale from its configuration.

    Trainers of diffusion models publish peft's names alone, meant for loaders that scale by 1.
    """
    if checkpoint.path is None or not has_peft_names(checkpoint):
        return False
    if checkpoint.sets[0].stem == ADAPTER_STEM:
        return True
    keys = checkpoint.tensors
    return any(map(_LANGUAGE_MODEL.match, keys)) and not any(k.endswith(".alpha") for k in keys)


def has_peft_names(checkpoint: Checkpoint) -> bool:
    return any(key.startswith(PEFT_PREFIX) for key in checkpoint.tensors)
