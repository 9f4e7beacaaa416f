"""A plan's slices as a table to export, and the regions that its LoRAs patch."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from ..aoa import Slice, box_text, destinations_of, slice_table, slices_of
from ..geometry import Box
from ..storage.tensors import storage_label
from .patches import Patch
from .plan import Plan

_COLUMNS = (
    *("source", "source_shape", "source_slice"),
    *("destination", "destination_shape", "destination_slice", "operations"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")


class PatchedRegion(NamedTuple):
    """A box of the tensor `key`, which is an output's if `in_output` and else a source's."""

    patch: Patch
    key: str
    box: Box
    in_output: bool


def patched_regions(plan: Plan, patch: Patch, outputs: Iterable[str]) -> Iterator[PatchedRegion]:
    """Where a patch lies in the model, and where that ends up among these outputs."""
    sources = plan.model.checkpoint.tensors
    tensors = {name: plan.tensors[name] for name in outputs}
    for part in slices_of(patch.name, patch.frame, sources):
        yield PatchedRegion(patch, part.source, part.source_box, in_output=False)
        for moved in destinations_of(part.source, tensors, sources, part.source_box):
            yield PatchedRegion(patch, moved.destination, moved.destination_box, in_output=True)


def type_label(plan: Plan, key: str, *, is_output: bool) -> str:
    return plan.label(key) if is_output else storage_label(plan.model.checkpoint.tensors[key])


def operations(plan: Plan, each: Slice) -> tuple[str, ...]:
    """As `Slice.operations`, which knows a quantised output only as the fp32 it is made from."""
    if each.destination not in plan.encodings:
        return each.operations
    steps = each.operations[:-1] if each.casts else each.operations
    written = type_label(plan, each.destination, is_output=True)
    return steps if written == type_label(plan, each.source, is_output=False) else (*steps, written)


def table_csv(plan: Plan) -> bytes:
    """One row a slice, then one for each dropped or added tensor."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    for each in _slices(plan):
        cells = (
            each.source,
            list(each.source_shape),
            box_text(each.source_box, each.source_shape),
            each.destination,
            list(each.destination_shape),
            box_text(each.destination_box, each.destination_shape),
            ", ".join(operations(plan, each)),
        )
        writer.writerow(dict(zip(_COLUMNS, map(_inert, cells), strict=True)))
    writer.writerows({"source": _inert(key), "operations": "dropped"} for key in plan.dropped)
    writer.writerows({"destination": _inert(key), "operations": "added"} for key in _added(plan))
    return text.getvalue().encode()


def table_json(plan: Plan) -> bytes:
    """Slices are `[start, stop]` for each axis."""
    slices = [
        {
            "source": each.source,
            "source_shape": each.source_shape,
            "source_slice": [(span.start, span.stop) for span in each.source_box],
            "destination": each.destination,
            "destination_shape": each.destination_shape,
            "destination_slice": [(span.start, span.stop) for span in each.destination_box],
            "permutation": each.permutation,
            "operations": operations(plan, each),
        }
        for each in _slices(plan)
    ]
    table = {"slices": slices, "dropped": plan.dropped, "added": _added(plan)}
    return msgspec.json.format(msgspec.json.encode(table)) + b"\n"


def _slices(plan: Plan) -> list[Slice]:
    return slice_table(plan.tensors, plan.model.checkpoint.tensors)


def _added(plan: Plan) -> tuple[str, ...]:
    return plan.remap.added if plan.remap else ()


def _inert(cell: object) -> str:
    """A spreadsheet would run a key that starts like a formula."""
    text = str(cell)
    runs = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if runs else text
