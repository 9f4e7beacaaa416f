"""The forms of the jobs that make a LoRA, compare models or queue a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ....core.errors import RefusalError
from ....core.families.catalog import all_families
from ....core.plan.recipe import LAYOUTS, Recipe
from ....core.plan.tool_jobs import (
    DIALECTS,
    LORA_DTYPES,
    Combine,
    Compare,
    ConvertLora,
    Extract,
    Resize,
)
from ....core.storage import open_checkpoint
from ....core.storage.staging import OutputExistsError
from ....core.units import counted, format_size
from .batches import over_models, parse_strengths, sweep
from .jobs import Work
from .outputs import free_path, split_name
from .uses import title_of, uses_of
from .wording import Message, joined, parse_strength

Values = Mapping[str, Any]
Taken = Collection[Path]


class Field(NamedTuple):
    """`hint` shows in an empty box, and beside a tick. A `needed` field must be filled in."""

    name: str
    label: str
    kind: Literal["file", "output", "text", "choice", "tick"]
    value: Any = ""
    hint: str = ""
    options: Sequence[tuple[object, str]] = ()
    needed: bool = False


@dataclass(frozen=True, slots=True)
class Tool:
    """`jobs` may read headers, and refuses values that make no sense."""

    title: str
    about: str
    verb: str
    fields: Callable[[Recipe], Sequence[Field]]
    jobs: Callable[[Values, Recipe, Taken], Sequence[Work]]


class Rehearsal(NamedTuple):
    """`replaces` says that the job would write over an earlier output."""

    message: Message
    jobs: Sequence[Work] = ()
    replaces: bool = False


def rehearse(tool: Tool, values: Values, recipe: Recipe, taken: Taken) -> Rehearsal:
    """What the form would queue, checked from headers."""
    for field in tool.fields(recipe):
        if field.needed and not values[field.name]:
            return Rehearsal(Message("muted", f"{field.label} is needed."))
    jobs = tool.jobs(values, recipe, taken)
    first = jobs[0]
    if isinstance(first, Recipe):
        names = [job.output.name for job in jobs if isinstance(job, Recipe) and job.output]
        shown = (*names[:5], "…") if len(names) > 5 else tuple(names)
        return Rehearsal(
            Message("muted", f"Writes {counted(len(jobs), 'model')}", examples=shown), jobs
        )
    if isinstance(first, Compare):
        sizes = (len(open_checkpoint(path).tensors) for path in (first.first, first.second))
        text = "Compares {:,} tensors with {:,}. Nothing is written.".format(*sizes)
        return Rehearsal(Message("muted", text), jobs)

    from ....core.tools import ToolReport, run_tool

    if first.output in taken:
        raise RefusalError("a queued job already writes this", file=first.output)
    try:
        report = run_tool(first, dry_run=True)
    except OutputExistsError:
        run_tool(forced := replace(first, force=True), dry_run=True)
        message = Message("warning", "The output already exists.", str(first.output))
        return Rehearsal(message, [forced], replaces=True)
    assert isinstance(report, ToolReport) and first.output
    text = joined(
        f"Writes at most {format_size(report.size)} of tensors",
        counted(len(report.layers), "layer"),
        f"{report.dialect} names",
    )
    return Rehearsal(Message("muted", text, "\n".join([str(first.output), *report.notes])), jobs)


def _choice(name: str, label: str, options: Sequence[str], unset: str | None = None) -> Field:
    titles = [*([(None, unset)] if unset else []), *((each, each) for each in options)]
    return Field(name, label, "choice", titles[0][0], options=titles)


def _file(name: str, label: str, path: Path | None = None, hint: str = "") -> Field:
    return Field(
        name, label, "file", path, hint or "Drop, type or choose a file or folder", needed=not hint
    )


def _family() -> Field:
    names = []
    with suppress(RefusalError):  # the form's check names the family file at fault
        names = sorted(family.name for family in all_families())
    return _choice("family", "Family", names, "Automatic")


def _size_fields(rank: str, hint: str) -> list[Field]:
    return [
        Field("rank", "Rank", "text", rank, hint),
        Field(
            "share",
            "Share to keep",
            "text",
            "",
            "Optional, such as 95%: each layer gets its own rank",
        ),
    ]


_NAMING = (
    _choice("to", "Naming", DIALECTS, "Automatic"),
    _choice("layout", "Layout", LAYOUTS, "Automatic"),
)
_WRITING = (
    _choice("dtype", "Type", LORA_DTYPES),
    Field("output", "Output", "output", None, "A free name beside the input"),
)


def _first_lora(recipe: Recipe) -> Path | None:
    return recipe.loras[0].path if recipe.loras else None


def _goal(values: Values) -> dict[str, Any]:
    rank, share = values["rank"], values["share"].removesuffix("%")
    if rank and not (rank.isdecimal() and len(rank) < 9):
        raise RefusalError("the rank must be a whole number")
    if (percent := parse_strength(share or "100")) is None or not 0 < percent <= 100:
        raise RefusalError("the share must be a percentage, above 0 and at most 100")
    is_fraction = percent < 1 and share == values["share"]
    fraction = percent if is_fraction else percent / 100
    return {"rank": int(rank) if rank else None, "share": fraction if share else None}


def _written(
    values: Values, recipe: Recipe, taken: Taken, beside: Path, tag: str
) -> dict[str, Any]:
    output = free_path(beside.parent, f"{split_name(beside)[0]}-{tag}", ".safetensors", taken)
    output = beside.parent / (values["output"] or output)
    return {"output": output, "dtype": values["dtype"], "resources": recipe.resources}


def _picked(values: Values, *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names}


def _extract(values: Values, recipe: Recipe, taken: Taken) -> list[Work]:
    own = _picked(
        values, "base", "tuned", "to", "layout", "differences", "embeddings", "skip_mismatched"
    )
    written = _written(values, recipe, taken, values["tuned"], "lora")
    return [Extract(**own, **_goal(values), **written, seed=recipe.seed)]


def _combine(values: Values, recipe: Recipe, taken: Taken) -> list[Work]:
    if not (loras := tuple(entry for entry in recipe.loras if entry.enabled)):
        raise RefusalError("the stack is empty", remedy="Drop LoRAs on the window first.")
    written = _written(values, recipe, taken, loras[0].path, "mix")
    own = _picked(values, "family", "to", "layout")
    return [Combine(loras=loras, model=recipe.model, **own, **_goal(values), **written)]


def _resize(values: Values, recipe: Recipe, taken: Taken) -> list[Work]:
    goal = _goal(values)
    tag = f"rank{goal['rank']}" if goal["rank"] else "resized"
    written = _written(values, recipe, taken, values["lora"], tag)
    return [Resize(lora=values["lora"], **goal, **written)]


def _convert(values: Values, recipe: Recipe, taken: Taken) -> list[Work]:
    written = _written(values, recipe, taken, values["lora"], values["to"])
    own = _picked(
        values, "lora", "to", "layout", "model", "family", "skip_absent", "skip_unmatched"
    )
    return [ConvertLora(**own, **written)]


def _sweep(values: Values, recipe: Recipe, taken: Taken) -> Sequence[Work]:
    _need_stack(recipe)
    return sweep(recipe, values["lora"], parse_strengths(values["strengths"]), taken)


def _several(values: Values, recipe: Recipe, taken: Taken) -> Sequence[Work]:
    _need_stack(recipe)
    return over_models(recipe, list(dict.fromkeys(filter(None, values.values()))), taken)


def _need_stack(recipe: Recipe) -> None:
    if not (recipe.model and recipe.loras and recipe.output):
        raise RefusalError("this needs a model and a LoRA", remedy="Drop them on the window first.")


EXTRACT = Tool(
    "Extract a LoRA",
    "Makes a LoRA of what fine-tuning changed in a model.",
    "Extract",
    lambda recipe: [
        _file("base", "Base model", recipe.model),
        _file("tuned", "Tuned model"),
        *_size_fields("32", "The most that a layer may get"),
        Field("differences", "", "tick", False, "Keep norms and biases"),
        Field("embeddings", "", "tick", False, "Keep token tables"),
        Field("skip_mismatched", "", "tick", False, "Skip mismatches of name or shape"),
        *_NAMING,
        *_WRITING,
    ],
    _extract,
)
COMBINE = Tool(
    "Export stack as LoRA",
    "Makes one LoRA of the stack, with its strengths and block weights.",
    "Export",
    lambda _: [
        *_size_fields("", "Optional: left empty, nothing is lost"),
        _family(),
        *_NAMING,
        *_WRITING,
    ],
    _combine,
)
RESIZE = Tool(
    "Resize a LoRA",
    "Makes a smaller LoRA. Click the curve to choose a rank.",
    "Resize",
    lambda recipe: [_file("lora", "LoRA", _first_lora(recipe)), *_size_fields("", ""), *_WRITING],
    _resize,
)
CONVERT = Tool(
    "Convert a LoRA",
    "Renames a LoRA for another program, exactly or not at all.",
    "Convert",
    lambda recipe: [
        _file("lora", "LoRA", _first_lora(recipe)),
        _file("model", "Its model", recipe.model, "Optional for the known families"),
        _family(),
        Field("skip_absent", "", "tick", False, "Leave it out: a component that the model lacks"),
        Field("skip_unmatched", "", "tick", False, "Leave these out: layers that have no place"),
        _choice("to", "Naming", DIALECTS),
        _NAMING[1],
        *_WRITING,
    ],
    _convert,
)
COMPARE = Tool(
    "Compare models",
    "Shows on the impact map where two models differ, whatever their layouts and types.",
    "Compare",
    lambda recipe: [_file("first", "First model", recipe.model), _file("second", "Second model")],
    lambda values, recipe, _: [Compare(**values, resources=recipe.resources)],
)
SWEEP = Tool(
    "Sweep a strength",
    "Fuses the stack once for each strength of one LoRA.",
    "Queue",
    lambda recipe: [
        Field(
            "lora",
            "LoRA",
            "choice",
            _first_lora(recipe),
            "",
            [(use, title_of(use)) for use in uses_of(recipe)],
        ),
        Field("strengths", "Strengths", "text", "0.6, 0.8, 1.0", needed=True),
    ],
    _sweep,
)
SEVERAL = Tool(
    "Fuse into several models",
    "Fuses the same stack into each model, such as Wan 2.2's pair.",
    "Queue",
    lambda recipe: [
        _file("first", "First model", recipe.model),
        _file("second", "Second model"),
        _file("third", "Third model", hint="Optional"),
        _file("fourth", "Fourth model", hint="Optional"),
    ],
    _several,
)
