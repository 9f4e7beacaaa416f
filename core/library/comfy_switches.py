"""Taking the switches out of a ComfyUI graph, so that links lead where the values come from."""

from __future__ import annotations

import re

from .comfy_graph import Node

_CONSTANT = re.compile(r"primitive|constant|^(easy )?(float|string|boolean)$", re.IGNORECASE)
_MAX_DEPTH = 64


def is_constant(node: Node) -> bool:
    """Whether its first value is what it gives."""
    return not node.links and bool(node.values) and bool(_CONSTANT.search(node.type))


def bypass_switches(nodes: list[Node]) -> None:
    """A switch whose setting is computed stays in the graph."""
    sources: dict[Node, Node] = {}

    def source_of(node: Node, depth: int = 0) -> Node:
        if node not in sources:
            sources[node] = node  # which also ends a loop
            if depth < _MAX_DEPTH:
                passes_on = _CONSTANT.search(node.type) or "switch" in node.type.lower()
                links = node.links if passes_on else {}
                inputs = {port: source_of(each, depth + 1) for port, each in links.items()}
                sources[node] = _chosen(node, inputs) or node
        return sources[node]

    for node in nodes:
        node.links = {port: source_of(each) for port, each in node.links.items()}


def _chosen(node: Node, inputs: dict[str, Node]) -> Node | None:
    if node.type.startswith("Any Switch"):  # rgthree's, which takes its first input that runs
        return inputs[min(inputs)] if inputs else None
    if node.type.startswith("Primitive"):
        return inputs.get("value")
    setting = node.values.get("switch")
    if control := inputs.get("switch"):
        setting = next(iter(control.values.values())) if is_constant(control) else None
    if not isinstance(setting, bool):
        return None
    return inputs.get("on_true" if setting else "on_false")
