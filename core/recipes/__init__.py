"""Saving a job, and opening it again from a recipe file or from its output.

    save_recipe(recipe, path)
    opened = open_recipe(path, library=(item.path for item in library.items))
    opened.recipe, opened.problems         # what is missing or has changed
    opened = opened.with_input(problem, chosen_path)

`open_job` also opens the tools' jobs, which `save_recipe` saves like any other.
`has_recipe` tells a fused file from any other, and `baked_in` whether a LoRA is already in one.
All of these read files, so they belong off the UI thread.
"""

from ..plan.embedded import is_editable
from .files import SUFFIX, recipe_text, save_recipe
from .history import Baked, baked_in, baked_loras, has_recipe
from .reopening import InputProblem, Reopened, open_job, open_recipe, output_after

__all__ = [
    "SUFFIX",
    "Baked",
    "InputProblem",
    "Reopened",
    "baked_in",
    "baked_loras",
    "has_recipe",
    "is_editable",
    "open_job",
    "open_recipe",
    "output_after",
    "recipe_text",
    "save_recipe",
]
