"""Running a plan from the terminal."""

from __future__ import annotations

from pathlib import Path

from ...core.aoa import slice_table
from ...core.engine.executor import execute, rehearse
from ...core.engine.team import launched_team
from ...core.errors import RefusalError, refusing_os_errors
from ...core.plan.plan import Plan
from ...core.recipes.files import check_name, save_recipe
from ...core.storage.staging import refuse_overwriting
from .options import Running
from .summaries import report_lines
from .terminal import progress_bar, say


def run_plan(plan: Plan, writing: Running) -> None:
    if writing.report:
        _check_report_path(writing.report, plan)
    if writing.save_recipe:
        _check_recipe_path(writing.save_recipe, plan)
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
    if writing.report:
        with refusing_os_errors(writing.report, "write the report"):
            writing.report.parent.mkdir(parents=True, exist_ok=True)
            writing.report.write_bytes(report.to_json())


def _check_recipe_path(path: Path, plan: Plan) -> None:
    check_name(path)
    refuse_overwriting(path, plan.inputs)
    if path.exists() and not plan.recipe.force:
        remedy = "Choose another name, or use --force to replace it."
        raise RefusalError("this already exists", file=path, remedy=remedy)


def _check_report_path(path: Path, plan: Plan) -> None:
    refuse_overwriting(path, plan.inputs)
    output = plan.destination.path
    written = {(output / name).resolve() for name in ("", *(plan.destination.names or ()))}
    if path.suffix.lower() != ".json" or path.resolve() in written:
        raise RefusalError("a report needs a .json name of its own", file=path)
