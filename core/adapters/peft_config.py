"""peft's settings, from adapter_config.json or from the metadata where diffusers keeps them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import isfinite
from typing import Any

from ..errors import RefusalError
from ..storage import Checkpoint
from ..storage.json_files import read_json_object
from .details import json_object
from .dialects import Address

CONFIG_FILE = "adapter_config.json"
_METADATA_ENTRY = "lora_adapter_metadata"
_TYPES = ("LORA", "LOHA", "LOKR", "IA3", "OFT", "BOFT", "TRAINABLE_TOKENS")
_MOVED_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_MOVED_BASE_REMEDY = (
    "Have peft save it as a plain LoRA, with save_pretrained's "
    "path_initial_model_for_weight_conversion, or merge it in peft."
)
_DEPENDS_ON_INPUT = ("alora_invocation_tokens", "arrow_config")
_UNSUPPORTED = ("use_qalora", "use_bdlora", "layer_replication")
_PLAIN_NAME = re.compile(r"[\w.]+")
_MAX_PATTERN = 500


class PeftConfig:
    """One component's settings."""

    def __init__(self, fields: Mapping[str, Any], file: str) -> None:
        self._file = file
        self.fields = dict(fields)
        if "alpha" in fields:  # LoHa and LoKr
            self.fields["lora_alpha"] = fields["alpha"]
        if self.fields.get("lora_alpha") is not None:
            self._number("lora_alpha", self.fields["lora_alpha"])
        patterns = fields.get("alpha_pattern") or {}
        if not isinstance(patterns, dict):
            raise RefusalError("alpha_pattern is not a table of names and numbers", file=file)
        # diffusers writes a pattern per layer, so plain names are looked up and not searched for.
        self._names: dict[str, tuple[int, float]] = {}
        self._expressions: list[tuple[re.Pattern[str], tuple[int, float]]] = []
        for order, (pattern, alpha) in enumerate(patterns.items()):
            entry = order, self._number(f"alpha_pattern {pattern!r}", alpha)
            if _PLAIN_NAME.fullmatch(pattern):
                self._names[pattern] = entry
            else:
                self._expressions.append((self._compiled(pattern), entry))

    def for_module(self, module: str) -> Mapping[str, Any]:
        """The fields, with the alpha of the first pattern that matches the end of the name."""
        if not self._names and not self._expressions:
            return self.fields
        words = module.split(".")
        endings = (".".join(words[first:]) for first in range(len(words)))
        found = [self._names[ending] for ending in endings if ending in self._names]
        found += [entry for pattern, entry in self._expressions if pattern.fullmatch(module)]
        return self.fields | {"lora_alpha": min(found)[1]} if found else self.fields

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

    def _number(self, name: str, value: Any) -> float:
        if not isinstance(value, int | float) or abs(value) > 1e30 or not isfinite(value):
            raise RefusalError(
                f"{name} is {value!r}, which is not a usable number", file=self._file
            )
        return value

    def _compiled(self, pattern: str) -> re.Pattern[str]:
        # A repeated group that itself repeats can take for ever to fail.
        if len(pattern) > _MAX_PATTERN or re.search(r"[*+}|][^(]*\)[*+{]", pattern):
            raise RefusalError(f"alpha_pattern {pattern[:60]!r} is too complex", file=self._file)
        try:
            return re.compile(rf"(.*\.)?({pattern})")
        except re.error as error:
            raise RefusalError(
                f"alpha_pattern {pattern!r} is not a regular expression ({error})", file=self._file
            ) from None


class PeftConfigs:
    """The settings of every component, by diffusers' folder name. "" serves them all."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.by_folder: dict[str, PeftConfig] = {}
        if path := checkpoint.path:
            beside = (path if path.is_dir() else path.parent) / CONFIG_FILE
            # A LoRA in a downloads folder does not own a configuration that happens to lie there.
            own = path.is_dir() or path.name.startswith("adapter_model.")
            if (own or has_peft_names(checkpoint)) and beside.is_file():
                self.by_folder[""] = PeftConfig(read_json_object(beside), str(beside))
                return
        if text := checkpoint.metadata.get(_METADATA_ENTRY):
            if (entries := json_object(text)) is None:
                raise RefusalError(
                    f"its metadata entry {_METADATA_ENTRY} is not a JSON object, so its scale is "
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
            return config.for_module(name.removeprefix("base_model.model."))
        return {}


def has_peft_names(checkpoint: Checkpoint) -> bool:
    return any(key.startswith("base_model.model.") for key in checkpoint.tensors)
