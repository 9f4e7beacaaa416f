"""What the Merge and Components tabs offer."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ....core.adapters import COMPONENT_TITLES
from ....core.plan.components import EMA, keys_of
from ....core.plan.model_edits import Components, Merge, MergeEntry
from ....core.plan.recipe import Recipe
from ....core.storage.tensors import storage_size
from ....core.units import format_size
from .inputs import OpenModel


class Method(NamedTuple):
    title: str
    about: str
    takes_base: bool = False
    takes_density: bool = False


METHODS = {
    "sum": Method("Weighted sum", "An average. The open model gets the weight that is left."),
    "add-difference": Method("Add difference", "Adds what each model gained over the base.", True),
    "slerp": Method("SLERP", "Turns the open model towards one other."),
    "ties": Method("TIES", "Adds the largest differences where their signs agree.", True, True),
    "dare": Method("DARE", "Adds a random share of each difference, scaled up.", True, True),
    "dare-ties": Method("DARE-TIES", "DARE, where the signs agree.", True, True),
}
FATES = {"keep": "Keep", "strip": "Leave out", "only": "Save alone"}


def with_method(merge: Merge, method: str) -> Merge:
    base = merge.base if METHODS[method].takes_base else None
    return replace(merge, method=method, base=base, first_weight=None)


def with_model(merge: Merge | None, path: Path) -> Merge:
    merge = merge or Merge()
    is_new = all(entry.path != path for entry in merge.models)
    return replace(merge, models=(*merge.models, MergeEntry(path))) if is_new else merge


class Part(NamedTuple):
    """`size` is empty for a component that the model lacks."""

    role: str
    title: str
    size: str


def parts_of(opened: OpenModel, edits: Components) -> list[Part]:
    model, tensors = opened.model, opened.checkpoint.tensors
    own = [each.role for each in model.components if each.role != "other"]
    family = model.components[0].family
    offered = [*(family.slots if family else ()), *edits.take, *edits.strip, *edits.dtypes]
    parts = []
    for role in dict.fromkeys((*own, *offered, *filter(None, [edits.only]), EMA)):
        keys, title = keys_of(model, role), COMPONENT_TITLES.get(role, "EMA weights")
        size = format_size(sum(storage_size(tensors[key]) for key in keys)) if keys else ""
        if keys or role in offered or role == edits.only:
            parts.append(Part(role, title[0].upper() + title[1:], size))
    return sorted(parts, key=lambda part: not part.size)


def fate_of(edits: Components, role: str) -> str:
    if role in edits.strip:
        return "strip"
    return "only" if edits.only == role else "keep"


def with_fate(edits: Components, role: str, fate: str) -> Components:
    strip = tuple(each for each in edits.strip if each != role)
    edits = replace(edits, strip=strip, only=None if edits.only == role else edits.only)
    if fate == "strip":
        edits = with_dtype(with_source(edits, role, None), role, None)
        return replace(edits, strip=(*strip, role))
    return replace(edits, only=role) if fate == "only" else edits


def with_source(edits: Components, role: str, path: Path | None) -> Components:
    return replace(edits, take={k: v for k, v in {**edits.take, role: path}.items() if v})


def with_dtype(edits: Components, role: str, dtype: str | None) -> Components:
    return replace(edits, dtypes={k: v for k, v in {**edits.dtypes, role: dtype}.items() if v})


def edits_components(recipe: Recipe) -> bool:
    return recipe.components != Components()
