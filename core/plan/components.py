"""Baking in, swapping and stripping a model's components, before anything else is planned."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ..adapters import COMPONENT_TITLES
from ..adapters.kinds.kind import squeezed
from ..errors import RefusalError
from ..families import DIFFUSERS, NATIVE, Component, Model, open_model
from ..families.component import TEXT_ENCODERS
from ..families.family import Slot
from ..families.patterns import within
from ..storage import Checkpoint, Stored
from ..storage.folders import PIPELINE
from ..units import counted
from .counterparts import stored_terms
from .model_edits import Components

EMA = "ema"
ROLES = (*COMPONENT_TITLES, EMA)

_EMA_KEY = re.compile(r"(\w+_)?ema(_\w+)?\.")
# Where ComfyUI looks, for families whose makers publish no all-in-one file.
_USUAL_SLOTS = {
    "denoiser": Slot("model.diffusion_model."),
    "vae": Slot("vae."),
    "clip_l": Slot("text_encoders.clip_l.transformer.", DIFFUSERS),
    "clip_g": Slot("text_encoders.clip_g.transformer.", DIFFUSERS),
    "t5": Slot("text_encoders.t5xxl.transformer.", DIFFUSERS),
}
_LOOSE_PREFIXES = {
    "vae": ("first_stage_model.", "vae."),
    "text": ("text_encoders.", "conditioner."),
}


def edit_components(model: Model, edits: Components) -> tuple[Model, tuple[str, ...]]:
    """The edited model, and notes on it."""
    for role in (*edits.take, *edits.strip, *edits.dtypes, *filter(None, [edits.only])):
        if role not in ROLES:
            remedy = f"Use one of {', '.join(ROLES)}."
            raise RefusalError(f"there is no component called {role!r}", remedy=remedy)
    notes: list[str] = []
    for role in edits.strip:
        model = _stripped(model, role, notes)
    for role, path in edits.take.items():
        model = _with_taken(model, role, path, notes)
    return (_alone(model, edits.only) if edits.only else model), tuple(notes)


def keys_of(model: Model, role: str) -> list[str]:
    if role == EMA:
        return [key for key in model.checkpoint.tensors if _EMA_KEY.match(key)]
    keys = [key for each in _of_role(model, role) for key in each.keys]
    if (rest := model.components[-1]).family is None:
        keys += [key for key in rest.keys if key.startswith(_LOOSE_PREFIXES.get(role, ()))]
    return keys


def _of_role(model: Model, role: str) -> list[Component]:
    roles = TEXT_ENCODERS if role == "text" else (role,)
    return [each for each in model.components if each.role in roles]


def _title(role: str) -> str:
    return COMPONENT_TITLES.get(role, "EMA weights")


def _one(model: Model, role: str) -> Component:
    found = _of_role(model, role)
    if len(found) != 1:
        raise RefusalError(
            f"it has {len(found) or 'no'} components of the kind {role}, and one is needed",
            file=model.checkpoint.path,
            remedy=f"It has: {', '.join(each.role for each in model.components)}.",
        )
    return found[0]


def _without(checkpoint: Checkpoint, keys: Collection[str]) -> dict[str, Stored]:
    gone = set(keys)
    return {key: each for key, each in checkpoint.tensors.items() if key not in gone}


def _stripped(model: Model, role: str, notes: list[str]) -> Model:
    checkpoint, keys = model.checkpoint, keys_of(model, role)
    if not keys:
        notes.append(f"The model has no {_title(role)} to strip.")
        return model
    if PIPELINE in checkpoint.side_files:
        remedy = "Save the component you want alone, with --only."
        problem = f"diffusers cannot load a pipeline without its {_title(role)}"
        raise RefusalError(problem, file=checkpoint.path, remedy=remedy)
    if not (tensors := _without(checkpoint, keys)):
        raise RefusalError(f"without its {_title(role)} nothing is left", file=checkpoint.path)
    notes.append(f"Stripped the {_title(role)} ({counted(len(keys), 'tensor')}).")
    return Model.of(replace(checkpoint, tensors=tensors))


def _alone(model: Model, role: str) -> Model:
    checkpoint, component = model.checkpoint, _one(model, role)
    tensors = {
        key.removeprefix(component.prefix): checkpoint.tensors[key] for key in component.keys
    }
    weights = checkpoint.set_of(component.keys[0]) or checkpoint.sets[0]
    sides = checkpoint.side_files
    if weights.folder:
        start = f"{weights.folder}/"
        sides = {name.removeprefix(start): p for name, p in sides.items() if name.startswith(start)}
    elif component is not model.components[0]:
        # The file's description is of its main component.
        weights, sides = replace(weights, metadata={}, config=None), {}
    sets = (replace(weights, folder=""),)
    return Model.of(replace(checkpoint, tensors=tensors, sets=sets, side_files=sides))


def _with_taken(model: Model, role: str, path: Path, notes: list[str]) -> Model:
    checkpoint, donor = model.checkpoint, open_model(path)
    taken = _one(donor, role)
    old = _one(model, taken.role) if _of_role(model, taken.role) else None
    tensors = _without(checkpoint, old.keys if old else ())
    if old:
        slot = Slot(old.prefix, old.layout)
    else:
        slots = _slots(model, taken.role)
        slot, main = slots[taken.role], model.components[0]
        if not main.prefix:
            moved = {slots["denoiser"].prefix + key: tensors[key] for key in main.keys}
            tensors = moved | _without(checkpoint, main.keys)
    new = _laid_out(taken, slot)
    if old:
        _check_swap(old, new, path)
    notes.append(f"The {_title(taken.role)} is that of {donor.checkpoint.name}.")
    files = (*checkpoint.files, *donor.checkpoint.files)
    return Model.of(replace(checkpoint, tensors=tensors | new, files=files))


def _slots(model: Model, role: str) -> Mapping[str, Slot]:
    main, path = model.components[0], model.checkpoint.path
    if main.role != "denoiser" or main.family is None:
        problem = f"only a diffusion model of a known family has a place for a {_title(role)}"
        raise RefusalError(problem, file=path)
    if model.checkpoint.sets[0].config is not None or main.layout == DIFFUSERS:
        remedy = "Convert the model to one file in the native layout first."
        problem = f"diffusers keeps the {_title(role)} in a folder of its own"
        raise RefusalError(problem, file=path, remedy=remedy)
    slots: dict[str, Slot] = {str(name): slot for name, slot in main.family.bundle.items()}
    if role not in (slots or _USUAL_SLOTS):
        raise RefusalError(f"{main.title} has no place for a {_title(role)}", file=path)
    return slots or _USUAL_SLOTS


def _laid_out(component: Component, slot: Slot) -> dict[str, Stored]:
    family = component.family
    keeps_layout = slot.layout == NATIVE and len(component.layouts) == 1
    layout = component.layout if keeps_layout else slot.layout
    unused = within(family.layout(layout, component.checkpoint.path).unused if family else ())
    stored, tensors = component.checkpoint.tensors, {}
    for name, mosaic in component.checked_view(layout).items():
        terms = stored_terms(mosaic, stored) if mosaic.size else [stored[component.prefix + name]]
        if len(terms) > 1:
            raise RefusalError(
                f"{name} would join tensors of different types",
                file=component.checkpoint.path,
                remedy="Convert this file to one dtype first.",
            )
        if not unused.match(name):
            tensors[slot.prefix + name] = terms[0]
    return tensors


def _check_swap(old: Component, new: Mapping[str, Stored], path: Path) -> None:
    stored = old.checkpoint.tensors
    for key in old.keys:
        if key in new and squeezed(new[key].shape) != squeezed(stored[key].shape):
            raise RefusalError(
                f"its {key.removeprefix(old.prefix)} is {list(new[key].shape)}, where the model's "
                f"{_title(old.role)} has {list(stored[key].shape)}",
                file=path,
                remedy="Use one that was made for this model's family.",
            )
    if 2 * len(new.keys() & set(old.keys)) < len(old.keys):
        problem = f"it lacks most tensors of the model's {_title(old.role)}"
        raise RefusalError(problem, file=path, remedy="Use one of the same architecture.")
