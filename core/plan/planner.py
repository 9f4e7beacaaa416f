"""From a recipe to a plan, finding every fault of name or shape on the way."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from ..adapters import Adapter, is_adapter, open_adapter
from ..errors import RefusalError
from ..families import Model
from ..geometry import Mosaic
from ..storage import open_checkpoint
from ..storage.codecs.foreign import refuse_stray_scales
from .block_presets import read_weights
from .block_weights import NO_WEIGHTS, BlockWeights
from .casting import DTYPES, FLOAT_TYPES, cast
from .components import component_dtypes, edit_components, taken_keys
from .descriptions import redescribed
from .embedded import with_recipe
from .gguf_output import check_gguf, lay_out_gguf, with_gguf_types, writes_gguf
from .loaders import for_loader
from .mapping import map_tensors
from .match import Match, match_adapter
from .merging import Merged, merge_patches
from .outputs import lay_out
from .patches import Patch, attach
from .plan import Plan
from .recipe import LAYOUTS, ROUNDINGS, LoraEntry, Recipe, Strength

Lora = str | PathLike[str] | Mapping[str, Any]
LoraSource = Lora | tuple[Lora, Strength] | tuple[Lora, Strength, BlockWeights | str]
"""A path or state dict, alone, with a strength, or with block weights as well."""


def open_stack(
    loras: Iterable[LoraSource],
    *,
    skip_absent: bool = False,
    skip_unmatched: bool = False,
    absolute: bool = False,
) -> list[tuple[LoraEntry, Adapter]]:
    """`absolute` paths suit callers that read the files again, perhaps from another folder."""
    if isinstance(loras, str | PathLike | Mapping):
        raise TypeError("LoRAs are given as a list: [(lora, strength), ...]")
    stack = []
    for number, given in enumerate(loras, 1):
        source, strength, *more = given if isinstance(given, tuple | list) else (given, 1.0)
        [weights] = more or [NO_WEIGHTS]
        if absolute and not isinstance(source, Mapping):
            source = Path(source).absolute()
        entry = LoraEntry(
            Path(f"LoRA {number}" if isinstance(source, Mapping) else source),
            skip_absent=skip_absent,
            skip_unmatched=skip_unmatched,
            block_weights=read_weights(weights) if isinstance(weights, str) else weights,
        )
        stack.append((entry.with_strength(strength), open_adapter(source)))
    return stack


def plan_recipe(recipe: Recipe, model: Model, stack: Sequence[tuple[LoraEntry, Adapter]]) -> Plan:
    """`stack` is the recipe's LoRAs that are on, or else the LoRAs for a recipe that has none."""
    matches = [match_adapter(model, adapter) for _, adapter in stack]
    is_misfit = any(match.unplaced for match in matches)
    if is_misfit and model.checkpoint.path and is_adapter(model.checkpoint):
        remedy = "Give the base model first, and this file as a LoRA."
        raise RefusalError("this is a LoRA, not a model", file=model.checkpoint.path, remedy=remedy)
    recipe = replace(recipe, loras=recipe.loras or tuple(entry for entry, _ in stack))
    return make_plan(recipe, model, matches)


def make_plan(recipe: Recipe, model: Model, matches: Sequence[Match]) -> Plan:
    """Plan from files already open. `matches` are those of the enabled LoRAs, in order."""
    check_options(recipe)
    original = model
    model, donors, edits = edit_components(original, recipe.components)
    if model is not original:
        matches = [match_adapter(model, match.adapter) for match in matches]
    stack = tuple(zip((entry for entry in recipe.loras if entry.enabled), matches, strict=True))
    attached, merged = attach(model, stack), Merged()
    if recipe.merge:
        taken = taken_keys(attached.model, recipe.components)
        merged = merge_patches(attached.model, recipe.merge, recipe.seed, taken)
    patches = (*merged.patches, *attached.patches)
    like = open_checkpoint(recipe.aoa.like) if recipe.aoa and recipe.aoa.like else None
    checkpoint = attached.model.checkpoint
    is_gguf = writes_gguf(recipe, checkpoint)
    if is_gguf:
        check_gguf(recipe, model)
    loadable, layout_notes = for_loader(recipe, model, is_gguf)
    mapped = map_tensors(attached.model, loadable, like)
    if not mapped.tensors:
        raise RefusalError("the model holds no tensors", file=checkpoint.path)
    if patches or recipe.dtype != "keep" or recipe.components.dtypes:
        refuse_stray_scales(checkpoint.tensors, checkpoint.path)
    unwritten = _unwritten(stack, attached.patches, mapped.tensors) if mapped.dropped else []
    patched = {key for patch in patches for key in patch.frame.sources}
    dtypes = component_dtypes(attached.model, recipe.components, mapped.tensors, is_gguf)
    typed = cast(mapped.tensors, recipe, attached.model, patched, dtypes)
    opened = [
        (recipe.model, original.checkpoint),
        (recipe.aoa and recipe.aoa.like, like),
        *donors.items(),
        *((path, other.checkpoint) for path, other in merged.others.items()),
        *((entry.path, match.adapter.checkpoint) for entry, match in stack),
    ]
    sets = [redescribed(weights, recipe, typed, dtypes) for weights in mapped.sets]
    sets = with_recipe(sets, recipe, {path: each for path, each in opened if path and each})
    if is_gguf:
        typed = with_gguf_types(typed, recipe, checkpoint)
        file, notes = lay_out_gguf(recipe, typed, sets[0], checkpoint)
        files, side_files = [file], {}
    else:
        files, side_files = lay_out(recipe, typed, sets, mapped.side_files, checkpoint)
        notes = []

    paths = [path for _, each in opened if each for path in each.paths]
    paths += [entry.path for entry in recipe.loras]
    if recipe.aoa and recipe.aoa.path:
        paths.append(recipe.aoa.path)
    warnings = (f"{m.adapter.name}: {warning}" for m in matches for warning in m.warnings)
    return Plan(
        recipe=recipe,
        model=merged.watching(attached.model),
        stack=stack,
        patches=patches,
        tensors=typed.tensors,
        encodings=typed.encodings,
        remap=mapped.remap,
        dropped=mapped.dropped,
        notes=(
            *edits,
            *merged.notes,
            *warnings,
            *attached.notes,
            *layout_notes,
            *mapped.notes,
            *unwritten,
            *typed.notes,
            *notes,
        ),
        files=tuple(files),
        side_files=side_files,
        inputs=tuple(paths),
    )


def _unwritten(
    stack: Sequence[tuple[LoraEntry, Match]],
    patches: Sequence[Patch],
    outputs: Mapping[str, Mosaic],
) -> list[str]:
    """Notes on layers whose tensors the mapping drops. Those refuse the job unless it may skip."""
    written = {key for mosaic in outputs.values() for key in mosaic.sources}
    notes = []
    for index, (entry, match) in enumerate(stack):
        own = [patch for patch in patches if patch.lora == index]
        lost = [patch for patch in own if written.isdisjoint(patch.frame.sources)]
        if not lost:
            continue
        count = len({patch.name for patch in lost})
        problem = f"{count:,} of its layers, such as {lost[0].name}, would not reach the output"
        if len(lost) == len(own) or not (entry.skip_absent or entry.skip_unmatched):
            remedy = "Keep those tensors in the layout or AOA program."
            remedy += " Or leave the layers out (--skip-absent)." if len(lost) < len(own) else ""
            raise RefusalError(problem, file=entry.path, remedy=remedy)
        notes.append(f"{match.adapter.name}: {problem}.")
    return notes


def check_options(recipe: Recipe) -> None:
    _check_choice("dtype", recipe.dtype, DTYPES)
    _check_choice("rounding", recipe.rounding, ROUNDINGS)
    for dtype in recipe.components.dtypes.values():
        _check_choice("component dtype", dtype, ("keep", *FLOAT_TYPES))
    if recipe.layout is not None:
        _check_choice("layout", recipe.layout, LAYOUTS)
    for entry in recipe.loras:
        entry.check_strengths()


def _check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise RefusalError(
            f"there is no {option} {value!r}", remedy=f"Choose from {', '.join(choices)}."
        )
