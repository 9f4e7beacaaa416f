"""Baking in, swapping and stripping a model's components, before anything else is planned."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..adapters import COMPONENT_TITLES
from ..adapters.kinds.kind import squeezed
from ..errors import RefusalError
from ..families import DIFFUSERS, NATIVE, Component, Model, open_model
from ..families.component import TEXT_ENCODERS
from ..families.family import BUNDLED_TOKENIZER, TOKENIZER, Slot
from ..families.patterns import within
from ..geometry import Mosaic
from ..storage import Checkpoint, QuantisedTensor, Stored
from ..storage.codecs.scaled import LAYER_METADATA, ScaledCodec
from ..storage.folders import PIPELINE
from ..storage.tensors import quantised_within
from ..units import counted
from .counterparts import stored_terms
from .model_edits import Components

EMA = "ema"
ROLES = (*COMPONENT_TITLES, EMA)

_EMA_KEY = re.compile(r"(\w+_)?ema(_\w+)?\.")
_LOOSE_PREFIXES = {
    "vae": ("first_stage_model.", "vae."),
    "text": ("text_encoders.", "conditioner."),
}


class Edited(NamedTuple):
    model: Model
    donors: Mapping[Path, Checkpoint]
    notes: tuple[str, ...]


def edit_components(model: Model, edits: Components) -> Edited:
    """With nothing to do, its model is the one given."""
    for role in (*edits.take, *edits.strip, *edits.dtypes, *filter(None, [edits.only])):
        if role not in ROLES:
            remedy = f"Use one of {', '.join(ROLES)}."
            raise RefusalError(f"there is no component called {role!r}", remedy=remedy)
    notes: list[str] = []
    for role in edits.strip:
        model = _stripped(model, role, notes)
    donors = {path: open_model(path) for path in edits.take.values()}
    for role, path in edits.take.items():
        model = _with_taken(model, role, donors[path], notes)
    model = _alone(model, edits.only) if edits.only else model
    return Edited(model, {path: each.checkpoint for path, each in donors.items()}, tuple(notes))


def taken_keys(model: Model, edits: Components) -> frozenset[str]:
    """Those of an edited model that came from other files."""
    return frozenset(key for role in edits.take for key in keys_of(model, role))


def component_dtypes(
    model: Model, edits: Components, outputs: Mapping[str, Mosaic], is_gguf: bool
) -> dict[str, str]:
    """For the outputs of each component that has a type of its own."""
    if not edits.dtypes:
        return {}
    if is_gguf:
        raise RefusalError("a GGUF has one dtype for all its components", remedy="Use --dtype.")
    by_source: dict[str, str] = {}
    for role in sorted(edits.dtypes, key=lambda role: role != "text"):
        if not (keys := keys_of(model, role)):
            raise RefusalError(f"it has no {_title(role)} to cast", file=model.checkpoint.path)
        by_source |= dict.fromkeys(keys, edits.dtypes[role])
    firsts = ((name, mosaic.pieces[0].source) for name, mosaic in outputs.items() if mosaic.pieces)
    return {name: by_source[source] for name, source in firsts if source in by_source}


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


def _under(prefix: str, component: Component) -> dict[str, Stored]:
    stored = component.checkpoint.tensors
    return {
        prefix + key.removeprefix(component.prefix): _moved(stored[key], prefix)
        for key in component.keys
    }


def _moved(tensor: Stored, prefix: str) -> Stored:
    """What tells ComfyUI that a weight has a scale goes by its component's prefix."""
    if not isinstance(tensor, QuantisedTensor) or not isinstance(
        codec := tensor.codec, ScaledCodec
    ):
        return tensor
    marker, entry = (each and each._replace(prefix=prefix) for each in (codec.marker, codec.entry))
    return replace(tensor, codec=replace(codec, marker=marker, entry=entry))


def _is_movable(tensor: Stored) -> bool:
    """A quantised weight can go to another file if it stays whole and describes itself."""
    if (quantised := quantised_within(tensor)) is None:
        return True
    return quantised is tensor and getattr(quantised.codec, "entry", None) is None


def _alone(model: Model, role: str) -> Model:
    checkpoint, component = model.checkpoint, _one(model, role)
    tensors = _under("", component)
    if component.role in ("t5", "text") and BUNDLED_TOKENIZER in checkpoint.tensors:
        tensors[TOKENIZER] = checkpoint.tensors[BUNDLED_TOKENIZER]
    weights = checkpoint.set_of(component.keys[0]) or checkpoint.sets[0]
    sides = checkpoint.side_files
    if weights.folder:
        start = f"{weights.folder}/"
        sides = {name.removeprefix(start): p for name, p in sides.items() if name.startswith(start)}
    elif component is not model.components[0]:
        # The file's description is of its main component.
        metadata = {key: text for key, text in weights.metadata.items() if key == LAYER_METADATA}
        weights, sides = replace(weights, metadata=metadata, config=None), {}
    sets = (replace(weights, folder=""),)
    return Model.of(replace(checkpoint, tensors=tensors, sets=sets, side_files=sides))


def _with_taken(model: Model, role: str, donor: Model, notes: list[str]) -> Model:
    checkpoint, path = model.checkpoint, donor.checkpoint.path
    taken = _one(donor, role)
    old = _one(model, taken.role) if _of_role(model, taken.role) else None
    tensors = _without(checkpoint, old.keys if old else ())
    if old:
        slot = Slot(old.prefix, old.layout)
    else:
        slots = _slots(model, taken.role)
        slot, main = slots[taken.role], model.components[0]
        if not main.prefix:
            tensors = _under(slots["denoiser"].prefix, main) | _without(checkpoint, main.keys)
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
    slots: dict[str, Slot] = {str(name): slot for name, slot in main.family.slots.items()}
    if role not in slots:
        raise RefusalError(f"{main.title} has no place for a {_title(role)}", file=path)
    return slots


def _laid_out(component: Component, slot: Slot) -> dict[str, Stored]:
    family = component.family
    keeps_layout = slot.layout == NATIVE and len(component.layouts) == 1
    layout = component.layout if keeps_layout else slot.layout
    unused = within(family.layout(layout, component.checkpoint.path).unused if family else ())
    stored, tensors = component.checkpoint.tensors, {}
    for name, mosaic in component.checked_view(layout).items():
        terms = stored_terms(mosaic, stored) if mosaic.size else [stored[component.prefix + name]]
        if len(terms) > 1 or not _is_movable(terms[0]):
            raise RefusalError(
                f"{name} cannot go into another model in the type that it has here",
                file=component.checkpoint.path,
                remedy="Convert this file first, with a dtype such as bf16.",
            )
        if not unused.match(name):
            tensors[slot.key_for(name)] = _moved(terms[0], slot.prefix)
    return tensors


def _check_swap(old: Component, new: Mapping[str, Stored], path: Path | None) -> None:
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
