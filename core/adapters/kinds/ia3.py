"""IA3: one factor for each output or each input channel."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ...geometry import Shape
from ..layer import Layer, Tensor, as_matrix
from ..peft_config import lists_module
from ..update import Array, Context
from .kind import (
    Change,
    Kind,
    MisfitError,
    OnWeight,
    Site,
    UnusableError,
    forms,
    logical_shape,
    not_in_comfyui,
    squeezed,
)


class _Gains(NamedTuple):
    gains: Array
    by_row: bool

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        out = context.weight(rows, columns)
        out *= self.gains[rows, None] if self.by_row else self.gains[columns]
        return out


@dataclass(frozen=True, slots=True)
class Scaling(OnWeight):
    """`neutral` is the value in `vector` that changes nothing."""

    vector: Tensor
    neutral: float
    by_row: bool

    def prepare(self, context: Context, shape: Shape) -> _Gains:
        gains = self.vector.load(context).reshape(-1, 1) - self.neutral
        spread = context.empty(
            (len(gains), 1 if self.by_row else as_matrix(shape)[1] // len(gains))
        )
        spread[...] = gains
        return _Gains(spread.reshape(-1), self.by_row)


def _scaling(vector: Tensor, neutral: float, on_input: bool, site: Site) -> Change:
    shape, axis = logical_shape(site), int(on_input)
    if len(shape) <= axis or squeezed(vector.shape) != squeezed(shape[axis : axis + 1]):
        side = "inputs" if on_input else "outputs"
        raise MisfitError(f"it scales {vector.size} {side}, and this weight is {list(shape)}")
    return Change(Scaling(vector, neutral, by_row=on_input == site.transposed))


def _fit_lycoris(layer: Layer, site: Site) -> list[Change]:
    return [_scaling(layer.tensors["ia3_weight"], 0.0, bool(layer.numbers["on_input"]), site)]


def _fit_peft(layer: Layer, site: Site) -> list[Change]:
    vector = layer.tensors["ia3_l"]
    if len(vector.shape) == 2:
        on_input = vector.shape[1] > 1
    elif "feedforward_modules" in layer.config:  # a convolution's vector looks the same either way
        on_input = lists_module(layer.config["feedforward_modules"], layer.name)
    else:
        raise UnusableError("without its configuration, it may scale either inputs or outputs")
    changes = [_scaling(vector, 1.0, on_input, site)]
    with suppress(MisfitError):
        if not on_input and site.shape_of("bias") == (vector.size,):
            changes.append(Change(Scaling(vector, 1.0, by_row=True), "bias"))
    return changes


LYCORIS = Kind("IA3", forms("ia3_weight on_input"), _fit_lycoris, remark=not_in_comfyui)
PEFT = Kind("IA3", forms("ia3_l"), _fit_peft, remark=not_in_comfyui)
