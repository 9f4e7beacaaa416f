"""Many jobs from one recipe."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ....core.errors import RefusalError
from ....core.plan.recipe import Recipe
from ....core.storage import open_checkpoint
from .outputs import free_path, split_name, suggest_output
from .uses import Use, path_of, with_changes
from .wording import parse_strength

MOST_JOBS = 100


def parse_strengths(text: str) -> list[float]:
    """A comma inside a number is its decimal mark, as in a strength's box."""
    values: list[float | None] = []
    for word in re.split(r",?[;\s]+", text.strip(" ,;")):
        parts = word.split(",") if parse_strength(word) is None else [word]
        values += map(parse_strength, parts)
    if None in values:
        raise RefusalError("write the strengths as numbers, such as 0.6, 0.8, 1")
    if len(values) > MOST_JOBS:
        raise RefusalError(f"a sweep is limited to {MOST_JOBS} strengths")
    return list(dict.fromkeys(each for each in values if each is not None))


def sweep(
    recipe: Recipe, lora: Use, strengths: Sequence[float], taken: Collection[Path]
) -> list[Recipe]:
    """Each output is named for its strength."""
    assert recipe.output
    (stem, suffix), used, recipes = split_name(recipe.output), set(taken), []
    for strength in strengths:
        output = free_path(
            recipe.output.parent, f"{stem}-{path_of(lora).stem}-{strength:g}", suffix, used
        )
        used.add(output)
        loras = with_changes(recipe, lora, strength=strength, enabled=True)
        recipes.append(replace(recipe, loras=loras, output=output))
    return recipes


def over_models(recipe: Recipe, models: Sequence[Path], taken: Collection[Path]) -> list[Recipe]:
    """Reads headers. Each output is named for its model, in the folder of the recipe's."""
    assert recipe.output
    used, recipes = set(taken), []
    for model in models:
        output = suggest_output(recipe, open_checkpoint(model), used, recipe.output.parent)
        used.add(output)
        recipes.append(replace(recipe, model=model, output=output))
    return recipes
