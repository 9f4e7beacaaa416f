"""The kinds of adapter. A layer's set of slots decides which of them it is."""

from __future__ import annotations

from functools import lru_cache
from math import isfinite

from ..layer import Layer
from . import lora
from .kind import Change, Kind, MisfitError, Site, Size, UnusableError

__all__ = ["Change", "MisfitError", "Site", "UnusableError", "fit", "remarks", "size", "titles"]

_KINDS = (lora.LORA, lora.EMBEDDING)


def kinds_of(layer: Layer) -> tuple[Kind, ...]:
    """In the order they apply. Unusable unless they account for every tensor of the layer."""
    if layer.strangers:
        raise UnusableError(f"Tensorweld does not know what {layer.strangers[0]} means")
    for slot, tensor in layer.tensors.items():
        if 0 in tensor.shape:
            raise UnusableError(f"its {slot} is empty")
    found = _kinds_for(frozenset(layer.tensors))
    if isinstance(found, str):
        raise UnusableError(found)
    return found


@lru_cache(maxsize=256)
def _kinds_for(slots: frozenset[str]) -> tuple[Kind, ...] | str:
    found, left = [], slots
    for kind in _KINDS:
        own = slots & frozenset().union(*kind.forms)
        if own in kind.forms:
            found.append(kind)
            left -= own
        elif own and (lacking := [form - own for form in kind.forms if own < form]):
            return f"it has {_listed(own)} but no {_listed(min(lacking, key=len))}"
    if left:
        return f"Tensorweld knows no kind of adapter with {_listed(slots)}"
    return tuple(found) or "it has an alpha but no weights"


def _listed(slots: frozenset[str]) -> str:
    return ", ".join(sorted(slots))


def _known_kinds(layer: Layer) -> tuple[Kind, ...]:
    try:
        return kinds_of(layer)
    except UnusableError:
        return ()


def titles(layer: Layer) -> tuple[str, ...]:
    return tuple(kind.title for kind in _known_kinds(layer)) or ("unknown",)


def size(layer: Layer) -> Size:
    return max((kind.size(layer) for kind in _known_kinds(layer)), default=Size())


def remarks(layer: Layer) -> list[str]:
    return [remark for kind in kinds_of(layer) if (remark := kind.remark(layer))]


def fit(layer: Layer, site: Site) -> list[Change]:
    """What the layer does at this place. Raises `MisfitError` or `UnusableError`."""
    if not isfinite(layer.alpha or 0):
        raise UnusableError(f"its alpha is {layer.alpha}")
    return [change for kind in kinds_of(layer) for change in kind.fit(layer, site)]
