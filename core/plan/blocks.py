"""A model's blocks and layers by name, and what block weights mean for each of its tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import translate
from functools import cached_property
from itertools import groupby
from math import isfinite
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..errors import RefusalError
from ..families import Component, Model
from ..families.component import TEXT_ENCODERS
from .block_lists import INPUT_LAYERS, OUTPUT_LAYERS, OUTSIDE, TEXT, list_rules
from .block_weights import BlockWeights

ALL = "all"
_GROUPS = {
    OUTSIDE: (INPUT_LAYERS, OUTPUT_LAYERS),
    TEXT: TEXT_ENCODERS,
    **{name: (name,) for name in (INPUT_LAYERS, OUTPUT_LAYERS, "vae", "other")},
    **{role: (role,) for role in TEXT_ENCODERS if role != TEXT},
}
_CROSS = r"attn2\.|cross_att|encoder_attn"
_LAYER_TYPES = {
    "attention": r"attn|attention(?!_norm|_layernorm)",
    "self_attention": rf"^(?!.*(?:{_CROSS})).*(?:attn|attention(?!_norm|_layernorm))",
    "cross_attention": _CROSS,
    "mlp": r"[._](mlp|ff|ffn|ff_context|feed_forward|DenseReluDense|\w*moe)\.",
    "attention_mlp": r"single_blocks\.\d+\.linear[12]\.",
    "modulation": r"_mod\.|modulation",
    "convolution": r"conv|(in|out)_layers\.|skip_connection|\.op\.",
}
_RANGE = re.compile(r"(.+?)(?:\.([0-9]{1,9})(?:-([0-9]{1,9}))?)?")
_SHARE = re.compile(r"([0-9]{1,3})%?-([0-9]{1,3})%")
_NUMBERED = re.compile(r"(.+?)\.([0-9]{1,9})\.")
_LAST_LAYERS = re.compile(r"final_layer|out\.|(lm_)?head|\w+_out\.|model\.norm")


class Site(NamedTuple):
    """Where a tensor lies. `name` is native, and `block` is None outside its component's blocks.

    `band` is what block weights call that place: a block of the main model, "outside.in",
    "outside.out", or the role of another component.
    """

    component: Component
    name: str
    block: str | None
    band: str


class Blocks:
    """Get one with `blocks_of`. `names` are the main model's blocks, in running order."""

    def __init__(self, model: Model) -> None:
        self._main = model.components[0]
        self.sites = {
            key: self._site(component, key)
            for component in model.components
            for key in component.keys
        }
        places = self._in_running_order()
        self.names = tuple(name for _, _, name in places)
        self._lists: dict[str, dict[int, str]] = {}
        for stem, number, name in places:
            self._lists.setdefault(stem.lower(), {})[number] = name
        self._bands: dict[str, tuple[str, ...] | None] = {}
        self._layers: dict[str, frozenset[str]] = {}

    @cached_property
    def layer_types(self) -> tuple[str, ...]:
        """The layer types that this model has. Each is a selector."""
        return tuple(name for name in _LAYER_TYPES if self._matching(name))

    def check(self, weights: BlockWeights) -> None:
        """Refuses a list of the wrong length, and a block or pattern that the model lacks."""
        self.multipliers(weights, ())

    def curve(self, weights: BlockWeights) -> dict[str, float]:
        """The weight of each of `names`, and of any other band that `weights` sets."""
        rules = list(weights.rules)
        if not all(map(isfinite, (*weights.numbers, *(weight for _, weight in rules)))):
            raise RefusalError("a block weight is not a usable number")
        if weights.numbers:
            family = self._main.family and self._main.family.name
            title = self._main.title if family else "this model"
            rules[:0] = list_rules(weights.numbers, family, title, self.names)
        curve = dict.fromkeys(self.names, 1.0)
        for selector, weight in rules:
            for band in self._bands_of(selector) or ():
                curve[band] = weight
        return curve

    def with_curve(self, weights: BlockWeights, changes: Mapping[str, float]) -> BlockWeights:
        """`weights` with these bands changed, in few rules. This is the equaliser's edit."""
        curve = self.curve(BlockWeights(weights.numbers, (*weights.rules, *changes.items())))
        rules: list[tuple[str, float]] = []
        for blocks in self._lists.values():
            for weight, run in groupby(blocks.items(), lambda item: curve[item[1]]):
                (_, name), *rest = run
                if weight != 1:
                    rules.append((f"{name}-{rest[-1][0]}" if rest else name, weight))
        for group, bands in _GROUPS.items():
            if len(values := {curve.get(band, 1.0) for band in bands}) == 1 and values != {1}:
                rules.append((group, values.pop()))
                curve |= dict.fromkeys(bands, 1.0)
        return BlockWeights((), (*rules, *self.layer_rules(weights)))

    def layer_rules(self, weights: BlockWeights) -> list[tuple[str, float]]:
        """The rules that name a layer type or a key pattern."""
        return [rule for rule in weights.rules if self._bands_of(rule[0]) is None]

    def multipliers(self, weights: BlockWeights, keys: Iterable[str]) -> list[float]:
        """For each of these tensors of the model."""
        curve = self.curve(weights)
        by_layer: dict[str, float] = {}
        for selector, weight in self.layer_rules(weights):
            if not (matching := self._matching(selector)):
                lists = ", ".join(self._lists) or "none"
                raise RefusalError(
                    f"the block weight {selector!r} matches no block or tensor of the model",
                    remedy=f"Its lists of blocks: {lists}. "
                    f"Its layer types: {', '.join(self.layer_types) or 'none'}.",
                )
            by_layer |= dict.fromkeys(matching, weight)
        return [curve.get(self.sites[key].band, 1.0) * by_layer.get(key, 1.0) for key in keys]

    def _in_running_order(self) -> list[tuple[str, int, str]]:
        """Each block of the main model as its list's name, its number and its own name."""
        places = []
        for block in dict.fromkeys(self.sites[key].block for key in self._main.keys):
            if block and (found := _RANGE.fullmatch(block)):
                places.append((found[1], int(found[2] or 0), block))
        stems = [stem for stem, _ in self._main.blocks] or sorted(stem for stem, _, _ in places)
        order = {stem: at for at, stem in enumerate(dict.fromkeys(stems))}
        return sorted(places, key=lambda place: (order[place[0]], *place[1:]))

    def _site(self, component: Component, key: str) -> Site:
        name, block = component.native_name(key), None
        if component.family is None:
            if found := _NUMBERED.match(name):
                block = f"{found[1]}.{found[2]}"
        elif place := component.block_of(key):
            is_numbered = place[0] not in component.family.blocks
            block = f"{place[0]}.{place[1]}" if is_numbered else place[0]
        if component.role != self._main.role:
            return Site(component, name, block, component.role)
        outside = OUTPUT_LAYERS if _LAST_LAYERS.match(name) else INPUT_LAYERS
        return Site(component, name, block, block or outside)

    def _bands_of(self, selector: str) -> tuple[str, ...] | None:
        """None if the selector is not about blocks."""
        if selector not in self._bands:
            bands = self._find_bands(selector.lower())
            if bands == ():
                spans = (
                    f"{blocks[min(blocks)]}-{max(blocks)}" if len(blocks) > 1 else stem
                    for stem, blocks in self._lists.items()
                )
                raise RefusalError(
                    f"the model has no block {selector}",
                    remedy=f"Its blocks are: {', '.join(spans) or 'none'}.",
                )
            self._bands[selector] = bands
        return self._bands[selector]

    def _find_bands(self, selector: str) -> tuple[str, ...] | None:
        if selector == ALL:
            return (*self.names, *_GROUPS[OUTSIDE])
        if selector == self._main.role or (selector == TEXT and self._main.is_text_encoder):
            return self._find_bands(ALL)
        if selector in _GROUPS:
            return _GROUPS[selector]
        if share := _SHARE.fullmatch(selector):
            start, stop = (round(len(self.names) * int(each) / 100) for each in share.groups())
            return self.names[start:stop]
        found = _RANGE.fullmatch(selector)
        if not found or (blocks := self._lists.get(found[1])) is None:
            return None
        if found[2] is None:
            return tuple(blocks.values())
        if found[1] in map(str.lower, blocks.values()):
            return None  # a module inside a block that has no number, as in middle_block.1
        first, last = int(found[2]), int(found[3] or found[2])
        if first not in blocks or last not in blocks:
            return ()
        return tuple(name for number, name in blocks.items() if first <= number <= last)

    def _matching(self, selector: str) -> frozenset[str]:
        if selector not in self._layers:
            sites = self.sites.items()
            if regex := _LAYER_TYPES.get(selector.lower()):
                keys = (key for key, site in sites if re.search(regex, site.name))
            else:
                match = re.compile(translate(f"*.{selector.strip('.')}.*"), re.IGNORECASE).match
                keys = (key for key, site in sites if match(f".{key}.") or match(f".{site.name}."))
            self._layers[selector] = frozenset(keys)
        return self._layers[selector]


_KNOWN: WeakKeyDictionary[Model, Blocks] = WeakKeyDictionary()


def blocks_of(model: Model) -> Blocks:
    """Worked out once for each model."""
    if model not in _KNOWN:
        _KNOWN[model] = Blocks(model)
    return _KNOWN[model]
