"""peft's LoRA on a parameter that stacks a mixture's experts as [experts, rows, columns]."""

from __future__ import annotations

from typing import NamedTuple

from ...geometry import Shape, whole_box
from ..layer import Layer, Tensor
from ..peft_config import written_before
from ..update import Context, Factors
from .kind import Change, Site, disagreeing, wrong_shape
from .tiling import copied


class Expert(NamedTuple):
    """The down factor has each expert's rows together. The up factor takes the experts in turn."""

    up: Tensor
    down: Tensor
    scale: float
    expert: int
    rank: int
    swapped: bool

    @property
    def reads_weight(self) -> bool:
        return False

    def prepare(self, context: Context, shape: Shape) -> Factors:
        experts = self.down.shape[0] // self.rank
        up = copied(self.up.matrix(context)[:, self.expert :: experts])
        down = self.down.matrix(
            context, slice(self.expert * self.rank, (self.expert + 1) * self.rank)
        )
        return Factors(down.T, up.T, self.scale) if self.swapped else Factors(up, down, self.scale)


def fit(layer: Layer, site: Site) -> list[Change]:
    up, down = layer.tensors["lora_up"], layer.tensors["lora_down"]
    experts, matrix = site.shape[0], site.shape[1:]
    rank = down.shape[0] // experts
    if len(up.shape) != 2 or len(down.shape) != 2 or up.shape[1] != down.shape[0]:
        raise disagreeing(layer)
    made_for = (up.shape[0], down.shape[1])
    if down.shape[0] % experts or matrix not in (made_for, made_for[::-1]):
        raise wrong_shape(made_for, site.shape)
    # Until 0.19, peft took every such parameter for a transposed one.
    transposed = site.transposed or written_before(layer.config, 19)
    swapped = transposed if matrix[0] == matrix[1] else matrix != made_for
    return [
        Change(
            Expert(up, down, layer.scale(rank), expert, rank, swapped),
            box=(range(expert, expert + 1), *whole_box(matrix)),
            shape=matrix,
        )
        for expert in range(experts)
    ]
