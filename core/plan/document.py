"""A recipe as it is written down: TOML in a recipe file, and JSON inside an output.

People keep these for ever. A new key gets a default that keeps the old meaning, and anything else
needs a new version. docs/recipes.md describes the keys.
"""

from __future__ import annotations

import re
from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec import Struct

from ..errors import RefusalError

VERSION = 1
JOBS = ("fuse", "extract", "lora-merge", "lora-resize", "lora-convert", "diff")
MAX_LORAS = 1024
MAX_MODELS = 256
_NEWER = "It was made by a newer Tensorweld. Update to open it."


class _Table(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    def __post_init__(self) -> None:
        # msgspec omits a default by identity, so equal jobs would be written differently.
        fields = self.__struct_fields__[::-1]
        for name, default in zip(fields, self.__struct_defaults__[::-1], strict=False):
            if getattr(self, name) == default:
                msgspec.structs.force_setattr(self, name, default)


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
