"""A stack of LoRAs as another tool names it, and the tags that prompts hold."""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import isfinite

from ..errors import RefusalError
from ..plan.block_presets import read_weights
from ..plan.block_weights import NO_WEIGHTS, BlockWeights

MAX_LORAS = 256
_TAG = re.compile(r"<\s*(?:lora|lyco)\s*:([^<>]*)>", re.IGNORECASE)
_NEGATIVE = re.compile(r"^(?:Negative prompt|Steps):", re.MULTILINE)
_MODEL = re.compile(r"^Steps:.*?[ ,]Model: ([^,\r\n]+)", re.MULTILINE)
_ALIASES = {"w": "lbw"}


@dataclass(frozen=True, slots=True)
class Wanted:
    """One LoRA. `text_strength` is None where the text encoders get `strength` too."""

    name: str
    strength: float = 1.0
    text_strength: float | None = None
    block_weights: BlockWeights = NO_WEIGHTS


@dataclass(frozen=True, slots=True)
class Mix:
    """`notes` name whatever the source does that the mix leaves out."""

    loras: tuple[Wanted, ...]
    model: str | None = None
    notes: tuple[str, ...] = ()


def prompt_mix(text: str) -> Mix:
    """From a prompt or Forge's generation text. Forge applies no tag in a negative prompt."""
    positive = _NEGATIVE.split(text, maxsplit=1)[0]
    tags = _TAG.findall(positive)
    if len(tags) > MAX_LORAS:
        raise RefusalError(f"the prompt has {len(tags):,} LoRAs, over the limit of {MAX_LORAS}")
    loras, notes = [], []
    for tag in tags:
        name, *parts = (part.strip() for part in tag.split(":"))
        try:
            lora, unused = _from_tag(name, parts)
        except RefusalError as refusal:
            notes.append(f"{name} is left out: {refusal}")
            continue
        loras.append(lora)
        notes += (f"{name}: {part} cannot be baked in, so it is ignored." for part in unused)
    model = _MODEL.search(text)
    return Mix(tuple(loras), model[1].strip() if model else None, tuple(notes))


def _from_tag(name: str, parts: list[str]) -> tuple[Wanted, list[str]]:
    """<lora:name:te:unet>, in which one number serves both and any part may be named."""
    places, fields = iter(("te", "unet", "dyn")), {}
    for part in filter(None, parts):
        label, equals, value = part.partition("=")
        if not equals:
            label, value = next(places, part), part
            # The block-weight extension also takes its list or preset in the second place.
            if label == "unet" and (value[0].isalpha() or value.count(",") > 1):
                label = "lbw"
        label = label.strip().lower()
        fields[_ALIASES.get(label, label)] = value
    text = strength_of(fields.pop("te", 1))
    strength = strength_of(fields.pop("unet", text))
    weights = read_weights(fields.pop("lbw", ""))
    unused = [f"{label}={value}" for label, value in fields.items()]
    return Wanted(name, strength, None if text == strength else text, weights), unused


def strength_of(value: object) -> float:
    try:
        if isfinite(number := float(str(value).replace("−", "-"))):
            return number
    except ValueError:
        pass
    raise RefusalError(f"{str(value)[:40]!r} is not a strength")
