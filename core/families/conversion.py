"""A whole model in another layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import RefusalError
from ..geometry import Mosaic
from ..units import counted
from .component import Component
from .family import DIFFUSERS, NATIVE, Family
from .formulas import NoAnswerError, Shapes
from .model import Model
from .patterns import within

_NO_CONFIG = (
    "The shapes do not settle this model's config.json. To load it with from_pretrained, "
    "copy that file from the model's diffusers release."
)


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
    family = main.family_with(layout)
    # from_pretrained takes no prefix, and a pipeline's is only the name of a sub-folder.
    loses_prefix = layout == DIFFUSERS and main.prefix and not model.checkpoint.sets[0].stem
    is_there = layout == main.layout and not loses_prefix
    # transformers publishes language models under several namings, each native to its model.
    if is_there or (layout == NATIVE and main.role == "language"):
        return _unchanged(model, family)

    _check_mapped(main, family, layout)
    if DIFFUSERS not in (layout, main.layout):
        tensors = _named(main, layout, main.prefix)
        for other in model.components[1:]:
            tensors |= _whole(model, other.keys)
    elif layout != DIFFUSERS and family.bundle:
        tensors = _bundled(model, family, layout)
    else:
        tensors = _named(main, layout)

    used = {piece.source for mosaic in tensors.values() for piece in mosaic.pieces}
    # An empty tensor has no pieces to follow, and no program renames one.
    empty = [name for name, mosaic in tensors.items() if not mosaic.size]
    used.update(empty, (main.prefix + name for name in empty))
    dropped: list[str] = []
    notes: list[str] = []
    for component in model.components:
        if lost := [key for key in component.keys if key not in used]:
            dropped += lost
            notes.append(_loss_note(component, lost, layout, is_main=component is main))

    config = _diffusers_config(family, tensors) if layout == DIFFUSERS else None
    if layout == DIFFUSERS and config is None:
        notes.append(_NO_CONFIG)
    if any(name.startswith("scheduler/") for name in model.checkpoint.side_files):
        notes.append("The pipeline's scheduler settings, such as v-prediction, are not included.")
    if main.role == "language":
        notes.append(f"transformers cannot load the {layout} layout with this model's config.json.")
    return Converted(tensors, tuple(dropped), tuple(notes), config)


def _check_mapped(main: Component, family: Family, layout: str) -> None:
    if key := next(filter(within(family.unmapped).match, main.view(main.layout)), None):
        raise RefusalError(
            f"this variant of {family.title} has {key}, whose {layout} name is not known",
            file=main.checkpoint.path,
            remedy="Keep its layout, or rename its tensors with an AOA program.",
        )


def _unchanged(model: Model, family: Family) -> Converted:
    checkpoint, main = model.checkpoint, model.components[0]
    tensors = _whole(model, checkpoint.tensors)
    if (own := checkpoint.sets[0].config) is not None:
        return Converted(tensors, config=None if checkpoint.sets[0].folder else dict(own))
    is_alone = main.layout == DIFFUSERS and not main.prefix and len(model.components) == 1
    config = _diffusers_config(family, tensors) if is_alone else None
    return Converted(tensors, notes=(_NO_CONFIG,) if is_alone and not config else (), config=config)


def _bundled(model: Model, family: Family, layout: str) -> dict[str, Mosaic]:
    slots = dict(family.bundle)
    slot = slots.pop(family.role, None)
    tensors = _named(model.components[0], layout, slot.prefix if slot else "")
    for component in model.components[1:]:
        slot = slots.pop(component.role, None)
        # A component with one layout is only named, and its keys may not be what the slot needs.
        if slot and len(component.layouts) > 1 and slot.layout in component.layouts:
            tensors |= _named(component, slot.layout, slot.prefix)
    return tensors


def _named(component: Component, layout: str, prefix: str = "") -> dict[str, Mosaic]:
    unused = within(component.family.layouts[layout].unused if component.family else ())
    view = component.checked_view(layout)
    return {prefix + name: mosaic for name, mosaic in view.items() if not unused.match(name)}


def _whole(model: Model, keys: Iterable[str]) -> dict[str, Mosaic]:
    tensors = model.checkpoint.tensors
    return {key: Mosaic.whole(key, tensors[key].shape, tensors[key].dtype) for key in keys}


def _loss_note(component: Component, lost: list[str], layout: str, *, is_main: bool) -> str:
    count = counted(len(lost), "tensor")
    if is_main or component.family is None:
        names = ", ".join(lost[:3]) + (", …" if len(lost) > 3 else "")
        return f"Left out {count} with no place in the {layout} layout: {names}"
    return (
        f"Left out {component.title} ({component.prefix}*, {count}): "
        "it is loaded from a file or folder of its own."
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
