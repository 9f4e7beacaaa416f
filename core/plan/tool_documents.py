"""Any job as a recipe document. A tool's files and output go in the tables that a fuse has."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from ..errors import RefusalError
from .document import Document, Input, Tool
from .recipe import LoraEntry, Recipe
from .recipe_documents import Locate, to_document, to_recipe
from .tool_jobs import Combine, Compare, ConvertLora, Extract, Resize, ToolJob

Job = Recipe | ToolJob

_KINDS: dict[str, type[ToolJob]] = {
    "extract": Extract,
    "lora-merge": Combine,
    "lora-resize": Resize,
    "lora-convert": ConvertLora,
    "diff": Compare,
}
_MODEL, _OTHER = ("base", "first", "model"), ("tuned", "second")
_AS_IN_A_FUSE = ("loras", "output", "layout", "dtype", "seed", "resources")
_SKIPS = ("skip_absent", "skip_unmatched")


def job_document(
    job: Job, named: Callable[[Path], str], fingerprints: Mapping[Path, str | None]
) -> Document:
    if isinstance(job, Recipe):
        return to_document(job, named, fingerprints)
    values = _values(job)
    other = next(filter(None, map(values.get, _OTHER)), None)
    tool = Tool(**{name: values[name] for name in Tool.__struct_fields__ if name in values})
    return structs.replace(
        to_document(_as_recipe(job), named, fingerprints),
        job=next(name for name, kind in _KINDS.items() if isinstance(job, kind)),
        other=other and Input(named(other), fingerprints.get(other)),
        tool=None if tool == Tool() else tool,
    )


def to_job(document: Document, located: Locate) -> Job:
    recipe, other = to_recipe(document, located), document.other
    kind = _KINDS.get(document.job)
    names = [field.name for field in fields(kind)] if kind else []
    asked = msgspec.to_builtins(document.tool or Tool())  # only what is not the default
    if "to" in asked:
        asked["to"] = asked["to"].lower()
    unused = sorted(asked.keys() - set(names))
    if other and set(_OTHER).isdisjoint(names):
        unused.append("other")
    if unused:
        raise RefusalError(f"the job {document.job} has no use for the key {unused[0]}")
    if kind is None:
        return recipe
    values = asked | {name: getattr(recipe, name) for name in _AS_IN_A_FUSE}
    values |= dict.fromkeys(_MODEL, recipe.model)
    values |= dict.fromkeys(_OTHER, other and located(other.path, other.fingerprint))
    for entry in recipe.loras[:1]:
        values |= {"lora": entry.path} | {name: getattr(entry, name) for name in _SKIPS}
    try:
        job = kind(**{name: values[name] for name in names if values.get(name) is not None})
    except TypeError:
        remedy = "docs/tools.md lists the tables that each job needs."
        raise RefusalError(
            f"the job {document.job} lacks an input or setting", remedy=remedy
        ) from None
    if _as_recipe(job) != recipe:
        raise RefusalError(f"the recipe has inputs or settings that the job {document.job} ignores")
    return job


def _values(job: ToolJob) -> dict[str, Any]:
    return {field.name: getattr(job, field.name) for field in fields(job)}


def _as_recipe(job: ToolJob) -> Recipe:
    values = _values(job)
    if lora := values.get("lora"):
        values["loras"] = (LoraEntry(lora, **{k: values[k] for k in _SKIPS if k in values}),)
    model = next(filter(None, map(values.get, _MODEL)), None)
    return Recipe(model, **{name: values[name] for name in _AS_IN_A_FUSE if name in values})


def with_inputs(job: Any, swapped: Callable[[Path], Path]) -> Any:
    """The job with each input's path passed through `swapped`."""
    loras = tuple(replace(each, path=swapped(each.path)) for each in getattr(job, "loras", ()))
    if not isinstance(job, Recipe):
        files = {k: v for k, v in _values(job).items() if v and k in (*_MODEL, *_OTHER, "lora")}
        changes: dict[str, Any] = {name: swapped(path) for name, path in files.items()}
        return replace(job, **changes, **({"loras": loras} if loras else {}))
    aoa, merge = job.aoa, job.merge
    if merge:
        models = tuple(replace(each, path=swapped(each.path)) for each in merge.models)
        merge = replace(merge, models=models, base=merge.base and swapped(merge.base))
    take = {role: swapped(path) for role, path in job.components.take.items()}
    return replace(
        job,
        model=job.model and swapped(job.model),
        loras=loras,
        aoa=aoa and replace(aoa, like=aoa.like and swapped(aoa.like)),
        merge=merge,
        components=replace(job.components, take=take),
    )


def input_paths(job: Job) -> list[Path]:
    paths: list[Path] = []

    def noted(path: Path) -> Path:
        paths.append(path)
        return path

    with_inputs(job, noted)
    return paths


def only_enabled(job: Any) -> Any:
    """The job without the LoRAs that are turned off."""
    if not isinstance(job, Recipe | Combine):
        return job
    return replace(job, loras=tuple(entry for entry in job.loras if entry.enabled))
