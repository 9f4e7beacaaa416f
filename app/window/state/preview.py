"""What a recipe would do, worked out after each edit."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....core.errors import RefusalError
from ....core.plan.plan import Plan
from ....core.plan.planner import make_plan
from ....core.plan.recipe import LoraEntry, Recipe
from .inputs import Inputs, OpenLora
from .outputs import suggest_output
from .slices import SliceMap


@dataclass(frozen=True, eq=False)
class Preview:
    """`refusal` is whatever stops the job. `slices` are there even so, unless the mapping itself
    is at fault, and then `mapping_refusal` says how. The job changes `changed` outputs."""

    recipe: Recipe
    plan: Plan | None = None
    refusal: RefusalError | None = None
    slices: SliceMap | None = None
    mapping_refusal: RefusalError | None = None
    changed: int = 0


def lora_refusal(entry: LoraEntry, inputs: Inputs) -> RefusalError | None:
    lora = inputs.loras.get(entry.path)
    if isinstance(lora, OpenLora):
        return lora.match.refusal(entry) if lora.match else None
    return lora


def plan_of(recipe: Recipe, inputs: Inputs) -> Plan:
    if inputs.model is None:
        raise RefusalError("there is no model", remedy="Drop one on the window.")
    matches = []
    for lora in (inputs.loras[entry.path] for entry in recipe.loras if entry.enabled):
        if isinstance(lora, RefusalError):
            raise lora
        matches.append(lora.match)
    return make_plan(recipe, inputs.model.model, matches)


def trial_plan(recipe: Recipe, inputs: Inputs) -> Plan:
    """A plan to look at, with whatever kind of output suits its type."""
    assert inputs.model
    recipe = replace(recipe, max_shard_size=None, sharding=None)
    return plan_of(replace(recipe, output=suggest_output(recipe, inputs.model.checkpoint)), inputs)


def preview_of(recipe: Recipe, inputs: Inputs) -> Preview:
    if inputs.model is None:
        return Preview(recipe)
    plan = refusal = None
    try:
        plan = plan_of(recipe, inputs)
        plan.destination.check()
    except RefusalError as error:
        refusal = error
    try:
        drawn = plan or trial_plan(_mapping_only(recipe, inputs), inputs)
    except RefusalError as error:
        return Preview(recipe, refusal=refusal, mapping_refusal=error)
    slices = SliceMap(drawn, inputs.model.keys.order)
    return Preview(recipe, plan, refusal, slices, changed=len(drawn.changed_by()))


def _mapping_only(recipe: Recipe, inputs: Inputs) -> Recipe:
    loras = tuple(
        replace(entry, enabled=False) if lora_refusal(entry, inputs) else entry
        for entry in recipe.loras
    )
    bare = Recipe(recipe.model, loras, layout=recipe.layout, aoa=recipe.aoa)
    is_edited = inputs.model and inputs.target is not inputs.model.model
    return replace(bare, components=replace(recipe.components, dtypes={})) if is_edited else bare
