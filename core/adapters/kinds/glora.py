"""GLoRA: a LoRA, plus the weight times a low-rank map of its input channels."""

from __future__ import annotations

from dataclasses import dataclass
from math import sqrt

from ...geometry import Shape
from ..layer import Layer, Tensor, as_matrix
from ..update import Array, Context
from .kind import Change, Kind, OnWeight, Site, Size, box_for, disagreeing, forms
from .lora import LowRank
from .tiling import WholeRows, everything, joined


@dataclass(frozen=True, slots=True)
class Generalised(OnWeight):
    """scale·(W·into·back + the plain part)."""

    into: Tensor
    back: Tensor
    plain: LowRank

    def prepare(self, context: Context, shape: Shape) -> WholeRows:
        plain = self.plain.prepare(context, shape)
        into, back = self.into.matrix(context) * plain.scale, self.back.matrix(context)
        channels, width = len(into), as_matrix(shape)[1]
        kernel = width // channels
        # Each kernel position is mapped by itself, so `back` is spread to one copy per position.
        spread = context.empty((kernel, len(back), channels, kernel))
        spread[...] = 0
        for position in range(kernel):
            spread[position, :, :, position] = back
        down = joined(context, [spread.reshape(-1, width), plain.down])

        def compute(context: Context, rows: slice) -> Array:
            weight = context.weight(rows, everything(width))
            by_position = weight.reshape(-1, channels, kernel).swapaxes(1, 2).reshape(-1, channels)
            mapped = context.matmul(by_position, into).reshape(len(weight), -1)
            return context.matmul(joined(context, [mapped, plain.up[rows] * plain.scale], 1), down)

        return WholeRows(width, compute)


def _factors(layer: Layer) -> list[Tensor]:
    """As into, back, up, down. Old files have 1 and 2 the other way round."""
    tensors = [layer.tensors[slot] for slot in ("a1", "a2", "b1", "b2")]
    if any(len(tensor.shape) < 2 for tensor in tensors):
        raise disagreeing(layer)
    for order in (0, 1, 2, 3), (1, 0, 3, 2):
        into, back, up, down = found = [tensors[index] for index in order]
        rank, channels = down.shape[:2]
        fits = (into.matrix_shape, back.matrix_shape, up.matrix_shape[1])
        if fits == ((channels, rank), (rank, channels), rank) and (
            rank <= channels or up.shape[0] != channels
        ):
            return found
    raise disagreeing(layer)


def _size(layer: Layer) -> Size:
    _, _, up, down = _factors(layer)
    return Size(up.shape[0], down.shape[1], down.shape[0])


def _fit(layer: Layer, site: Site) -> list[Change]:
    into, back, up, down = _factors(layer)
    outputs, inputs, rank = _size(layer)
    mid = layer.tensors.get("bm")
    if mid and (mid.shape[:2] != (rank, rank) or down.matrix_shape[1] != inputs):
        raise disagreeing(layer)
    box = box_for((outputs, inputs, *(mid or down).shape[2:]), site)
    # Unlike LyCORIS's other kinds, it saves an alpha that leaves rs_lora's root of the rank out.
    scale = layer.scale(rank) * (sqrt(rank) if layer.trained_with("rs_lora") else 1)
    operation = Generalised(into, back, LowRank(up, down, scale, mid))
    return [Change(operation, box=box, turned=site.transposed)]


def _remark(layer: Layer) -> str | None:
    if layer.trained_with("rs_lora"):
        return "Its GLoRA layers are scaled as in training, with rs_lora. ComfyUI ignores that."
    return None


GLORA = Kind("GLoRA", forms("a1 a2 b1 b2", "| bm"), _fit, _size, _remark)
