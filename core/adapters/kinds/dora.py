"""DoRA: another kind's update, then each row or input channel scaled to a trained length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...geometry import Shape
from ..layer import Layer, Tensor, as_matrix
from ..update import Array, Context, Operation, Update
from .kind import Change, MisfitError, OnWeight, Site, UnusableError, logical_shape, squeezed
from .tiling import WholeRows, bands, everything

SLOTS = frozenset({"dora_scale", "magnitude"})
_LYCORIS_EPSILON = 2.0**-23
"""float32's: the magnitudes are trained in it, whatever type they are saved in."""


class _ScaledColumns(NamedTuple):
    inner: Update
    factors: Array

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        weight, out = _weight_and_sum(context, self.inner, rows, columns)
        out *= self.factors[columns]
        out -= weight
        return out


@dataclass(frozen=True, slots=True)
class Decomposed(OnWeight):
    """`part` is the magnitudes that belong to this frame."""

    inner: Operation
    magnitude: Tensor
    part: slice
    by_row: bool
    epsilon: float

    def prepare(self, context: Context, shape: Shape) -> Update:
        inner = self.inner.prepare(context, shape)
        lengths = self.magnitude.load(context).reshape(-1)[self.part]
        height, width = as_matrix(shape)
        every_column = everything(width)

        def scaled_rows(context: Context, rows: slice) -> Array:
            weight, out = _weight_and_sum(context, inner, rows, every_column)
            out *= self._factors(lengths[rows], context.xp.einsum("ij,ij->i", out, out))[:, None]
            out -= weight
            return out

        if self.by_row:
            return WholeRows(width, scaled_rows)
        squares = context.empty((len(lengths), width // len(lengths)))
        squares[...] = 0
        for band in bands(everything(height), width):
            _, total = _weight_and_sum(context, inner, band, every_column)
            squares += context.xp.einsum("ij,ij->j", total, total).reshape(squares.shape)
        # A convolution's input channel spans a kernel's worth of columns.
        squares[...] = self._factors(lengths, squares.sum(1))[:, None]
        return _ScaledColumns(inner, squares.reshape(-1))

    def _factors(self, lengths: Array, squares: Array) -> Array:
        norms = squares**0.5 + self.epsilon
        return lengths / (norms + (norms == 0))  # a row of zeros stays one


def _weight_and_sum(
    context: Context, inner: Update, rows: slice, columns: slice
) -> tuple[Array, Array]:
    weight, total = context.weight(rows, columns), inner.delta(context, rows, columns)
    total += weight
    return weight, total


def decompose(layer: Layer, site: Site, changes: list[Change]) -> list[Change]:
    lycoris = "dora_scale" in layer.tensors
    magnitude = layer.tensors["dora_scale" if lycoris else "magnitude"]
    shape, table = logical_shape(site), "lora_embedding_A" in layer.tensors
    if len(changes) == 1 and changes[0].box:
        shape = tuple(map(len, changes[0].box))
    # peft's convolution magnitudes are [1, out, 1, 1], which in LyCORIS would mean the inputs.
    per_input = lycoris and len(magnitude.shape) > 1 and magnitude.shape[1] > 1
    axis = int(per_input or table)
    if squeezed(magnitude.shape) != squeezed(shape[axis : axis + 1]):
        raise MisfitError(
            f"its magnitudes are {list(magnitude.shape)}, for a weight of {list(shape)}"
        )
    if per_input and len(changes) > 1:
        raise UnusableError("it has one DoRA magnitude per input for several stacked parts")
    decomposed = []
    for change in changes:
        by_row = (axis == 0) != (site.transposed and not change.turned)
        rows = change.box[0] if change.box and axis == 0 else range(magnitude.size)
        epsilon = _LYCORIS_EPSILON if lycoris else 0.0
        part = slice(rows.start, rows.stop)
        operation = Decomposed(change.operation, magnitude, part, by_row, epsilon)
        decomposed.append(change._replace(operation=operation, shared=False))
    return decomposed


def remark(layer: Layer) -> str | None:
    if "magnitude" in layer.tensors:
        return "Its DoRA magnitudes are applied. ComfyUI ignores them under these names."
    if layer.tensors["dora_scale"].shape[:1] != (1,):
        return "Its DoRA rows are normalised as in training. Older versions of ComfyUI differ."
    return None
