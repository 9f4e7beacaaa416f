"""Running a job of any tool, such as one read from a recipe."""

from __future__ import annotations

from typing import Unpack

from ..plan.tool_jobs import Combine, Compare, ConvertLora, Extract, Resize, ToolJob
from .combining import combine
from .comparing import compare
from .converting import convert_lora
from .extraction import extract
from .lanes import Running
from .reports import Comparison, ToolReport
from .resizing import resize


def run_tool(
    job: ToolJob, *, dry_run: bool = False, **running: Unpack[Running]
) -> ToolReport | Comparison:
    match job:
        case Extract():
            return extract(job, dry_run=dry_run, **running)
        case Combine():
            return combine(job, dry_run=dry_run, **running)
        case Resize():
            return resize(job, dry_run=dry_run, **running)
        case ConvertLora():
            return convert_lora(job, dry_run=dry_run, **running)
        case Compare():
            return compare(job, **running)
