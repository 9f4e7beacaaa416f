"""Wan 2.2's high- and low-noise models have the same keys and shapes, so names decide."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ...adapters import Adapter
from ...families import Component, Model
from .placement import Placement

_NOISE = re.compile(r"(?<![a-z])(high|low)[\W_]*(noise)?(?![a-z])|(high|low)[\W_]*noise")
_FOLDERS = {"high": "transformer", "low": "transformer_2"}


def without_other_twin(model: Model, adapter: Adapter) -> Model:
    """Of a pipeline that holds both, only the one that the adapter's name asks for."""
    twins, level = _twins(model), _level(adapter.name, needs_noise=True)
    if not twins or not level or _names_second(adapter):
        return model
    others = [twin for name, twin in twins.items() if name != level]
    return replace(model, components=tuple(c for c in model.components if c not in others))


def twin_warning(model: Model, adapter: Adapter, placements: Sequence[Placement]) -> str | None:
    if twins := _twins(model):
        folders = {key.partition(".")[0] for each in placements for key in each.frame.sources}
        changed = [level for level in twins if _FOLDERS[level] in folders]
        if len(changed) != 1:
            return None
        return (
            f"It changes only the {changed[0]}-noise model ({_FOLDERS[changed[0]]}). A file with "
            "high_noise or low_noise in its name goes to that model."
        )
    needs_noise = "Wan" not in (model.title or "")
    ours, theirs = _level(adapter.name, needs_noise), _model_level(model, needs_noise)
    if ours and theirs and ours != theirs:
        return (
            f"Its name says {ours} noise and the model's says {theirs} noise. The two models have "
            "the same shapes, so check that this is the right pair."
        )
    return None


def _twins(model: Model) -> dict[str, Component]:
    wans = {c.prefix: c for c in model.components if c.family and c.family.name == "wan"}
    found = {level: wans[f"{name}."] for level, name in _FOLDERS.items() if f"{name}." in wans}
    return found if len(found) == len(_FOLDERS) else {}


def _names_second(adapter: Adapter) -> bool:
    return any(layer.address.folder == _FOLDERS["low"] for layer in adapter.layers)


def _model_level(model: Model, needs_noise: bool) -> str | None:
    """Weights under a library's usual file name go by their folder's."""
    path = model.checkpoint.path
    if path is None or not model.checkpoint.sets[0].stem:
        return _level(model.checkpoint.name, needs_noise)
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    if not needs_noise and (folder.parent / _FOLDERS["low"]).is_dir():
        return next((level for level, name in _FOLDERS.items() if name == folder.name), None)
    return _level(folder.name, needs_noise)


def _level(name: str, needs_noise: bool) -> str | None:
    """Without the word noise, "high" and "low" are a hint and no more."""
    levels = {
        found[1] or found[3]
        for found in _NOISE.finditer(name.lower())
        if found[2] or found[3] or not needs_noise
    }
    return levels.pop() if len(levels) == 1 else None
