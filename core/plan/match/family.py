"""Which family an adapter was made for, and whether that explains why it does not fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...adapters import Adapter, Layer, kinds
from ...families import Family, Model, likely_families
from ...units import counted
from . import faults
from .faults import Unplaced

_MAIN_ROLES = ("denoiser", "language")


class Verdict(NamedTuple):
    """`objection` rules the model out, whatever is left out."""

    title: str | None
    objection: str | None
    unplaced: tuple[Unplaced, ...]


def adapter_families(adapter: Adapter) -> tuple[Family, ...]:
    """The family that its names and shapes point to, or the few that they cannot tell apart."""
    return families_of(_main_layers(adapter))


def adapter_family(adapter: Adapter) -> str | None:
    return _either(adapter_families(adapter))


def judge_family(model: Model, adapter: Adapter, unplaced: Sequence[Unplaced]) -> Verdict:
    main, layers = model.components[0], _main_layers(adapter)
    own = main.family if main.role in _MAIN_ROLES else None
    names = {layer.name for layer in layers}
    lost = [each for each in unplaced if each.name in names]
    misfits = [each for each in lost if not each.reason.absent or len(lost) == len(layers)]
    if own and layers and len(layers) > len(unplaced) and not misfits:
        return Verdict(own.title, None, tuple(unplaced))
    likely = families_of(layers)
    if own is None or not likely or own in likely:
        return Verdict(
            own.title if own in likely and own else _either(likely), None, tuple(unplaced)
        )
    title = _either(likely)
    problem = f"it was made for {title}, and the model is {main.title}"
    if 2 * len(misfits) > len(layers) or any(each.reason is faults.WRONG_SHAPE for each in misfits):
        example = min(misfits, key=lambda each: each.reason is not faults.WRONG_SHAPE)
        evidence = f"No place for {counted(len(misfits), 'layer')}, such as {example}"
        return Verdict(title, f"{problem}.\n{evidence}", tuple(unplaced))
    # Close relatives, such as Flux.1 and Chroma, share most layers, and people do swap their LoRAs.
    explained = faults.NO_PLACE._replace(cause=f"{problem[0].upper()}{problem[1:]}.")
    told = (e._replace(reason=explained) if e.reason is faults.NO_PLACE else e for e in unplaced)
    return Verdict(title, None, tuple(told))


def _main_layers(adapter: Adapter) -> list[Layer]:
    return [layer for layer in adapter.layers if layer.address.role in (None, "denoiser")]


def families_of(layers: Sequence[Layer]) -> tuple[Family, ...]:
    sizes = ((layer.address.module, kinds.size(layer)) for layer in layers)
    modules = {name: (size.outputs or None, size.inputs or None) for name, size in sizes}
    return likely_families(modules) if modules else ()


def _either(families: Sequence[Family]) -> str | None:
    return " or ".join(sorted(family.title for family in families)) or None
