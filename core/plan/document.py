"""A recipe as it is written down: TOML in a recipe file, and JSON inside an output.

People keep these for ever. A new key gets a default that keeps the old meaning, and anything else
needs a new version. docs/recipes.md describes the keys.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ..errors import RefusalError
from ..units import as_size
from .block_presets import read_weights
from .block_weights import BlockWeights
from .mapping import read_program
from .model_edits import Components, Merge, MergeEntry
from .recipe import DEFAULT_MEMORY, AoaSource, LoraEntry, Recipe, Resources, Sharding

VERSION = 1
JOBS = ("fuse", "extract", "lora-merge", "lora-resize", "lora-convert", "diff")
MAX_LORAS = 1024
MAX_MODELS = 256
_NEWER = "It was made by a newer Tensorweld. Update to open it."


class _Table(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True): ...


class Input(_Table, frozen=True):
    path: str
    fingerprint: str | None = None


class Lora(_Table, frozen=True):
    path: str
    strength: float = 1.0
    component_strengths: dict[str, float] = {}
    block_weights: str | list[float] = ""
    enabled: bool = True
    skip_absent: bool = False
    skip_unmatched: bool = False
    fingerprint: str | None = None


class Aoa(_Table, frozen=True):
    path: str | None = None
    name: str = "program"
    reverse: bool = False
    text: str | None = None
    like: Input | None = None


class ShardAxis(_Table, frozen=True):
    """With no axis, the tensors stay whole."""

    pattern: str
    axis: int | None = None


class Output(_Table, frozen=True):
    path: str | None = None
    layout: str | None = None
    dtype: str = "keep"
    keep_wide: list[str] = []
    rounding: str = "auto"
    seed: int = 0
    max_shard_size: int | str | None = None
    shards: int | None = None
    shard_axes: list[ShardAxis] = []


class Metadata(_Table, frozen=True):
    remove: list[str] = []
    set: dict[str, str] = {}


class Budgets(_Table, frozen=True):
    device: str = "auto"
    memory: int | str | None = None
    vram: int | str | None = None
    threads: int | None = None


class MergedModel(_Table, frozen=True):
    path: str
    weight: float | None = None
    block_weights: str | list[float] = ""
    fingerprint: str | None = None


class Merging(_Table, frozen=True):
    method: str = "sum"
    first_weight: float | None = None
    density: float = 0.5
    skip_mismatched: bool = False
    base: Input | None = None
    model: list[MergedModel] = []


class Parts(_Table, frozen=True):
    strip: list[str] = []
    only: str | None = None
    dtypes: dict[str, str] = {}
    take: dict[str, Input] = {}


class Tool(_Table, frozen=True):
    rank: int | None = None
    share: float | None = None
    to: str | None = None
    family: str | None = None
    differences: bool = False
    embeddings: bool = False
    skip_mismatched: bool = False
    tolerance: float = 0.0


class Document(_Table, frozen=True):
    version: int
    job: str
    made_with: str | None = None
    model: Input | None = None
    other: Input | None = None
    merge: Merging | None = None
    components: Parts | None = None
    lora: list[Lora] = []
    tool: Tool | None = None
    aoa: Aoa | None = None
    output: Output | None = None
    metadata: Metadata | None = None
    resources: Budgets | None = None

    @property
    def inputs(self) -> list[Input | Lora | MergedModel]:
        like = self.aoa.like if self.aoa else None
        merge, parts = self.merge or Merging(), self.components or Parts()
        others = (self.other, *merge.model, merge.base, *parts.take.values())
        return [each for each in (self.model, *self.lora, like, *others) if each]


_TABLES = {
    "": Document,
    "model": Input,
    "other": Input,
    "merge": Merging,
    "merge.base": Input,
    "merge.model": MergedModel,
    "components": Parts,
    "components.take": Input,
    "lora": Lora,
    "tool": Tool,
    "aoa": Aoa,
    "aoa.like": Input,
    "output": Output,
    "output.shard_axes": ShardAxis,
    "metadata": Metadata,
    "resources": Budgets,
}


def read_document(table: Any) -> Document:
    """From parsed TOML or JSON. The version is judged first, as it explains any other fault."""
    version = table.get("version") if isinstance(table, dict) else None
    if type(version) is not int or version < 1:
        remedy = f'A recipe starts with version = {VERSION} and job = "fuse".'
        raise RefusalError("this is not a recipe: it has no version number", remedy=remedy)
    if version > VERSION:
        problem = f"the recipe has format version {version}, and this program reads {VERSION}"
        raise RefusalError(problem, remedy=_NEWER)
    if (job := str(table.get("job", JOBS[0])).lower()) not in JOBS:
        remedy = f"The jobs are: {', '.join(JOBS)}. Others need a newer Tensorweld."
        raise RefusalError(f"there is no job {job[:60]!r}", remedy=remedy)
    try:
        document = msgspec.convert(table | {"job": job}, Document)
    except msgspec.ValidationError as error:
        raise _explained(str(error)) from None
    if len(document.lora) > MAX_LORAS:
        raise RefusalError(f"the recipe is over the limit of {MAX_LORAS:,} LoRAs")
    if len(document.inputs) - len(document.lora) > MAX_MODELS:
        raise RefusalError(f"the recipe is over the limit of {MAX_MODELS:,} models")
    return document


def _explained(error: str) -> RefusalError:
    fault, _, path = error.partition(" - at `$.")
    table = re.sub(r"\[.*?\]|`", "", path)
    place = re.sub(r"\[(\d+)\]", lambda at: f" {int(at[1]) + 1}", path.rstrip("`"))
    place = place.removesuffix("[...]").replace(".", " → ") or "the recipe"
    if (unknown := re.search(r"unknown field `(.*)`", fault)) and table in _TABLES:
        keys = _TABLES[table].__struct_fields__
        close = get_close_matches(unknown[1].lower(), keys, 1)
        remedy = f"Did you mean {close[0]}?" if close else f"The keys there are: {', '.join(keys)}."
        return RefusalError(f"{place} has an unknown key {unknown[1][:60]!r}", remedy=remedy)
    if missing := re.search(r"required field `(.*)`", fault):
        return RefusalError(f"{place} needs the key {missing[1]}")
    words = {"object": "table", "str": "text", "float": "number", "int": "whole number"}
    words["bool"] = "true or false"
    fault = re.sub(r"\w+", lambda word: words.get(word[0], word[0]), fault.replace(" | null", ""))
    fault = fault.replace("`", "").replace(" |", " or")
    return RefusalError(f"{place}: {fault[0].lower()}{fault[1:]}")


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


def to_recipe(document: Document, located: Callable[[str, str | None], Path]) -> Recipe:
    """`located(path, fingerprint)` gives the place of each file that is named."""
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


def _merge(table: Merging, located: Callable[[str, str | None], Path]) -> Merge:
    models = tuple(
        MergeEntry(located(each.path, each.fingerprint), each.weight, _blocks(each.block_weights))
        for each in table.model
    )
    base = table.base and located(table.base.path, table.base.fingerprint)
    method = table.method.lower()
    return Merge(models, method, table.first_weight, base, table.density, table.skip_mismatched)


def _components(table: Parts, located: Callable[[str, str | None], Path]) -> Components:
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


def _program(aoa: Aoa, located: Callable[[str, str | None], Path]) -> AoaSource:
    like = aoa.like and located(aoa.like.path, aoa.like.fingerprint)
    if aoa.text is not None and aoa.path is None:
        return AoaSource(aoa.text, aoa.name, aoa.reverse, like)
    if aoa.path is not None and aoa.text is None:
        return read_program(located(aoa.path, None), reverse=aoa.reverse, like=like)
    raise RefusalError("aoa needs either the key text or the key path")
