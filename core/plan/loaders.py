"""The layout that an output's loader needs, where the recipe leaves it open."""

from __future__ import annotations

from dataclasses import replace

from ..families import DIFFUSERS, NATIVE, Model
from .casting import FP8_SCALED
from .recipe import Recipe


def for_loader(recipe: Recipe, model: Model, is_gguf: bool) -> tuple[Recipe, list[str]]:
    """The recipe with that layout, and notes on it.

    ComfyUI renames diffusers' weights as it loads them, and leaves their scales behind.
    """
    main = model.components[0]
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
