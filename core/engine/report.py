"""What a job did, or in a dry run would do."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ..plan.plan import Plan
from ..units import counted
from .ledger import MemoryUse
from .rounding import Tally

if TYPE_CHECKING:
    from .workers import Monitor


@dataclass(frozen=True, slots=True)
class LoraReport:
    name: str
    strength: float
    layers: int
    layers_applied: int
    tensors_changed: int
    left_out: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Fidelity:
    """`kept` is ⟨out − base, Δ⟩ ÷ ⟨Δ, Δ⟩ and `noise` is ‖out − (base + Δ)‖ ÷ ‖Δ‖."""

    kept: float
    noise: float

    @staticmethod
    def of(tallies: Iterable[Tally]) -> Fidelity | None:
        total = reduce(Tally.plus, tallies, Tally())
        return Fidelity(total.kept, total.noise) if total.update_squared else None


@dataclass(frozen=True, slots=True)
class Report:
    """The fields from `device` on are measured, so a dry run leaves them empty."""

    model: str
    output: Path | None
    size: int
    tensors: int
    tensors_changed: int
    loras: tuple[LoraReport, ...]
    dropped: tuple[str, ...]
    added: tuple[str, ...]
    notes: tuple[str, ...]
    device: str | None = None
    seconds: float | None = None
    fidelity: Fidelity | None = None
    fidelity_by_tensor: dict[str, Fidelity] | None = None
    clipped: dict[str, int] | None = None
    memory: MemoryUse | None = None

    def to_json(self) -> bytes:
        return report_json(self)


def report_json(report: object) -> bytes:
    """Files appear by name alone, so a report can be shared."""
    fields = msgspec.to_builtins(report, enc_hook=lambda path: path.name)
    # A file's name need not be valid UTF-8, and a figure need not be finite.
    text = json.dumps(fields, ensure_ascii=False).encode(errors="replace")
    return msgspec.json.format(msgspec.json.encode(json.loads(text))) + b"\n"


def describe(plan: Plan) -> Report:
    """The report of a dry run."""
    loras = tuple(
        LoraReport(
            name=match.adapter.name,
            strength=entry.strength,
            layers=match.layer_count,
            layers_applied=match.placed_count,
            tensors_changed=len(plan.changed_by(index)),
            left_out=tuple(each.name for each in match.unplaced),
        )
        for index, (entry, match) in enumerate(plan.stack)
    )
    return Report(
        model=plan.model.checkpoint.name,
        output=plan.recipe.output.absolute() if plan.recipe.output else None,
        size=plan.size,
        tensors=len(plan.tensors),
        tensors_changed=len(plan.changed_by()),
        loras=loras,
        dropped=plan.dropped,
        added=tuple(plan.remap.added) if plan.remap else (),
        notes=plan.notes,
    )


def make_report(plan: Plan, monitor: Monitor, device: str) -> Report:
    tallies = dict(sorted(monitor.tallies.items()))
    patched = {key: tally for key, tally in tallies.items() if tally.update_squared}
    clipped = {key: tally.clipped for key, tally in tallies.items() if tally.clipped}
    notes = [*plan.notes, *monitor.notes]
    if clipped:
        values, tensors = counted(sum(clipped.values()), "value"), counted(len(clipped), "tensor")
        notes.append(
            f"{values} in {tensors}, such as {next(iter(clipped))}, lay beyond the output type's "
            "range and became its largest value."
        )
    return replace(
        describe(plan),
        notes=tuple(notes),
        device=device,
        seconds=monitor.seconds,
        fidelity=Fidelity.of(patched.values()),
        fidelity_by_tensor={key: Fidelity(t.kept, t.noise) for key, t in patched.items()},
        clipped=clipped,
        memory=monitor.ledger.use(),
    )
