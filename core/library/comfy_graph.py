"""ComfyUI's two JSON formats as one graph of the nodes that would run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import RefusalError

MAX_NODES = 20_000
_MUTED, _BYPASSED = 2, 4
_SUBGRAPH_INPUT, _SUBGRAPH_OUTPUT = "-10", "-20"
_OWN_WIDGET = "-1"
_WIDGET_TYPES = ("FLOAT", "INT", "STRING", "BOOLEAN", "COMBO", "COMFY_DYNAMICCOMBO_V3")
_MAX_DEPTH = 16
_LOADER = ("lora_name", "strength_model", "strength_clip")
# The editor's format keeps a node's values by position, and the API's by name.
_WIDGETS = {
    "LoraLoader": _LOADER,
    "LoraLoader|pysssss": _LOADER,
    "LoraLoaderModelOnly": _LOADER[:2],
    "Lora Loader Stack (rgthree)": tuple(
        f"{name}_0{number}" for number in range(1, 5) for name in ("lora", "strength")
    ),
    "CheckpointLoaderSimple": ("ckpt_name",),
    "CheckpointLoader|pysssss": ("ckpt_name",),
    "ImageOnlyCheckpointLoader": ("ckpt_name",),
    "ComfySwitchNode": ("switch",),
    "UNETLoader": ("unet_name",),
    "UnetLoaderGGUF": ("unet_name",),
}

Json = Mapping[str, Any]


@dataclass(eq=False, slots=True)
class Node:
    """`links` lead from an input's name to the node that feeds it."""

    type: str
    values: dict[str, Any] = field(default_factory=dict)
    links: dict[str, Node] = field(default_factory=dict)


def graph_of(document: Json) -> list[Node]:
    """Raises `LookupError`, `TypeError`, `ValueError` or `AttributeError` if it is no workflow."""
    if "nodes" in document:
        return _from_editor(document)
    for wrapper in ("prompt", "workflow"):
        if isinstance(inner := document.get(wrapper), dict) and "class_type" not in inner:
            return graph_of(inner)
    given = {at: n for at, n in document.items() if isinstance(n, dict) and "class_type" in n}
    _check_count(len(given))
    nodes = {at: Node(str(each["class_type"])) for at, each in given.items()}
    for at, each in given.items():
        for name, value in each.get("inputs", {}).items():
            if not (isinstance(value, list) and len(value) == 2):
                nodes[at].values[name] = value
            elif source := nodes.get(str(value[0])):
                nodes[at].links[name] = source
    return list(nodes.values())


def _check_count(count: int) -> None:
    if count > MAX_NODES:
        raise RefusalError(f"the workflow is over the limit of {MAX_NODES:,} nodes")


class _Link(NamedTuple):
    origin: str
    slot: int
    target: str
    target_slot: int


class _Scope:
    """The top graph, or one use of a subgraph by the node `holder` of the scope `outer`."""

    def __init__(
        self, graph: Json, outer: _Scope | None = None, holder: Json | None = None
    ) -> None:
        self.graph, self.outer, self.holder = graph, outer, holder or {}
        self.given: dict[str, Json] = {str(each["id"]): each for each in graph["nodes"]}
        self.links = dict(map(_link, filter(None, graph.get("links") or ())))
        self.inner: dict[str, _Scope] = {}
        self.nodes: dict[str, Node] = {}
        self.setters = {
            str(each["widgets_values"][0]): each
            for each in self.given.values()
            if each["type"] == "SetNode" and each.get("widgets_values")
        }


def _link(link: Any) -> tuple[Any, _Link]:
    if isinstance(link, dict):
        link = [link[n] for n in ("id", "origin_id", "origin_slot", "target_id", "target_slot")]
    return link[0], _Link(str(link[1]), link[2], str(link[3]), link[4])


def _from_editor(document: Json) -> list[Node]:
    subgraphs = {e["id"]: e for e in (document.get("definitions") or {}).get("subgraphs", ())}
    scopes, count = [(_Scope(document), 0)], 0
    for scope, depth in scopes:
        _check_count(count := count + len(scope.given))
        for at, each in scope.given.items():
            if each.get("mode") in (_MUTED, _BYPASSED):
                continue
            if each["type"] not in subgraphs:
                scope.nodes[at] = Node(str(each["type"]), dict(_values(each)))
            elif depth < _MAX_DEPTH:
                _check_count(count := count + len(subgraphs[each["type"]]["nodes"]))
                scope.inner[at] = _Scope(subgraphs[each["type"]], scope, each)
                scopes.append((scope.inner[at], depth + 1))
    known: dict[tuple[_Scope, _Link], Node | None] = {}
    for scope, _ in scopes:
        for at, node in scope.nodes.items():
            for port in scope.given[at].get("inputs") or ():
                if source := _source(scope, scope.links.get(port.get("link")), known):
                    node.links[str(port["name"])] = source
    return [node for scope, _ in scopes for node in scope.nodes.values()]


def _values(node: Json) -> Iterator[tuple[str, Any]]:
    values = node.get("widgets_values") or ()
    if isinstance(values, dict):
        yield from values.items()
        return
    names = _WIDGETS.get(node["type"]) or list(node.get("widgets_values_named") or ())
    for at, value in enumerate(values):
        yield names[at] if at < len(names) else f"#{at}", value


def _source(
    scope: _Scope, link: _Link | None, known: dict[tuple[_Scope, _Link], Node | None]
) -> Node | None:
    """The running node behind a link: past bypassed nodes, reroutes and subgraphs' edges."""
    found, passed = None, []
    while link and found is None:
        if (scope, link) in known:
            found = known[scope, link]
            break
        known[scope, link] = None  # which also ends a loop
        passed.append((scope, link))
        scope, link, found = _step(scope, link)
    known.update(dict.fromkeys(passed, found))
    return found


def _step(scope: _Scope, link: _Link) -> tuple[_Scope, _Link | None, Node | None]:
    if link.origin == _SUBGRAPH_INPUT and scope.outer:
        name = scope.graph["inputs"][link.slot]["name"]
        port = next((p for p in scope.holder.get("inputs") or () if p["name"] == name), {})
        if outside := scope.outer.links.get(port.get("link")):
            return scope.outer, outside, None
        return scope, None, _promoted(scope, name)
    if inner := scope.inner.get(link.origin):
        leaving = (each for each in inner.links.values() if each.target == _SUBGRAPH_OUTPUT)
        return inner, next((each for each in leaving if each.target_slot == link.slot), None), None
    node = scope.given.get(link.origin)
    if node is None or node.get("mode") == _MUTED:
        return scope, None, None
    if node["type"] == "GetNode":
        ports = scope.setters.get(str(node["widgets_values"][0]), {}).get("inputs") or []
    elif node["type"] in ("Reroute", "SetNode"):
        ports = node.get("inputs") or []
    elif node.get("mode") == _BYPASSED:
        # A bypassed node hands on the input of the output's type, at the same place if it can.
        kind, inputs = node["outputs"][link.slot]["type"], node.get("inputs") or []
        ports = [p for p in (*inputs[link.slot : link.slot + 1], *inputs) if p["type"] == kind]
    else:
        return scope, None, scope.nodes.get(link.origin)
    return scope, scope.links.get(ports[0].get("link")) if ports else None, None


def _promoted(scope: _Scope, name: str) -> Node | None:
    """The value of an input that the subgraph's node shows as its own. None leaves the value to
    the node inside."""
    values = scope.holder.get("widgets_values") or ()
    if proxies := (scope.holder.get("properties") or {}).get("proxyWidgets"):
        # These also list the widgets that are only shown, which hold no value of their own.
        names = [widget if str(owner) == _OWN_WIDGET else None for owner, widget in proxies]
    else:
        names = [
            port["name"] for port in scope.graph["inputs"] if port.get("type") in _WIDGET_TYPES
        ]
        if values and name in names and len(values) != len(names):
            return Node("a subgraph's input")
    shown = dict(zip(names, values, strict=False))
    return Node("Primitive", {"value": shown[name]}) if name in shown else None
