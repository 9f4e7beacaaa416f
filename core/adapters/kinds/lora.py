"""LoRA: the product of two factors, on linear, convolution and embedding layers."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from ...geometry import Shape, whole_box
from ..layer import Layer, Tensor
from ..update import Context, Factors
from . import experts
from .kind import (
    Change,
    Kind,
    Site,
    Size,
    box_for,
    check_made_for,
    disagreeing,
    forms,
    wrong_shape,
)
from .tucker import through_core


class LowRank(NamedTuple):
    """scale·up·down, from all of each factor or some of its rows. `swapped` gives the transpose."""

    up: Tensor
    down: Tensor
    scale: float
    mid: Tensor | None = None
    swapped: bool = False
    up_rows: slice | None = None
    down_rows: slice | None = None

    @property
    def rank(self) -> int:
        return self.up.stored.shape[1]

    @property
    def reads_weight(self) -> bool:
        return False

    def prepare(self, context: Context, shape: Shape) -> Factors:
        up = self.up.matrix(context, self.up_rows)
        down = self.down.matrix(context, self.down_rows)
        if self.mid:
            down = through_core(context, self.mid, down)
        return Factors(down.T, up.T, self.scale) if self.swapped else Factors(up, down, self.scale)


def _size(layer: Layer) -> Size:
    up, down = layer.tensors["lora_up"].shape, layer.tensors["lora_down"].shape
    return Size(up[0], down[1], up[1]) if len(up) > 1 and len(down) > 1 else Size()


def _fit(layer: Layer, site: Site) -> list[Change]:
    if layer.is_parameter and len(site.shape) == 3:
        return experts.fit(layer, site)
    up, down = layer.tensors["lora_up"], layer.tensors["lora_down"]
    mid = layer.tensors.get("lora_mid")
    outputs, inputs, rank = _size(layer)
    if not rank or up.size != outputs * rank:
        raise disagreeing(layer)
    if mid and (mid.shape[:2] != (rank, down.shape[0]) or down.matrix_shape[1] != inputs):
        raise disagreeing(layer)
    made_for = (outputs, inputs, *(mid or down).shape[2:])
    operation = LowRank(up, down, layer.scale(rank), mid, site.transposed)
    if not mid and down.shape[0] != rank:
        check_made_for(made_for, site.shape)
        return _stacked_parts(layer, site, operation)
    return [Change(operation, box=box_for(made_for, site))]


def _stacked_parts(layer: Layer, site: Site, whole: LowRank) -> list[Change]:
    """Each part of a fused weight has its own rows of both factors."""
    rank, parts = whole.rank, site.parts
    if len(parts) * rank != whole.down.shape[0]:
        raise disagreeing(layer)
    return [
        Change(
            whole._replace(
                up_rows=slice(end - rows, end), down_rows=slice(index * rank, (index + 1) * rank)
            ),
            box=(range(end - rows, end), *whole_box(site.shape[1:])),
        )
        for index, (rows, end) in enumerate(zip(parts, accumulate(parts), strict=True))
    ]


def _embedding_size(layer: Layer) -> Size:
    up, down = layer.tensors["lora_embedding_B"].shape, layer.tensors["lora_embedding_A"].shape
    return Size(down[1], up[0], up[1]) if len(up) == len(down) == 2 and up[1] == down[0] else Size()


def _fit_embedding(layer: Layer, site: Site) -> list[Change]:
    tokens, width, rank = _embedding_size(layer)
    if not rank:
        raise disagreeing(layer)
    if (tokens, width) != site.shape:
        raise wrong_shape((tokens, width), site.shape)
    up, down = layer.tensors["lora_embedding_B"], layer.tensors["lora_embedding_A"]
    return [Change(LowRank(up, down, layer.scale(rank), swapped=True))]


LORA = Kind("LoRA", forms("lora_up lora_down", "| lora_mid", "| reshape_weight"), _fit, _size)
EMBEDDING = Kind(
    "LoRA", forms("lora_embedding_A lora_embedding_B"), _fit_embedding, _embedding_size
)
