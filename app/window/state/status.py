"""What the output bar says, and whether the job may start."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....core.aoa import AoaError
from ....core.errors import RefusalError
from ....core.plan.recipe import Recipe
from ....core.storage.staging import OutputExistsError
from ....core.units import counted, format_size
from .cards import describe_lora
from .jobs import Job
from .model_edits import edits_components
from .preview import Preview, lora_refusal
from .session import Session
from .wording import (
    Action,
    Message,
    duration_text,
    fidelity_text,
    in_window_terms,
    joined,
    refusal_message,
)

_FAITHFUL = 0.05
_RENAME = Action("Use a new name", {"output": None})


@dataclass(frozen=True, slots=True)
class Status:
    """`verb` is on the main button. It writes over an earlier output only if `replaces`."""

    message: Message
    can_start: bool = False
    verb: str = "Fuse"
    replaces: bool = False


def describe_status(session: Session) -> Status:
    status = _readiness(session)
    queue, recipe = session.queue, session.recipe
    if queue.running:
        message = queue_message(session)
        if not status.can_start:
            problem = status.message.text if status.message.tone == "error" else ""
            return Status(replace(message, detail=problem.partition("\n")[0]))
        if recipe.output not in queue.outputs and not status.replaces:
            return Status(message, can_start=True, verb="Queue")
        is_queued = any(job.made_from == recipe for job in queue.batch)
        return Status(replace(message, actions=() if is_queued else (_RENAME,)))
    if queue.batch and queue.batch[-1].made_from == recipe:
        last = queue.batch[-1]
        if not status.can_start or (last.has_succeeded and last.output == recipe.output):
            status = Status(status.message, verb=_verb(recipe))
        return replace(status, message=batch_message(queue.batch))
    return status


def queue_message(session: Session) -> Message:
    job, batch = session.queue.running, session.queue.batch
    assert job
    place = f"Job {batch.index(job) + 1} of {len(batch)}" if len(batch) > 1 else None
    return Message("muted", joined(place, progress_message(job).text))


def batch_message(jobs: list[Job]) -> Message:
    if len(jobs) == 1:
        return outcome_message(jobs[0])
    done = sum(job.has_succeeded for job in jobs)
    failed = sum(isinstance(job.outcome, RefusalError) for job in jobs)
    cancelled = len(jobs) - done - failed
    text = joined(
        f"{done} of {len(jobs)} jobs done",
        f"{failed} failed" if failed else None,
        f"{cancelled} cancelled" if cancelled else None,
    )
    return Message("error" if failed else "warning" if cancelled else "good", text)


def outcome_message(job: Job) -> Message:
    if job.has_succeeded:
        return Message("good", f"Wrote {job.output}" if job.output else "Compared the two models.")
    if isinstance(job.outcome, RefusalError):
        message = refusal_message(job.outcome)
        return replace(message, text=f"Failed, and nothing was written. {message.text}")
    return Message("warning", "Cancelled. Nothing was written.")


def program_messages(preview: Preview) -> list[Message]:
    """What to say under the AOA editor."""
    if refusal := preview.mapping_refusal:
        message = refusal_message(refusal, named=False)
        if isinstance(refusal, AoaError):
            text = f"Line {refusal.line}, column {refusal.column}: {refusal.problem}"
            return [replace(message, text=text)]
        return [message]
    remap = preview.slices.plan.remap if preview.slices else None
    if remap and remap.idle_lines:
        lines = ", ".join(map(str, remap.idle_lines[:12]))
        if len(remap.idle_lines) > 12:
            lines += "…"
        return [Message("warning", f"No tensor matches line {lines}")]
    return []


def _verb(recipe: Recipe) -> str:
    changes = recipe.layout or recipe.aoa or recipe.dtype != "keep" or recipe.max_shard_size
    changes = changes or recipe.sharding or recipe.metadata or edits_components(recipe)
    if recipe.merge:
        return "Merge"
    return "Convert" if changes and not any(each.enabled for each in recipe.loras) else "Fuse"


def _readiness(session: Session) -> Status:
    recipe, preview, verb = session.recipe, session.preview, _verb(session.recipe)
    if session.opener.arriving:
        return Status(Message("muted", "Reading…"), verb=verb)
    if recipe.model is None and not recipe.loras:
        return Status(Message("muted", "Drop a model and its LoRAs."))
    if recipe.model is None:
        return Status(Message("muted", "Add the model that these LoRAs were made for."))
    enabled = [entry for entry in recipe.loras if entry.enabled]
    for entry in enabled:
        if lora_refusal(entry, session.inputs):
            title = describe_lora(entry, session.inputs.loras[entry.path]).title
            return Status(Message("error", f"{title} cannot be fused as it is. See its card."))
    if not enabled and verb == "Fuse":
        return Status(Message("muted", "Add a LoRA, or choose another type or layout."))
    if preview.recipe.model != recipe.model:
        return Status(Message("muted", "Planning…"), verb=verb)
    refusal = preview.refusal
    if isinstance(refusal, OutputExistsError) and preview.recipe.output == recipe.output:
        message = Message("warning", "The output already exists.", actions=(_RENAME,))
        return Status(message, can_start=True, verb="Replace", replaces=True)
    if isinstance(refusal, AoaError):
        text = f"Line {refusal.line} of the mapping program has an error."
        return Status(Message("error", text), verb=verb)
    if refusal:
        return Status(refusal_message(refusal), verb=verb)
    if preview.plan is None:
        return Status(Message("muted", "Planning…"), verb=verb)

    plan, forecast = preview.plan, session.forecasts.by_dtype.get(recipe.dtype)
    subject = "merging changes" if recipe.merge else "LoRAs change"
    text = joined(
        f"Writes {format_size(plan.size)}",
        f"{subject} {preview.changed:,} of {counted(len(plan.tensors), 'tensor')}"
        if enabled or recipe.merge
        else counted(len(plan.tensors), "tensor"),
        f"{len(plan.dropped):,} dropped" if plan.dropped else None,
        forecast and f"predicted: {fidelity_text(forecast)}",
    )
    is_risky = plan.dropped or (forecast and abs(forecast.kept - 1) > _FAITHFUL)
    notes = in_window_terms("\n".join(plan.notes))
    message = Message("warning" if is_risky else "muted", text, notes)
    return Status(message, can_start=True, verb=verb)


def progress_message(job: Job) -> Message:
    progress = job.progress
    if job.cancel.is_set():
        return Message("muted", "Cancelling…")
    if progress is None or progress.seconds_left is None:
        return Message("muted", "Starting…")
    if progress.done == progress.total:
        return Message("muted", "Flushing to disk…")
    text = joined(
        f"{format_size(progress.done)} of {format_size(progress.total)}",
        f"{format_size(job.samples[-1].speed)}/s",
        f"{duration_text(progress.seconds_left)} left",
    )
    return Message("muted", text)
