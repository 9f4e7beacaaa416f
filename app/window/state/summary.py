"""A job's figures and summary."""

from __future__ import annotations

from ....core.engine.report import Report
from ....core.units import counted, format_size
from .jobs import Job
from .status import outcome_message
from .wording import Message, duration_text, joined, strength_text

FIGURES: tuple[str, ...] = ("Written", "Time", "Speed", "Peak buffers", "Update kept", "Noise")
_NAMED = 5


def job_figures(job: Job) -> dict[str, str]:
    texts: list[str] = []
    if isinstance(report := job.outcome, Report):
        peak = report.memory.peak if report.memory else {}
        texts += _effort(report.size, report.seconds or 0, peak)
        if report.fidelity:
            texts += [f"{report.fidelity.kept:.1%}", f"{report.fidelity.noise:.2f}×"]
    elif job.progress and job.outcome is None:
        texts += _effort(job.progress.done, job.progress.seconds, job.progress.memory.peak)
    return dict.fromkeys(FIGURES, "–") | dict(zip(FIGURES, texts, strict=False))


def job_messages(job: Job) -> list[Message]:
    if job.outcome is None:
        return []
    if not isinstance(report := job.outcome, Report):
        return [outcome_message(job)]
    lines = [
        joined(
            f"{lora.name} at {strength_text(lora.strength)} changed "
            + counted(lora.tensors_changed, "tensor"),
            f"{counted(len(lora.left_out), 'layer')} left out" if lora.left_out else None,
        )
        for lora in report.loras
    ]
    heading = f"Wrote {counted(report.tensors, 'tensor')}, using {report.device}"
    messages = [Message("good", heading, "\n".join(lines))]
    for fate, keys in (("Dropped", report.dropped), ("Added", report.added)):
        if keys:
            more = f"\nand {len(keys) - _NAMED:,} more, listed in the report" * (len(keys) > _NAMED)
            title = f"{fate} {counted(len(keys), 'tensor')}"
            messages.append(Message("warning", title, "\n".join(keys[:_NAMED]) + more))
    return messages + [Message("warning", note) for note in report.notes]


def fidelity_rows(report: Report) -> list[tuple[str, str, str]]:
    """Key, kept and noise, the noisiest first."""
    tensors = sorted((report.fidelity_by_tensor or {}).items(), key=lambda item: -item[1].noise)
    return [(key, f"{each.kept:.1%}", f"{each.noise:.2f}×") for key, each in tensors]


def _effort(size: int, seconds: float, peak: dict[str, int]) -> list[str]:
    speed = f"{format_size(size / max(seconds, 1e-3))}/s"
    return [format_size(size), duration_text(seconds), speed, format_size(sum(peak.values()))]
