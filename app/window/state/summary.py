"""A job's figures and summary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....core.engine.report import Report
from ....core.errors import RefusalError
from ....core.plan.tool_jobs import Compare
from ....core.units import counted, format_size
from .jobs import Job
from .outputs import split_name
from .status import outcome_message
from .wording import (
    Message,
    duration_text,
    in_window_terms,
    joined,
    percent_text,
    shape_text,
    strength_text,
)

if TYPE_CHECKING:
    from ....core.tools import Comparison, ToolReport

EFFORT = ("Written", "Time", "Speed", "Peak buffers")
_NAMED = 5

Rows = list[tuple[str, str, str]]


def job_title(job: Job) -> str:
    if isinstance(job.recipe, Compare):
        return f"{job.recipe.first.name} against {job.recipe.second.name}"
    return split_name(job.output)[0] if job.output else ""


def job_state(job: Job) -> Message:
    if job.outcome is None:
        share = job.progress.fraction if job.progress else 0
        return Message("muted", f"{share:.0%}" if job.has_started else "Waiting")
    if job.has_succeeded:
        return Message("good", "Done")
    is_refused = isinstance(job.outcome, RefusalError)
    return Message("error", "Failed") if is_refused else Message("warning", "Cancelled")


def job_figures(job: Job) -> dict[str, str]:
    report, progress = job.outcome, job.progress
    if report is None and progress:
        return _effort(progress.done, progress.seconds, progress.memory.peak)
    if report is None or isinstance(report, Exception):
        return dict.fromkeys(EFFORT if report is None and job.has_started else (), "–")
    if isinstance(report, Report):
        figures = _effort(
            report.size, report.seconds or 0, report.memory.peak if report.memory else {}
        )
        if found := report.fidelity:
            figures |= {"Update kept": f"{found.kept:.1%}", "Noise": f"{found.noise:.2f}×"}
        return figures
    from ....core.tools import Comparison

    time = {"Time": duration_text(report.seconds or 0)}
    if isinstance(report, Comparison):
        return {"Differing": f"{len(report.changed):,}", "By": percent_text(report.error)} | time
    shares = {"Captured": report.share, "Error": report.error}
    measured = {name: percent_text(each) for name, each in shares.items() if each is not None}
    return {"Written": format_size(report.size)} | time | measured


def job_messages(job: Job) -> list[Message]:
    if (report := job.outcome) is None:
        return [] if job.has_started else [Message("muted", "Waiting for the jobs before it.")]
    if isinstance(report, Exception):
        return [outcome_message(job)]
    if isinstance(report, Report):
        return _fuse_messages(report)
    from ....core.tools import Comparison

    return _compare_messages(report) if isinstance(report, Comparison) else _tool_messages(report)


def job_table(job: Job) -> tuple[tuple[str, str, str], Rows]:
    """Headings and rows, the worst first."""
    if (report := job.outcome) is None or isinstance(report, Exception):
        return ("", "", ""), []
    if isinstance(report, Report):
        return ("Tensor", "Kept", "Noise"), _fidelity_rows(report)
    from ....core.tools import Comparison

    if isinstance(report, Comparison):
        found = [(key, report.tensors[key]) for key in report.changed]
        rows = [
            (
                key,
                "NaN or ∞" if each.not_finite else percent_text(each.error),
                f"{each.largest:.2g}",
            )
            for key, each in sorted(found, key=lambda e: (-e[1].not_finite, -e[1].error))
        ]
        return ("Tensor", "Error", "Largest"), rows
    layers = sorted(report.layers, key=lambda layer: layer.share or 0)
    return ("Layer", "Rank", "Captured"), [
        (each.name, str(each.rank or "–"), "–" if each.share is None else f"{each.share:.1%}")
        for each in layers
    ]


def _tool_messages(report: ToolReport) -> list[Message]:
    heading = f"Wrote {counted(len(report.layers), 'layer')} with {report.dialect} names"
    return [
        Message("good", heading, str(report.output)),
        *_listing("Left out", report.left_out),
        *(Message("warning", in_window_terms(note)) for note in report.notes),
    ]


def _compare_messages(found: Comparison) -> list[Message]:
    text = f"{len(found.changed):,} of the {counted(len(found.tensors), 'tensor')} in both differ."
    shapes = [f"{k}: {shape_text(a)} and {shape_text(b)}" for k, (a, b) in found.shapes.items()]
    return [
        Message("good", "The models are the same.") if found.same else Message("muted", text),
        *_listing("NaN or infinity in", [k for k in found.changed if found.tensors[k].not_finite]),
        *_listing(f"Only {found.first} has", found.only_in_first),
        *_listing(f"Only {found.second} has", found.only_in_second),
        *_listing("Shapes differ in", shapes),
    ]


def _listing(fate: str, keys: Sequence[str]) -> list[Message]:
    if not keys:
        return []
    lines = list(keys[:_NAMED])
    if len(keys) > _NAMED:
        lines.append(f"and {len(keys) - _NAMED:,} more, listed in the report")
    return [Message("warning", f"{fate} {counted(len(keys), 'tensor')}", "\n".join(lines))]


def _fuse_messages(report: Report) -> list[Message]:
    lines = [
        joined(
            f"{lora.name} at {strength_text(lora.strength)} changed "
            + counted(lora.tensors_changed, "tensor"),
            f"{counted(len(lora.left_out), 'layer')} left out" if lora.left_out else None,
        )
        for lora in report.loras
    ]
    heading = f"Wrote {counted(report.tensors, 'tensor')} on {str(report.device).upper()}"
    messages = [Message("good", heading, "\n".join(lines))]
    messages += _listing("Dropped", report.dropped) + _listing("Added", report.added)
    return messages + [Message("warning", in_window_terms(note)) for note in report.notes]


def _fidelity_rows(report: Report) -> Rows:
    tensors = sorted((report.fidelity_by_tensor or {}).items(), key=lambda item: -item[1].noise)
    return [(key, f"{each.kept:.1%}", f"{each.noise:.2f}×") for key, each in tensors]


def _effort(size: int, seconds: float, peak: dict[str, int]) -> dict[str, str]:
    speed = f"{format_size(size / max(seconds, 1e-3))}/s"
    texts = format_size(size), duration_text(seconds), speed, format_size(sum(peak.values()))
    return dict(zip(EFFORT, texts, strict=True))
