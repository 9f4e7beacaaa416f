"""The kinds of adapter. A layer's set of slots decides which of them it is."""

from __future__ import annotations

from functools import lru_cache
from math import isfinite

from ..layer import Layer
from ..slots import NUMBERS
from . import difference, dora, glora, ia3, loha, lokr, lora, oft, peft_oft, replacement
from .kind import Change, Kind, MisfitError, Site, Size, UnusableError
from .replacement import replaces_tied_head, saved_weight

__all__ = [
    "Change",
    "MisfitError",
    "Site",
    "UnusableError",
    "fit",
    "fit_plain",
    "kinds_of",
    "remarks",
    "replaces_tied_head",
    "saved_weight",
    "size",
    "titles",
]

_DECOMPOSABLE = (lora.LORA, lora.EMBEDDING, loha.LOHA, lokr.LOKR)
_MAIN = (
    *_DECOMPOSABLE,
    *(glora.GLORA, oft.OFT, peft_oft.OFT, peft_oft.BOFT, ia3.LYCORIS, ia3.PEFT, replacement.TOKENS),
)
"""A layer has at most one of these."""
_IN_ORDER = (replacement.REPLACEMENT, *_MAIN, difference.LORA_BIAS, difference.DIFFERENCE)
_PAIR, _ALPHA = {"lora_up", "lora_down"}, {"alpha"}


def kinds_of(layer: Layer) -> tuple[Kind, ...]:
    """In the order they apply. Unusable unless they account for every tensor of the layer."""
    if layer.strangers:
        raise UnusableError(f"Tensorweld does not know what {layer.strangers[0]} means")
    found = _kinds_for((*layer.tensors, *layer.numbers))
    if isinstance(found, str):
        raise UnusableError(found)
    for slot, tensor in layer.tensors.items():
        if 0 in tensor.stored.shape:
            raise UnusableError(f"its {slot} is empty")
        if slot in NUMBERS:
            raise UnusableError(f"its {slot} is {list(tensor.shape)}, and should be one number")
    return found


@lru_cache(maxsize=256)
def _kinds_for(names: tuple[str, ...]) -> tuple[Kind, ...] | str:
    slots = frozenset(names) - {"alpha"}
    found, left = [], slots
    for kind in _IN_ORDER:
        own = slots & frozenset[str]().union(*kind.forms)
        if own in kind.forms:
            found.append(kind)
            left -= own
            continue
        lacking = [form - own for form in kind.forms if own < form]
        if own and lacking:
            return f"it has {_listed(own)} but no {_listed(min(lacking, key=len))}"
    if len(left) == 1 and any(kind in _DECOMPOSABLE for kind in found):
        left -= dora.SLOTS
    if left or sum(kind in _MAIN for kind in found) > 1:
        return f"Tensorweld knows no kind of adapter with {_listed(slots)}"
    return tuple(found) or "it has an alpha but no weights"


def _listed(slots: frozenset[str]) -> str:
    return ", ".join(sorted(slots))


def titles(layer: Layer) -> list[str]:
    try:
        found = [kind.title for kind in kinds_of(layer)]
    except UnusableError:
        return ["unknown"]
    shapes = {slot: tensor.shape for slot, tensor in layer.tensors.items()}
    if len(shapes.get("oft_blocks", ())) == 4:
        return ["BOFT"]
    if not dora.SLOTS.isdisjoint(shapes):
        return ["DoRA", *(title for title in found if title != "LoRA")]
    if max(shapes.get("lora_mid", shapes.get("lora_down", ()))[2:], default=1) > 1:
        return ["LoCon" if title == "LoRA" else title for title in found]
    return ["unknown"] if "parameter" in shapes else found


def size(layer: Layer) -> Size:
    try:
        return max([kind.size(layer) for kind in kinds_of(layer)])
    except UnusableError:
        return Size()


def remarks(layer: Layer) -> list[str]:
    """Where the result differs from ComfyUI's."""
    if not layer.config and layer.tensors.keys() == _PAIR:
        return []
    found = [kind.remark(layer) for kind in kinds_of(layer)]
    if not dora.SLOTS.isdisjoint(layer.tensors):
        found.append(dora.remark(layer))
    from_config = layer.config and "alpha" not in layer.numbers
    if from_config and (rank := size(layer).rank) and layer.scale(rank) != 1:
        found.append("Its alpha is in its configuration, and is applied. ComfyUI ignores it there.")
    return [remark for remark in found if remark]


def fit_plain(layer: Layer, site: Site) -> Change | None:
    """`fit`'s one change, if the layer is just two matrices that suit the weight as it is stored.

    Nearly every layer is, and this takes a third of the time.
    """
    tensors, config = layer.tensors, layer.config
    if tensors.keys() != _PAIR or layer.strangers or not layer.numbers.keys() <= _ALPHA:
        return None
    up, down = tensors["lora_up"], tensors["lora_down"]
    tall, wide = up.stored.shape, down.stored.shape
    if not (
        len(tall) == len(wide) == 2 and tall[1] == wide[0] and site.shape == (tall[0], wide[1])
    ):
        return None
    if 0 in tall or 0 in wide or site.transposed or (config and replacement.ties_weights(layer)):
        return None
    scale = layer.scale(wide[0])
    return Change(lora.LowRank(up, down, scale)) if isfinite(scale) else None


def fit(layer: Layer, site: Site) -> list[Change]:
    """What the layer does at this place. Raises `MisfitError` or `UnusableError`."""
    if not isfinite(layer.alpha or 0):
        raise UnusableError(f"its alpha is {layer.alpha}")
    changes: list[Change] = []
    for kind in kinds_of(layer):
        own = kind.fit(layer, site)
        if layer.config and replacement.ties_weights(layer):
            own = [each._replace(shared=each.parameter == "weight") for each in own]
        if kind in _DECOMPOSABLE and not dora.SLOTS.isdisjoint(layer.tensors):
            own = dora.decompose(layer, site, own)
        if changes and kind in _MAIN and (saved := saved_weight(layer)):
            own = [replacement.on_saved(each, saved) for each in own]
        changes += own
    return changes
