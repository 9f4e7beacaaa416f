"""Reports and inspections as lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from textwrap import shorten
from typing import TYPE_CHECKING

from ...core.units import counted, format_size

if TYPE_CHECKING:
    from ...core import Report
    from ...core.inspection import Inspection

_LISTED = 20


def report_lines(report: Report) -> Iterator[str]:
    size = f"{counted(report.tensors, 'tensor')}, {format_size(report.size)}"
    if report.seconds is None:
        yield f"Would write {report.output} ({size})"
    else:
        speed = f"{format_size(report.size / report.seconds)}/s on {report.device}"
        yield f"Wrote {report.output} ({size}) in {report.seconds:.1f} s, {speed}"
    for lora in report.loras:
        layers = f"{lora.layers_applied:,}/{lora.layers:,} layers"
        changed = counted(lora.tensors_changed, "tensor")
        yield f"  {lora.name} at {lora.strength:g}: {layers}, changes {changed}"
        yield from _listed("left out", lora.left_out, "    ")
    if report.fidelity:
        kept, noise = report.fidelity.kept, report.fidelity.noise
        yield f"  Update kept: {kept:.1%}; rounding noise: {noise:.2f} × the update"
    yield from _listed("Dropped", report.dropped, "  ")
    yield from _listed("Added, with no source", report.added, "  ")
    yield from (f"  Note: {note}" for note in report.notes)


def _listed(title: str, names: Sequence[str], indent: str) -> Iterator[str]:
    if names:
        yield f"{indent}{title} ({len(names):,}):"
        yield from (f"{indent}  {name}" for name in names[:_LISTED])
    if len(names) > _LISTED:
        yield f"{indent}  and {len(names) - _LISTED:,} more; --report lists them all"


def inspection_lines(found: Inspection, *, keys: bool) -> Iterator[str]:
    rows = {
        "Type": found.type,
        "Family": found.family or "unknown",
        "Layout": found.layout,
        "Dialect": found.dialect,
        "Kind": ", ".join(found.kinds),
        "Rank": ", ".join(map(str, found.ranks)),
        "Layers": f"{found.layers:,}" if found.layers else None,
        "Components": ", ".join(found.components),
        "Tensors": ", ".join(f"{count:,} {dtype}" for dtype, count in found.dtypes.items()),
        "Parameters": f"{found.parameters:,}",
        "Size": format_size(found.size),
        "Trigger words": ", ".join(found.trigger_words),
        **found.training,
    }
    yield found.name
    yield from (f"  {label:<15}{shorten(text, 200)}" for label, text in rows.items() if text)
    if found.metadata and found.type == "model":
        yield "  Metadata"
        yield from (
            f"    {key}: {shorten(text[:999], 100)}" for key, text in found.metadata.items()
        )
    if keys:
        yield from (
            f"{key}  {list(each.shape)}  {each.dtype}" for key, each in found.tensors.items()
        )
