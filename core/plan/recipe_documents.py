"""From a recipe to its document, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from ..errors import RefusalError
from ..units import as_size
from .block_presets import read_weights
from .block_weights import BlockWeights
from .document import (
    VERSION,
    Aoa,
    Budgets,
    Document,
    Input,
    Lora,
    MergedModel,
    Merging,
    Metadata,
    Output,
    Parts,
    ShardAxis,
)
from .mapping import read_program
from .model_edits import Components, Merge, MergeEntry
from .recipe import DEFAULT_MEMORY, AoaSource, LoraEntry, Recipe, Resources, Sharding

Locate = Callable[[str, str | None], Path]
"""Gives the place of a file from its path and fingerprint as written."""


def to_document(
    recipe: Recipe, named: Callable[[Path], str], fingerprints: Mapping[Path, str | None]
) -> Document:
    """Equal recipes give equal documents. `force` is a choice of the moment, and is left out."""

    def given(path: Path | None) -> Input | None:
        return path and Input(named(path), fingerprints.get(path))

    loras = [
        Lora(
            named(entry.path),
            float(entry.strength),
            {role: float(value) for role, value in sorted(entry.component_strengths.items())},
            str(entry.block_weights),
            entry.enabled,
            entry.skip_absent,
            entry.skip_unmatched,
            fingerprints.get(entry.path),
        )
        for entry in recipe.loras
    ]
    aoa, sharding, resources = recipe.aoa, recipe.sharding, recipe.resources
    output = Output(
        recipe.output and named(recipe.output),
        recipe.layout,
        recipe.dtype,
        list(recipe.keep_wide),
        recipe.rounding,
        recipe.seed,
        recipe.max_shard_size,
        sharding.count if sharding else None,
        [ShardAxis(*each) for each in sharding.axes] if sharding else [],
    )
    edits = sorted(recipe.metadata.items())
    metadata = Metadata(
        [key for key, text in edits if text is None],
        {key: text for key, text in edits if text is not None},
    )
    memory = None if resources.memory == DEFAULT_MEMORY else resources.memory
    budgets = Budgets(resources.device, memory, resources.vram, resources.threads)
    merge, edited = recipe.merge, recipe.components
    merging = merge and Merging(
        merge.method,
        _number(merge.first_weight),
        float(merge.density),
        merge.skip_mismatched,
        given(merge.base),
        [
            MergedModel(named(e.path), _number(e.weight), str(e.blocks), fingerprints.get(e.path))
            for e in merge.models
        ],
    )
    take = {role: Input(named(p), fingerprints.get(p)) for role, p in edited.take.items()}
    parts = Parts(list(edited.strip), edited.only, dict(sorted(edited.dtypes.items())), take)
    return Document(
        VERSION,
        "fuse",
        model=given(recipe.model),
        merge=merging,
        components=None if parts == Parts() else parts,
        lora=loras,
        aoa=aoa and Aoa(None, aoa.name, aoa.reverse, aoa.text, given(aoa.like)),
        output=None if output == Output() else output,
        metadata=metadata if edits else None,
        resources=None if budgets == Budgets() else budgets,
    )


def _number(value: float | None) -> float | None:
    return None if value is None else float(value)


def to_recipe(document: Document, located: Locate) -> Recipe:
    output, budgets = document.output or Output(), document.resources or Budgets()
    metadata, model = document.metadata or Metadata(), document.model
    axes = tuple((each.pattern, each.axis) for each in output.shard_axes)
    is_sharded = output.shards is not None or bool(axes)
    return Recipe(
        model=model and located(model.path, model.fingerprint),
        loras=tuple(_entry(each, located(each.path, each.fingerprint)) for each in document.lora),
        output=located(output.path, None) if output.path else None,
        layout=output.layout and output.layout.lower(),
        aoa=document.aoa and _program(document.aoa, located),
        dtype=output.dtype.lower(),
        keep_wide=tuple(output.keep_wide),
        rounding=output.rounding.lower(),
        seed=output.seed,
        max_shard_size=as_size(output.max_shard_size),
        sharding=Sharding(output.shards or 0, axes) if is_sharded else None,
        metadata=dict.fromkeys(metadata.remove) | metadata.set,
        merge=document.merge and _merge(document.merge, located),
        components=_components(document.components or Parts(), located),
        resources=Resources(
            budgets.device,
            as_size(budgets.memory) or DEFAULT_MEMORY,
            as_size(budgets.vram),
            budgets.threads,
        ),
    )


def _merge(table: Merging, located: Locate) -> Merge:
    models = tuple(
        MergeEntry(located(each.path, each.fingerprint), each.weight, _blocks(each.block_weights))
        for each in table.model
    )
    base = table.base and located(table.base.path, table.base.fingerprint)
    method = table.method.lower()
    return Merge(models, method, table.first_weight, base, table.density, table.skip_mismatched)


def _components(table: Parts, located: Locate) -> Components:
    take = {role: located(each.path, each.fingerprint) for role, each in table.take.items()}
    return Components.of(take, table.strip, table.only, table.dtypes)


def _blocks(weights: str | list[float]) -> BlockWeights:
    return read_weights(weights if isinstance(weights, str) else ",".join(map(str, weights)))


def _entry(lora: Lora, path: Path) -> LoraEntry:
    return LoraEntry(
        path,
        lora.strength,
        lora.enabled,
        lora.skip_absent,
        lora.skip_unmatched,
        {role.lower(): strength for role, strength in lora.component_strengths.items()},
        _blocks(lora.block_weights),
    )


def _program(aoa: Aoa, located: Locate) -> AoaSource:
    like = aoa.like and located(aoa.like.path, aoa.like.fingerprint)
    if aoa.text is not None and aoa.path is None:
        return AoaSource(aoa.text, aoa.name, aoa.reverse, like)
    if aoa.path is not None and aoa.text is None:
        return read_program(located(aoa.path, None), reverse=aoa.reverse, like=like)
    raise RefusalError("aoa needs either the key text or the key path")
