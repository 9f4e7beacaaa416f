"""The commands that compare and merge models, and those that make LoRAs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from ...core.errors import RefusalError
from .options import (
    LORA_HELP,
    LORA_OPTION,
    AnyJob,
    LoraWriting,
    SkipAbsent,
    SkipUnmatched,
    Writing,
    parse_lora,
    with_writing_options,
)
from .terminal import progress_bar, say

TROUBLE = 2
"""diff's exit status for a refusal, since 1 says that the models differ."""

lora = Typer(help="Combine, resize and convert LoRAs.", no_args_is_help=True)

_DIALECTS = "kohya, peft or comfy."
LoraPath = Annotated[Path, Argument(metavar="LORA", help="A file or PEFT folder.")]
Rank = Annotated[int | None, Option(metavar="N", help="The most that a layer gets.")]
Share = Annotated[
    float | None, Option(metavar="S", help="Keep this share of each layer's change, such as 0.95.")
]
Dialect = Annotated[str | None, Option("--to", metavar="DIALECT", help=_DIALECTS)]
Layout = Annotated[str | None, Option(metavar="NAME", help="In place of the dialect's own.")]
Seed = Annotated[int, Option(metavar="N", help="Seed of the randomised SVD.")]
BaseModel = Annotated[
    Path | None, Option("--model", metavar="MODEL", help="The model it is for, if that is needed.")
]
Family = Annotated[str | None, Option(metavar="NAME", help="Its family, if several fit.")]
SkipMismatched = Annotated[
    bool, Option("--skip-mismatched", help="Leave out tensors whose shapes differ.")
]


def diff(
    first: Annotated[Path, Argument(metavar="A")],
    second: Annotated[Path, Argument(metavar="B")],
    tolerance: Annotated[
        float, Option(metavar="E", help="The relative error that counts as equal.")
    ] = 0.0,
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE", help="Also write it as JSON.")] = None,
    force: Annotated[bool, Option("--force", help="Replace an earlier report.")] = False,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Budget for buffers.")] = None,
) -> None:
    """Compare two models in any layouts. Exits with 0 if the same, 1 if not, 2 on trouble."""
    from ...core.plan.tool_jobs import Compare
    from .running import run_tool_job

    options = AnyJob(report=report, force=force, memory=memory)
    try:
        job = Compare(first=first, second=second, tolerance=tolerance, resources=_budgets(options))
        run_tool_job(job, options, as_json=as_json)
    except RefusalError as refusal:
        say(f"error: {refusal}", error=True)
        raise Exit(TROUBLE) from None


@with_writing_options
def merge(
    writing: Writing,
    models: Annotated[
        list[str],
        Argument(metavar="MODEL[:WEIGHT]...", help=":blocks=WEIGHTS varies a weight by block."),
    ],
    method: Annotated[
        str, Option(metavar="NAME", help="sum, add-difference, slerp, ties, dare or dare-ties.")
    ] = "sum",
    base: Annotated[
        Path | None, Option(metavar="MODEL", help="The model that differences are taken from.")
    ] = None,
    density: Annotated[
        float, Option(metavar="D", help="The share of each difference that TIES and DARE keep.")
    ] = 0.5,
    skip_mismatched: SkipMismatched = False,
    loras: Annotated[list[str] | None, LORA_OPTION] = None,
    skip_absent: SkipAbsent = False,
    skip_unmatched: SkipUnmatched = False,
) -> None:
    """Merge models, and bake in LoRAs in the same pass."""
    from ...core.api import plan_job, read_merge
    from .running import run_plan

    sources = [_weighted_model(text) for text in models]
    first, merging = read_merge(sources, method, base, density, skip_mismatched)
    stack, options = [parse_lora(text) for text in loras or ()], writing.library_options()
    skips = {"skip_absent": skip_absent, "skip_unmatched": skip_unmatched}
    run_plan(plan_job(first, stack, writing.output, options, merging, **skips), writing)


def _weighted_model(text: str) -> Any:
    parsed: Any = parse_lora(text)
    path, weights, *blocks = parsed
    if roles := weights.keys() - {"*"}:
        remedy = f"Give it as a block weight: :blocks={min(roles)}=0.5."
        raise RefusalError("a model has one weight", file=path, remedy=remedy)
    return (path, weights.get("*"), *blocks)


@with_writing_options
def extract(
    writing: LoraWriting,
    base: Annotated[Path, Argument(metavar="BASE")],
    tuned: Annotated[Path, Argument(metavar="TUNED")],
    rank: Rank = None,
    share: Share = None,
    to: Dialect = None,
    layout: Layout = None,
    differences: Annotated[
        bool, Option("--differences", help="Include norms and biases, whole.")
    ] = False,
    embeddings: Annotated[bool, Option("--embeddings", help="Include token tables.")] = False,
    skip_mismatched: SkipMismatched = False,
    seed: Seed = 0,
) -> None:
    """Make a LoRA from the difference between a tuned model and its base."""
    from ...core.plan.tool_jobs import Extract
    from .running import run_tool_job

    job = Extract(
        base=base,
        tuned=tuned,
        rank=rank,
        share=share,
        to=to and to.lower(),
        layout=layout,
        differences=differences,
        embeddings=embeddings,
        skip_mismatched=skip_mismatched,
        seed=seed,
        **_output(writing),
    )
    run_tool_job(job, writing)


@lora.command("merge")
@with_writing_options
def combine(
    writing: LoraWriting,
    loras: Annotated[list[str], Argument(metavar="LORA[:STRENGTH]...", help=LORA_HELP)],
    rank: Rank = None,
    share: Share = None,
    to: Dialect = None,
    layout: Layout = None,
    model: BaseModel = None,
    family: Family = None,
    skip_absent: SkipAbsent = False,
    skip_unmatched: SkipUnmatched = False,
    seed: Seed = 0,
) -> None:
    """Combine LoRAs into one: exactly, or compressed to a rank."""
    from ...core.plan.planner import open_stack
    from ...core.plan.tool_jobs import Combine
    from .running import run_tool_job

    sources = map(parse_lora, loras)
    stack = open_stack(sources, skip_absent=skip_absent, skip_unmatched=skip_unmatched)
    job = Combine(
        loras=tuple(entry for entry, _ in stack),
        model=model,
        family=family,
        rank=rank,
        share=share,
        to=to and to.lower(),
        layout=layout,
        seed=seed,
        **_output(writing),
    )
    run_tool_job(job, writing)


@lora.command()
@with_writing_options
def resize(
    writing: LoraWriting,
    path: LoraPath,
    rank: Rank = None,
    share: Share = None,
    curve: Annotated[bool, Option("--curve", help="Print size against error first.")] = False,
) -> None:
    """Lower a LoRA's rank. With no rank or share, print size against error."""
    from ...core.tools import Resize, resize_curve
    from .running import run_tool_job
    from .summaries import curve_lines

    job = Resize(lora=path, rank=rank, share=share, **_output(writing))
    is_undecided = rank is None and share is None
    if curve or is_undecided:
        with progress_bar() as progress:
            points = resize_curve(job, progress=progress)
        say("\n".join(curve_lines(points)))
    if writing.output or not (curve or is_undecided):
        run_tool_job(job, writing)


@lora.command()
@with_writing_options
def convert(
    writing: LoraWriting,
    path: LoraPath,
    to: Annotated[str, Option("--to", metavar="DIALECT", help=_DIALECTS)],
    layout: Layout = None,
    model: BaseModel = None,
    family: Family = None,
    skip_absent: SkipAbsent = False,
    skip_unmatched: SkipUnmatched = False,
) -> None:
    """Write a LoRA in another dialect and layout, exactly."""
    from ...core.plan.tool_jobs import ConvertLora
    from .running import run_tool_job

    job = ConvertLora(
        lora=path,
        to=to.lower(),
        layout=layout,
        model=model,
        family=family,
        skip_absent=skip_absent,
        skip_unmatched=skip_unmatched,
        **_output(writing),
    )
    run_tool_job(job, writing)


def _budgets(options: AnyJob) -> Any:
    from ...core.api import read_resources
    from ...core.plan.recipe import Resources

    return read_resources(options.run_options(), Resources())


def _output(writing: LoraWriting) -> dict[str, Any]:
    choices = {"output": writing.output, "dtype": writing.dtype.lower(), "force": writing.force}
    return choices | {"resources": _budgets(writing)}
