"""Whole tensors that are added to a weight, a bias or a norm."""

from __future__ import annotations

from dataclasses import dataclass

from ...geometry import Shape
from ..layer import Layer, Tensor
from ..update import Array, Context, Operation
from .kind import (
    Change,
    Direct,
    Kind,
    Site,
    Size,
    box_for,
    disagreeing,
    forms,
    squeezed,
    wrong_shape,
)

_PARAMETERS = {
    "diff": "weight",
    "w_norm": "weight",
    "diff_b": "bias",
    "b_norm": "bias",
    "diff_m": "modulation",
}


@dataclass(frozen=True, slots=True)
class Difference(Direct):
    tensor: Tensor
    scale: float = 1.0

    def prepare(self, context: Context, shape: Shape) -> Difference:
        return self

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        out = self.tensor.matrix(context, rows)[:, columns]
        if self.scale != 1:
            out *= self.scale
        return out


def whole_change(operation: Operation, tensor: Tensor, site: Site, parameter: str) -> Change:
    """The change of an operation whose tensor is laid out as the parameter is stored."""
    shape = site.shape_of(parameter)
    if squeezed(tensor.shape) == squeezed(shape):
        return Change(operation, parameter, shape=tensor.shape)
    # A difference from a wider model has lost that model's weights for the extra inputs.
    too_wide = isinstance(operation, Difference) and tensor.shape[1:2] > shape[1:2]
    if parameter != "weight" or site.transposed or too_wide:
        raise wrong_shape(tensor.shape, shape)
    return Change(operation, box=box_for(tensor.shape, site), shape=tensor.shape)


def _fit(layer: Layer, site: Site) -> list[Change]:
    return [
        whole_change(Difference(tensor), tensor, site, parameter)
        for slot, parameter in _PARAMETERS.items()
        if (tensor := layer.tensors.get(slot))
    ]


def _size(layer: Layer) -> Size:
    tensor = layer.tensors.get("diff")
    return Size(*tensor.shape[:2]) if tensor else Size()


def _fit_lora_bias(layer: Layer, site: Site) -> list[Change]:
    bias, up = layer.tensors["lora_bias"], layer.tensors.get("lora_up")
    if up is None:
        raise disagreeing(layer)
    return [whole_change(Difference(bias, layer.scale(up.shape[1])), bias, site, "bias")]


DIFFERENCE = Kind(
    "difference", forms("| diff | w_norm", "| diff_b | b_norm", "| diff_m"), _fit, _size
)
LORA_BIAS = Kind("LoRA", forms("lora_bias"), _fit_lora_bias)
