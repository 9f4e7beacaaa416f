"""Finding the families in a list of keys, and the prefix and layout of each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from .family import Family, Layout
from .formulas import Shaped, Shapes
from .patterns import spelled_out

# Far more than any model has. It keeps the time linear on a file that is all marks.
_MAX_SIGHTINGS = 256
# A ControlNet copies the first blocks of its model, and so has the model's marks.
_CONTROLNET_MARKS = (
    "controlnet_blocks.0.weight",
    "controlnet_cond_embedding.conv_in.weight",
    "controlnet_down_blocks.0.weight",
    "controlnet_x_embedder.weight",
    "input_hint_block.0.weight",
    "zero_convs.0.0.weight",
)
_COPY = re.compile(r"(?<![a-z])(ema|control|controlnet)(?![a-z])", re.IGNORECASE)
# What all-in-one files keep beside a denoiser, even beside one that has no prefix.
_BESIDE = (
    *("vae.", "audio_vae.", "vocoder.", "first_stage_model."),
    *("text_encoders.", "cond_stage_model.", "conditioner.", "text_embedding_projection."),
    *("model_ema.", "ema.", "control_model."),
)


class Sighting(NamedTuple):
    family: Family
    layout: str
    prefix: str


def recognise(
    tensors: Mapping[str, Shaped], families: tuple[Family, ...]
) -> tuple[dict[Sighting, list[str]], list[str]]:
    """Each component with its keys, and the keys that belong to none."""
    seen = list(islice(_sightings(tensors, families), _MAX_SIGHTINGS))
    seen.sort(key=lambda each: (len(each.prefix), families.index(each.family)))
    sightings, copies = _distinct(seen)
    keys: dict[Sighting, list[str]] = {sighting: [] for sighting in sightings}
    others: list[str] = []
    homes = {each.prefix + beside: others for each in sightings for beside in _BESIDE}
    homes |= dict.fromkeys(copies, others) | {each.prefix: keys[each] for each in sightings}
    if not homes:
        return keys, list(tensors)
    longest = re.compile("|".join(map(re.escape, sorted(homes, key=len, reverse=True))))
    for key in tensors:
        match = longest.match(key)
        (homes[match[0]] if match else others).append(key)
    return keys, others


@lru_cache(maxsize=1)
def _first_marks(families: tuple[Family, ...]) -> dict[str, list[tuple[Family, str]]]:
    found: dict[str, list[tuple[Family, str]]] = {}
    for family in families:
        for name, layout in family.layouts.items():
            for mark in spelled_out(layout.marks[:1]):
                found.setdefault(mark, []).append((family, name))
    return found


def _sightings(tensors: Mapping[str, Shaped], families: tuple[Family, ...]) -> Iterator[Sighting]:
    first_marks = _first_marks(families)
    endings = tuple(first_marks)
    for key in [key for key in tensors if key.endswith(endings)]:
        for mark in filter(key.endswith, endings):
            prefix = key.removesuffix(mark)
            if prefix and not prefix.endswith("."):
                continue
            for family, name in first_marks[mark]:
                if _fits(family.layouts[name], Shapes(tensors, prefix)):
                    yield Sighting(family, name, prefix)


def _fits(layout: Layout, shapes: Shapes) -> bool:
    return (
        all(any(map(shapes.has, spelled_out([mark]))) for mark in layout.marks)
        and not any(map(shapes.has, spelled_out(layout.lacks + _CONTROLNET_MARKS)))
        and shapes.hold(layout.when)
    )


def _distinct(sightings: list[Sighting]) -> tuple[list[Sighting], list[str]]:
    """The first sighting of each component, and the prefixes of copies such as EMA weights."""
    originals = {each.family for each in sightings if not _COPY.search(each.prefix)}
    kept: dict[str, Sighting] = {}
    copies = []
    for each in sightings:
        if _COPY.search(each.prefix) and each.family in originals:
            copies.append(each.prefix)
        elif not any(_is_part(each, kept.get(prefix)) for prefix in _outer(each.prefix)):
            kept[each.prefix] = each
    return list(kept.values()), copies


def _outer(prefix: str) -> list[str]:
    return ["", *(prefix[: dot.end()] for dot in re.finditer(r"\.", prefix))]


def _is_part(inner: Sighting, outer: Sighting | None) -> bool:
    """Only a denoiser has other components under its prefix, when that prefix is empty."""
    return outer is not None and (
        outer.prefix == inner.prefix
        or outer.family.role != "denoiser"
        or inner.family.role == "denoiser"
    )
