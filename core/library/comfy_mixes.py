"""The LoRAs that a ComfyUI workflow applies on the way to each of its samplers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import RefusalError
from ..plan.block_presets import read_weights
from .comfy_graph import Node
from .comfy_switches import bypass_switches, is_constant
from .mixes import MAX_LORAS, Mix, Wanted, strength_of

_MAX_SAMPLERS = 64
_SAMPLER = re.compile(r"sampler|guider|detailer|ultimatesd", re.IGNORECASE)
_NOT_PROMPT = re.compile(r"model|latent|image|pixels|samples|vae|sigmas|clip", re.IGNORECASE)
_MODEL_NAMES = ("ckpt_name", "unet_name")

_Row = tuple[Any, Any, Any]
"""A LoRA's name, and its strengths on the model and on the text encoders."""


def workflow_mixes(nodes: list[Node]) -> list[Mix]:
    """One for each different chain, as Wan 2.2's pair of models has two."""
    bypass_switches(nodes)
    samplers = [node for node in nodes if _SAMPLER.search(node.type) and "model" in node.links]
    if len(samplers) > _MAX_SAMPLERS:
        raise RefusalError(f"the workflow is over the limit of {_MAX_SAMPLERS} samplers")
    return list(dict.fromkeys(map(_mix, samplers)))


def _mix(sampler: Node) -> Mix:
    on_model = _chain(sampler, "model")
    on_text = _text_chain(sampler)
    if on_text is None:
        on_text = [node for node in on_model if "clip" in node.links]
    loras: list[Wanted] = []
    notes: list[str] = []
    in_model, in_text = set(on_model), set(on_text)
    for node in dict.fromkeys((*on_model, *on_text)):
        try:
            loras += _wanted(node, node in in_model, node in in_text)
        except RefusalError as refusal:
            notes.append(f"The node {node.type} is left out: {refusal}")
        if len(loras) > MAX_LORAS:
            raise RefusalError(f"the workflow is over the limit of {MAX_LORAS} LoRAs")
    first = on_model[0]
    if first.links and {*first.values, *first.links}.isdisjoint(_MODEL_NAMES):
        notes.append(f"The model comes from {first.type}, so LoRAs before that are not found.")
    return Mix(tuple(loras), _model_name(first), tuple(notes))


def _model_name(loader: Node) -> str | None:
    for port in _MODEL_NAMES:
        with suppress(RefusalError):
            if isinstance(name := _value(loader, port), str):
                return name
    return None


def _chain(end: Node, port: str) -> list[Node]:
    """The nodes that one kind of input has passed through, the first of them first."""
    chain: dict[Node, None] = {}
    node = end.links.get(port)
    while node and node not in chain:
        chain[node] = None
        node = node.links.get(port)
    return list(reversed(chain))


def _text_chain(sampler: Node) -> list[Node] | None:
    """Behind the encoder of the sampler's prompt, or None if there is no telling which that is."""
    pending, seen = [sampler], {sampler}
    while pending:
        node = pending.pop()
        if "clip" in node.links:
            return _chain(node, "clip")
        # The positive prompt goes on top, to be followed first.
        for port in sorted(node.links, key=lambda port: port != "negative"):
            if not _NOT_PROMPT.search(port) and (source := node.links[port]) not in seen:
                seen.add(source)
                pending.append(source)
    return None


def _wanted(node: Node, on_model: bool, on_text: bool) -> list[Wanted]:
    found = []
    weights = read_weights(str(_value(node, "block_vector") or ""))
    if weights and _value(node, "inverse"):
        raise RefusalError("its block weights are inverted")
    for name, strength, text in _rows(node):
        if isinstance(name, str) and name != "None" and _value(node, "bypass") is not True:
            text = strength_of(strength if text is None else text) if on_text else 0.0
            strength = strength_of(strength) if on_model else 0.0
            if strength or text:
                found.append(Wanted(name, strength, None if text == strength else text, weights))
    return found


def _rows(node: Node) -> Iterator[_Row]:
    ports = (*node.values, *node.links)
    if "lora_name" in ports and "strength_model" in ports:
        name = _value(node, "lora_name")
        name = name.get("content") if isinstance(name, dict) else name
        yield name, _value(node, "strength_model"), _value(node, "strength_clip")
    elif node.type.startswith("Power Lora Loader"):
        for row in node.values.values():
            if isinstance(row, dict) and row.get("on") and "lora" in row:
                yield row["lora"], row.get("strength"), row.get("strengthTwo")
    elif "lora_01" in ports and "strength_01" in ports:
        for port in dict.fromkeys(port for port in ports if re.fullmatch(r"lora_\d\d", port)):
            yield _value(node, port), _value(node, port.replace("lora", "strength")), None
    elif any("lora" in name.lower() for name in (node.type, *node.links)) or (
        _value(node, "lora_name") not in (None, "None")
    ):
        raise RefusalError("Tensorweld cannot tell which LoRAs it loads")


def _value(node: Node, name: str) -> Any:
    if (source := node.links.get(name)) is None:
        return node.values.get(name)
    if not is_constant(source):
        raise RefusalError(f"its {name} is computed by {source.type}")
    return next(iter(source.values.values()))
