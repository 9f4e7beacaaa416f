"""Running a job from the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Exit

from ...core.aoa import slice_table
from ...core.engine.executor import execute, rehearse
from ...core.engine.team import launched_team
from ...core.errors import RefusalError
from ...core.plan.plan import Plan
from ...core.plan.tool_documents import input_paths
from ...core.plan.tool_jobs import Compare, ToolJob
from ...core.recipes import baked_in
from ...core.recipes.files import SUFFIX, save_recipe
from ...core.storage import open_checkpoint
from ...core.storage.checkpoint import ADAPTER_CONFIG
from ...core.storage.staging import Destination
from ...core.user_files import replace_file
from .options import AnyJob, Running
from .summaries import comparison_lines, report_lines, tool_lines
from .terminal import progress_bar, say, say_json

if TYPE_CHECKING:
    from ...core import Report
    from ...core.tools import Comparison, ToolReport


def run_plan(plan: Plan, writing: Running) -> None:
    output = plan.destination.path
    _check_side_paths(
        writing, plan.inputs, [output / name for name in ("", *(plan.destination.names or ()))]
    )
    if writing.dry_run:
        report = rehearse(plan)
    else:
        with launched_team() as team, progress_bar() as progress:
            report = execute(plan, progress=None if team.rank else progress, team=team)
        if team.rank:
            return
    if writing.save_recipe:
        save_recipe(plan.recipe, writing.save_recipe)
    if writing.explain:
        say("\n".join(map(str, slice_table(plan.tensors, plan.model.checkpoint.tensors))))
    say("\n".join(report_lines(report)))
    for _, match in plan.stack:
        for earlier in baked_in(plan.model.checkpoint, match.adapter.checkpoint):
            say(f"  Note: {match.adapter.name} was already fused in at {earlier.strength:g}.")
    _save_report(report, writing)


def run_tool_job(job: ToolJob, options: AnyJob, *, as_json: bool = False) -> None:
    from ...core.tools import Comparison, run_tool

    if options.report or options.save_recipe:
        inputs = [
            file for path in input_paths(job) for file in (path, *open_checkpoint(path).paths)
        ]
        output = None if isinstance(job, Compare) else job.output
        _check_side_paths(options, inputs, [output, output / ADAPTER_CONFIG] if output else [])
    with progress_bar() as progress:
        report = run_tool(job, dry_run=options.dry_run, progress=progress)
    if options.save_recipe:
        save_recipe(job, options.save_recipe)
    lines = comparison_lines(report) if isinstance(report, Comparison) else tool_lines(report)
    if as_json:
        say_json(report.to_json())
    else:
        say("\n".join(lines))
    _save_report(report, options)
    if isinstance(report, Comparison) and not report.same:
        raise Exit(1)


def _save_report(report: Report | ToolReport | Comparison, options: AnyJob) -> None:
    if options.report:
        replace_file(options.report, report.to_json())


def _check_side_paths(options: AnyJob, inputs: Sequence[Path], written: Sequence[Path]) -> None:
    outputs = {each.resolve() for each in written}
    for path, kind, suffix in (
        (options.report, "report", ".json"),
        (options.save_recipe, "recipe", SUFFIX),
    ):
        if path:
            Destination(path, 0, inputs, options.force).check()
            if path.suffix.lower() != suffix or path.resolve() in outputs:
                raise RefusalError(f"a {kind} needs a {suffix} name of its own", file=path)
