"""The layout that an output's loader needs, where the recipe leaves it open."""

from __future__ import annotations

from dataclasses import replace

from ..families import DIFFUSERS, NATIVE, Model
from .casting import FP8_SCALED
from .outputs import is_one_file
from .recipe import Recipe


def for_loader(recipe: Recipe, model: Model, is_gguf: bool) -> tuple[Recipe, list[str]]:
    """The recipe with that layout, and notes on it.

    ComfyUI renames diffusers' weights as it loads them, and leaves their scales behind.
    """
    main = model.components[0]
    if recipe.output and not is_one_file(recipe.output):
        return _for_folder(recipe, model)
    if is_gguf:
        is_new = model.checkpoint.sets[0].gguf is None
    else:
        is_new = recipe.dtype == FP8_SCALED and recipe.output is not None
    if not is_new or main.role != "denoiser" or main.family is None or recipe.aoa:
        return recipe, []
    if (recipe.layout or main.layout) != DIFFUSERS:
        return recipe, []
    if recipe.layout:
        note = "ComfyUI cannot load quantised weights in the diffusers layout."
    else:
        note = "The output has the native layout, which ComfyUI needs for quantised weights."
        recipe = replace(recipe, layout=NATIVE)
    return recipe, [] if main.family.has_diffusers_names else [note]


def _for_folder(recipe: Recipe, model: Model) -> tuple[Recipe, list[str]]:
    """A single file has neither the name nor the config.json that diffusers looks for."""
    main = model.components[0]
    is_settled = recipe.layout or recipe.aoa or recipe.sharding or model.checkpoint.sets[0].stem
    if is_settled or main.role not in ("denoiser", "vae") or DIFFUSERS not in main.layouts:
        return recipe, []
    if main.layout == DIFFUSERS and len(model.components) == 1:
        return replace(recipe, layout=DIFFUSERS), []
    return recipe, ["diffusers loads this folder only if it is written with --layout diffusers."]
