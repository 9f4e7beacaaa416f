"""The end of a tensor's name, which says what part it plays in its layer."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import TypeVar

_Value = TypeVar("_Value")

NUMBERS = frozenset({"alpha", "on_input", "scaled_oft"})
"""Slots of one number, read when the adapter opens."""
PLAIN = frozenset({"weight", "bias", "scale"})
"""Slots that a model's own tensors have too."""

_NAMED_AS_THEY_ARE = """
    alpha on_input scaled_oft reshape_weight dora_scale diff diff_b diff_m w_norm b_norm set_weight
    hada_w1_a hada_w1_b hada_w2_a hada_w2_b hada_t1 hada_t2
    lokr_w1 lokr_w1_a lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b lokr_t2
    oft_blocks rescale boft_R boft_s ia3_l lora_embedding_A lora_embedding_B weight bias scale
"""
_DOWN = ("lora_down", "lora_A", "lora.down", "lora_linear_layer.down", "lora.A", "down")
_UP = ("lora_up", "lora_B", "lora.up", "lora_linear_layer.up", "lora.B", "up")
_COPIES = ("modules_to_save", "original_module")

_ENDINGS = {
    **{slot: slot for slot in _NAMED_AS_THEY_ARE.split()},
    **{f"{name}.weight": "lora_down" for name in _DOWN},
    **{f"{name}.weight": "lora_up" for name in _UP},
    **{
        f"{name}.weight": name
        for name in ("lora_mid", "oft_R", "oft_embedding_R", "a1", "a2", "b1", "b2", "bm")
    },
    "lora_A": "lora_down",
    "lora_B": "lora_up",
    "lora_B.bias": "lora_bias",
    "lora_up.bias": "lora_bias",
    "lora.up.bias": "lora_bias",
    "lora_linear_layer.up.bias": "lora_bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "magnitude": "magnitude",
    "oft_R.scaled_oft": "scaled_oft",
    "base_layer.weight": "base_weight",
    "base_layer.bias": "base_bias",
    **{f"{copy}.{name}": f"{copy}.{name}" for copy in _COPIES for name in ("weight", "bias")},
    "token_adapter.base_layer.weight": "base_weight",
    "token_adapter.base_layer.bias": "base_bias",
    "token_adapter.trainable_tokens_delta": "token_rows",
    "trainable_tokens_delta": "token_rows",
}
_USUAL = {
    end: _ENDINGS[f"lora_{end}"] for end in ("A.weight", "B.weight", "down.weight", "up.weight")
}
_LONGEST = max(ending.count(".") for ending in _ENDINGS) + 1
_UNSETTLED = frozenset({"weight", "bias", "modules_to_save.weight", "modules_to_save.bias"})
# In a live model, peft keeps each tensor under the adapter's name, usually "default".
_ADAPTER_NAME = re.compile(
    r"(\.(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector))"
    r"\.(?!weight$|bias$)[\w-]+(?=\.weight$|\.bias$|$)|\.default(?=\.|$)"
)


@lru_cache(maxsize=8192)  # each key is asked about twice, and the LoRAs of a stack share theirs
def split_key(key: str) -> tuple[str, str | None]:
    """The module and the slot. A key with no known ending has no slot."""
    module, _, rest = key.partition(".lora_")
    if rest in _USUAL and module and ".default" not in module:
        return module, _USUAL[rest]
    key = _ADAPTER_NAME.sub(r"\1", key)
    found: tuple[str, str | None] = key, None
    dot = len(key)
    for _ in range(_LONGEST):
        dot = key.rfind(".", 0, dot)
        if dot <= 0:
            break
        if slot := _ENDINGS.get(key[dot + 1 :]):
            found = key[:dot], slot
    return found


def settle(slots: dict[str, _Value]) -> None:
    """Give one meaning to the slots that depend on what else the layer has."""
    if _UNSETTLED.isdisjoint(slots):
        return
    if "on_input" in slots and "weight" in slots:
        slots["ia3_weight"] = slots.pop("weight")
    # peft may save a retrained module twice, and beside it the original that it no longer calls.
    for name in ("weight", "bias"):
        if f"modules_to_save.{name}" in slots:
            slots[name] = slots.pop(f"modules_to_save.{name}")
        if name in slots:
            slots.pop(f"original_module.{name}", None)
