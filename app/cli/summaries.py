"""Reports and inspections as lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from textwrap import shorten
from typing import TYPE_CHECKING

from ...core.units import counted, format_size

if TYPE_CHECKING:
    from ...core import Report
    from ...core.inspection import Inspection
    from ...core.tools import Comparison, CurvePoint, ToolReport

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


def tool_lines(report: ToolReport) -> Iterator[str]:
    ranks = sorted({layer.rank for layer in report.layers if layer.rank})
    span = "-".join(map(str, dict.fromkeys(ranks[:1] + ranks[-1:])))
    facts = [report.dialect, counted(len(report.layers), "layer"), span and f"rank {span}"]
    content = ", ".join(filter(None, [*facts, format_size(report.size)]))
    if report.seconds is None:
        yield f"Would write {report.output or 'a LoRA'} (about: {content})"
    else:
        yield f"Wrote {report.output} ({content}) in {report.seconds:.1f} s"
    if report.error:
        yield f"  Share of the change kept: {report.share:.2%}; error: {report.error:.2%}"
        for layer in sorted(report.layers, key=lambda layer: -(layer.error or 0))[:3]:
            if layer.error:
                yield f"    {layer.name}: {layer.share:.2%} at rank {layer.rank}"
    elif report.error is not None:
        yield "  Nothing was lost"
    yield from _listed("Left out", report.left_out, "  ")
    yield from (f"  Note: {note}" for note in report.notes)


def curve_lines(curve: Sequence[CurvePoint]) -> Iterator[str]:
    most = max((point.rank or 0 for point in curve), default=0)
    for point in curve:
        if point.rank is None or point.rank == most or point.rank.bit_count() == 1:
            option = f"--rank {point.rank}" if point.rank else f"--share {point.share:g}"
            yield f"{option:<15}{format_size(point.size):>9}   error {point.error:.2%}"


def comparison_lines(found: Comparison) -> Iterator[str]:
    compared = counted(len(found.tensors), "tensor")
    if found.same:
        yield f"The same: {compared}" + (f", error {found.error:.3g}" if found.error else "")
        return
    yield f"{len(found.changed):,} of {compared} in common differ; error {found.error:.3g}"
    yield from _listed(f"Only in {found.first}", found.only_in_first, "  ")
    yield from _listed(f"Only in {found.second}", found.only_in_second, "  ")
    shapes = [f"{key}: {list(a)} and {list(b)}" for key, (a, b) in found.shapes.items()]
    yield from _listed("Other shapes", shapes, "  ")
    changed = sorted(
        ((key, found.tensors[key]) for key in found.changed),
        key=lambda item: (-item[1].not_finite, -item[1].error),
    )
    lines = [
        f"{key}: error {each.error:.3g}, largest {each.largest:.3g}"
        + (f", {each.not_finite:,} NaN or infinite" if each.not_finite else "")
        for key, each in changed
    ]
    yield from _listed("Other values", lines, "  ")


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
