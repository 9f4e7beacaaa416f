"""One model's tensors as another model names and lays them out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..adapters.kinds.kind import squeezed
from ..errors import RefusalError
from ..families import Component, Model
from ..geometry import Mosaic
from ..storage import AssembledTensor, Stored

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class Counterparts(NamedTuple):
    """`tensors` are mosaics of `other`'s tensors by the model's keys. None of them uses `extra`."""

    other: Model
    tensors: Mapping[str, Mosaic]
    extra: tuple[str, ...]


def find_counterparts(model: Model, other: Model) -> Counterparts:
    ours, theirs = model.checkpoint.tensors, other.checkpoint.tensors
    found: dict[str, Mosaic] = {}
    for component, twin in _twins(model, other):
        same_family = component.family is twin.family
        view = (same_family and twin.view(component.layout)) or twin.view(twin.layout)
        names = ((key, key.removeprefix(component.prefix)) for key in component.keys)
        found |= {key: view[name] for key, name in names if name in view}
    used = {source for mosaic in found.values() for source in mosaic.sources}
    for key in (key for key in ours if key in theirs and key not in found and key not in used):
        found[key] = Mosaic.whole(key, theirs[key].shape, theirs[key].dtype)
        used.add(key)
    if _HEAD in ours and _HEAD not in found and _EMBEDDING in found and is_tied(other):
        found[_HEAD] = found[_EMBEDDING]
    for key, mosaic in found.items():
        if squeezed(mosaic.shape) == squeezed(ours[key].shape):
            found[key] = mosaic.reshape(ours[key].shape)
    # An empty tensor has no pieces to follow.
    empty = {key for key, mosaic in found.items() if not mosaic.size}
    extra = tuple(key for key in theirs if key not in used and key not in empty)
    return Counterparts(other, {key: found[key] for key in ours if key in found}, extra)


def is_tied(model: Model) -> bool:
    """Whether a language model's file leaves its head out because the embedding serves as one."""
    tensors, config = model.checkpoint.tensors, model.checkpoint.sets[0].config or {}
    stated = config.get("tie_word_embeddings")
    return _EMBEDDING in tensors and _HEAD not in tensors and stated is not False


def _twins(model: Model, other: Model) -> Iterator[tuple[Component, Component]]:
    _check_denoisers(model, other)
    _check_denoisers(other, model)
    free = [each for each in other.components if each.family]
    for component in (each for each in model.components if each.family):
        alike = [each for each in free if each.family is component.family]
        alike = alike or [each for each in free if each.role == component.role]
        # Wan 2.2's pipeline has two denoisers, which only their prefixes tell apart.
        if twin := min(alike, key=lambda each: each.prefix != component.prefix, default=None):
            free.remove(twin)
            yield component, twin


def _check_denoisers(model: Model, other: Model) -> None:
    """Nothing but a pipeline's folder says which of two denoisers a third is like."""
    ours, theirs = ([c for c in m.components if c.role == "denoiser"] for m in (model, other))
    if len(ours) > len(theirs) == 1 and all(each.family is theirs[0].family for each in ours):
        names = " or ".join(each.prefix.rstrip(".") for each in ours)
        raise RefusalError(
            f"it has {len(ours)} diffusion models, and {other.checkpoint.name} has one",
            file=model.checkpoint.path,
            remedy=f"Give the sub-folder of the one you mean: {names}.",
        )


def stored_terms(mosaic: Mosaic, tensors: Mapping[str, Stored]) -> list[Stored]:
    """Stored tensors that add up to the mosaic: one for each type among its sources."""
    if mosaic.is_run and (whole := tensors[mosaic.pieces[0].source]).shape == mosaic.shape:
        return [whole]
    terms: list[Stored] = []
    for dtype in dict.fromkeys(tensors[source].dtype for source in mosaic.sources):
        own = (each for each in mosaic.pieces if tensors[each.source].dtype is dtype)
        term = Mosaic(mosaic.shape, dtype, tuple(piece._replace(casts=()) for piece in own))
        terms.append(AssembledTensor(term, {source: tensors[source] for source in term.sources}))
    return terms


@dataclass(frozen=True, slots=True)
class Foreign:
    """A mosaic of another model's tensors."""

    mosaic: Mosaic
    model: Model

    @property
    def terms(self) -> list[Stored]:
        return stored_terms(self.mosaic, self.model.checkpoint.tensors)
