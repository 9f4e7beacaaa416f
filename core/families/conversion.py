"""A whole model in another layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..errors import RefusalError
from ..geometry import Mosaic
from .component import Component
from .family import DIFFUSERS, Family
from .formulas import NoAnswerError, Shapes
from .model import Model
from .patterns import within


@dataclass(frozen=True)
class Converted:
    """`tensors` are mosaics over the checkpoint's keys, and `dropped` the keys that none uses.

    `config` is the config.json that fits the result, where one is known.
    """

    tensors: dict[str, Mosaic]
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    config: dict[str, Any] | None = None


def convert(model: Model, layout: str) -> Converted:
    """diffusers keeps each component in a folder of its own, so converting to or from it gives
    the main component alone, or an all-in-one file where the family has such files."""
    main = model.components[0]
    family = _family_with(model, layout)
    if layout == main.layout:
        return _unchanged(model, family)

    unused = within(family.layouts[layout].unused)
    converted = {name: each for name, each in main.view(layout).items() if not unused.match(name)}
    notes: list[str] = []
    if DIFFUSERS not in (layout, main.layout):
        tensors = _prefixed(main.prefix, converted)
        for other in model.components[1:]:
            tensors |= _prefixed(other.prefix, other.view(other.layout))
    elif layout != DIFFUSERS and family.bundle:
        tensors = _bundled(model, family, converted)
    else:
        tensors = converted

    used = {piece.source for mosaic in tensors.values() for piece in mosaic.pieces}
    kept_empty = {name for name, mosaic in tensors.items() if not mosaic.size}
    dropped: list[str] = []
    for component in model.components:
        lost = [
            key
            for key in component.keys
            if key not in used and key.removeprefix(component.prefix) not in kept_empty
            if key not in kept_empty
        ]
        if lost:
            dropped += lost
            notes.append(_loss_note(component, lost, layout, is_main=component is main))

    config = _diffusers_config(family, tensors) if layout == DIFFUSERS else None
    if layout == DIFFUSERS and config is None:
        notes.append(
            "The shapes do not settle this model's config.json. To load it with from_pretrained, "
            "copy that file from the model's diffusers release."
        )
    if main.role == "language":
        notes.append(f"transformers cannot load the {layout} layout with this model's config.json.")
    return Converted(tensors, tuple(dropped), tuple(notes), config)


def _family_with(model: Model, layout: str) -> Family:
    family, path = model.components[0].family, model.checkpoint.path
    if family is None:
        raise RefusalError(
            f"the model is of no known family, so it has no layout called {layout}",
            file=path,
            remedy="Keep its layout, rename its tensors with an AOA program, or add a family file.",
        )
    try:
        family.layout(layout)
    except RefusalError as error:
        raise RefusalError(error.problem, file=path, remedy=error.remedy) from error
    return family


def _unchanged(model: Model, family: Family) -> Converted:
    checkpoint, main = model.checkpoint, model.components[0]
    tensors = {key: Mosaic.whole(key, t.shape, t.dtype) for key, t in checkpoint.tensors.items()}
    if (own := checkpoint.sets[0].config) is not None:
        return Converted(tensors, config=None if checkpoint.sets[0].folder else dict(own))
    is_alone = main.layout == DIFFUSERS and not main.prefix and len(model.components) == 1
    return Converted(tensors, config=_diffusers_config(family, tensors) if is_alone else None)


def _bundled(model: Model, family: Family, main: dict[str, Mosaic]) -> dict[str, Mosaic]:
    slots = dict(family.bundle)
    slot = slots.pop(family.role, None)
    tensors = _prefixed(slot.prefix if slot else "", main)
    for component in model.components[1:]:
        slot = slots.pop(component.role, None)
        if slot and slot.layout in component.layouts:
            tensors |= _prefixed(slot.prefix, component.view(slot.layout))
    return tensors


def _prefixed(prefix: str, tensors: Any) -> dict[str, Mosaic]:
    return {prefix + name: mosaic for name, mosaic in tensors.items()}


def _loss_note(component: Component, lost: list[str], layout: str, *, is_main: bool) -> str:
    count = f"{len(lost):,} tensor{'s' * (len(lost) != 1)}"
    if is_main or component.family is None:
        names = ", ".join(lost[:3]) + (", …" if len(lost) > 3 else "")
        return f"Left out {count} with no place in the {layout} layout: {names}"
    return (
        f"Left out {component.title} ({component.prefix}*, {count}): "
        f"the {layout} layout keeps it in a separate file."
    )


def _diffusers_config(family: Family, tensors: dict[str, Mosaic]) -> dict[str, Any] | None:
    shapes = Shapes(tensors)
    if family.config is None or not shapes.hold(family.config.when):
        return None
    try:
        derived = {name: shapes.value(each) for name, each in family.config.derived.items()}
    except NoAnswerError:
        return None
    return family.config.fixed | derived
