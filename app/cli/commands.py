"""The commands. Each imports what it needs when it runs, so that --help is instant."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from . import tools
from .desktop import desktop
from .options import (
    LORA_OPTION,
    Running,
    SkipAbsent,
    SkipUnmatched,
    Writing,
    parse_lora,
    with_writing_options,
)
from .terminal import say

cli = Typer(
    pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)

ModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="A file, a shard index or a Hugging Face folder.")
]
_AOA_HELP = "An AOA program that renames, splits and joins tensors."


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"tensorweld {version('tensorweld')}")
        raise Exit


@cli.callback()
def tensorweld(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Bake LoRAs into model checkpoints. With no command, or only files, open the window."""


@cli.command("open")
def open_window(files: Annotated[list[Path] | None, Argument(metavar="[FILE]...")] = None) -> None:
    """Open the window with these models and LoRAs."""
    from ..window import run

    raise Exit(run(files or []))


@cli.command()
@with_writing_options
def fuse(
    writing: Writing,
    model: ModelPath,
    loras: Annotated[list[str], LORA_OPTION],
    skip_absent: SkipAbsent = False,
    skip_unmatched: SkipUnmatched = False,
    aoa: Annotated[Path | None, Option(metavar="FILE", help=_AOA_HELP)] = None,
) -> None:
    """Bake LoRAs into a model."""
    from ...core.api import plan_job
    from .running import run_plan

    options = writing.library_options()
    options["aoa"] = aoa
    stack = [parse_lora(text) for text in loras]
    skips = {"skip_absent": skip_absent, "skip_unmatched": skip_unmatched}
    run_plan(plan_job(model, stack, writing.output, options, None, **skips), writing)


@cli.command()
@with_writing_options
def convert(writing: Writing, model: ModelPath) -> None:
    """Write a model in another layout, type or container."""
    from ...core.api import plan_job
    from .running import run_plan

    run_plan(plan_job(model, [], writing.output, writing.library_options()), writing)


@cli.command()
@with_writing_options
def remap(
    writing: Writing,
    model: ModelPath,
    aoa: Annotated[Path, Option(metavar="FILE", help=_AOA_HELP)],
    reverse: Annotated[bool, Option("--reverse", help="Undo the program.")] = False,
    like: Annotated[
        Path | None, Option(metavar="MODEL", help="A model whose keys and shapes to imitate.")
    ] = None,
) -> None:
    """Rename, split, join, permute and cast a model's tensors."""
    from ...core.api import plan_job
    from ...core.plan.mapping import read_program
    from .running import run_plan

    options = writing.library_options()
    options["aoa"] = read_program(aoa, reverse=reverse, like=like)
    run_plan(plan_job(model, [], writing.output, options), writing)


@cli.command()
@with_writing_options
def run(
    running: Running,
    recipe: Annotated[
        Path, Argument(metavar="RECIPE", help="A .toml recipe, or a file that Tensorweld wrote.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="In place of the recipe's own output.")
    ] = None,
    search: Annotated[
        list[Path] | None, Option(metavar="FOLDER", help="Look for inputs here too. Repeatable.")
    ] = None,
    allow_changed: Annotated[
        bool, Option("--allow-changed", help="Go on if an input is not the one recorded.")
    ] = False,
) -> None:
    """Repeat a job from its recipe."""
    from ...core.api import job_again, plan_again
    from ...core.plan.recipe import Recipe
    from .running import run_plan, run_tool_job

    job = job_again(recipe, output, running.run_options(), search or (), allow_changed)
    if isinstance(job, Recipe):
        run_plan(plan_again(job), running)
    else:
        run_tool_job(job, running)


@cli.command()
def inspect(
    file: Annotated[Path, Argument(metavar="FILE", help="A model or a LoRA.")],
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
    keys: Annotated[bool, Option("--keys", help="List the tensors too.")] = False,
) -> None:
    """Say what a model or LoRA is, from its header."""
    from ...core.inspection import inspect as describe
    from .summaries import inspection_lines

    inspection = describe(file)
    say(inspection.to_json() if as_json else "\n".join(inspection_lines(inspection, keys=keys)))


for command in (tools.diff, tools.extract, tools.merge):
    cli.command()(command)
cli.add_typer(tools.lora, name="lora")
cli.add_typer(desktop, name="desktop")

COMMANDS = {
    *(group.name for group in cli.registered_groups),
    *(each.name or getattr(each.callback, "__name__", "") for each in cli.registered_commands),
}
