"""Where a cluster's rectangles and ribbons go, in pixels."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ....core.aoa import Slice, box_text
from ....core.geometry import Box, Shape, whole_box
from ....core.plan.slice_table import operations, patched_regions, type_label
from .slices import Cluster, SliceMap
from .wording import joined, shape_text, strength_text

MARGIN = 12
_ROW = 52
_GAP = 8
_THINNEST = 4.0
_VECTOR_SCALE = 0.4


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @property
    def middle(self) -> float:
        return self.y + self.height / 2


class Overlay(NamedTuple):
    """A LoRA's patch. `lora` is its position in the stack."""

    rect: Rect
    lora: int
    text: str


class Block(NamedTuple):
    """A tensor. `fate` is "dropped" or "added" if it has no ribbon."""

    key: str
    is_output: bool
    shape: Shape
    caption: str
    rect: Rect
    label: Rect
    fate: str
    overlays: list[Overlay]


class Ribbon(NamedTuple):
    """From the part `start` of a source, whose edge is at `left`, to `end` of an output."""

    slice: Slice
    start: Rect
    end: Rect
    left: float
    right: float
    text: str


class Figure(NamedTuple):
    blocks: list[Block]
    ribbons: list[Ribbon]


def cluster_height(cluster: Cluster) -> int:
    return _ROW * max(len(cluster.sources), len(cluster.outputs)) + 2 * MARGIN


def lay_out(slices: SliceMap, cluster: Cluster, width: float) -> Figure:
    """A cluster has one scale, so its rectangles compare with each other."""
    sides = (
        {key: slices.sources[key] for key in cluster.sources},
        {name: slices.plan.tensors[name] for name in cluster.outputs},
    )
    label_width, column = min(0.28 * width, 300), min(0.09 * width, 110)
    inner = cluster_height(cluster) - 2 * MARGIN
    scale = min(
        min(column / columns, (inner / len(side) - _GAP) / rows)
        for side in sides
        for rows, columns in (_as_matrix(tensor.shape) for tensor in side.values())
    )
    if all(len(tensor.shape) < 2 for side in sides for tensor in side.values()):
        scale *= _VECTOR_SCALE
    blocks: dict[tuple[str, bool], Block] = {}
    for is_output, side in zip((False, True), sides, strict=True):
        for position, (key, tensor) in enumerate(side.items()):
            rows, columns = _as_matrix(tensor.shape)
            across, down = max(_THINNEST, columns * scale), max(_THINNEST, rows * scale)
            middle = MARGIN + (position + 0.5) * inner / len(side)
            x, label_x = MARGIN + label_width + _GAP, float(MARGIN)
            if is_output:
                x, label_x = width - x - across, width - MARGIN - label_width
            blocks[key, is_output] = Block(
                key,
                is_output,
                tensor.shape,
                joined(shape_text(tensor.shape), type_label(slices.plan, key, is_output=is_output)),
                Rect(x, middle - down / 2, across, down),
                Rect(label_x, middle - _ROW / 2, label_width, _ROW),
                "" if sides[not is_output] else "added" if is_output else "dropped",
                [],
            )
    _overlay_patches(slices, cluster, blocks)
    ribbons = [
        _ribbon(
            each,
            ", ".join(operations(slices.plan, each)),
            blocks[each.source, False],
            blocks[name, True],
        )
        for name in cluster.outputs
        for each in slices.slices(name)
    ]
    return Figure(list(blocks.values()), ribbons)


def _overlay_patches(
    slices: SliceMap, cluster: Cluster, blocks: dict[tuple[str, bool], Block]
) -> None:
    patches = {id(p): p for key in cluster.sources for p in slices.patches.get(key, ())}
    for patch in patches.values():
        name = slices.plan.stack[patch.lora][1].adapter.name
        outputs = {each for key in patch.frame.sources for each in slices.outputs_of(key)}
        for region in patched_regions(slices.plan, patch, outputs):
            if block := blocks.get((region.key, region.in_output)):
                where = box_text(region.box, block.shape) or "whole tensor"
                text = f"{name} × {strength_text(patch.strength)}: {patch.name} → {where}"
                rect = _part(block, region.box)
                block.overlays.append(Overlay(rect, slices.stack_position(patch), text))


def _ribbon(each: Slice, steps: str, source: Block, output: Block) -> Ribbon:
    taken = box_text(each.source_box, each.source_shape)
    filled = box_text(each.destination_box, each.destination_shape)
    ranges = f"{taken} → {filled}".strip() if filled else taken
    return Ribbon(
        each,
        _part(source, each.source_box),
        _part(output, each.destination_box),
        source.rect.x + source.rect.width,
        output.rect.x,
        "\n".join(filter(None, (ranges, steps))),
    )


def _as_matrix(shape: Shape) -> tuple[int, int]:
    return max(1, prod(shape[:1])), max(1, prod(shape[1:]))


def _part(block: Block, box: Box) -> Rect:
    """Axis 0 runs down. Across is the first other axis that the box cuts."""
    spans = [
        (span.start / len(whole), len(span) / len(whole))
        for span, whole in zip(box, whole_box(block.shape), strict=True)
    ]
    top, height = spans[0] if spans else (0.0, 1.0)
    left, width = next((span for span in spans[1:] if span[1] < 1), (0.0, 1.0))
    x, y, across, down = block.rect
    return Rect(x + left * across, y + top * down, width * across, height * down)
