"""fp8 and int8 codes whose scales are tensors of their own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from ...dtypes import DType
from ...errors import RefusalError
from ...geometry import Shape
from ..tensors import CODES, Part, Stored

SCALE, ZERO, RECIPROCAL = "scale", "zero", "reciprocal"
LAYER_METADATA = "_quantization_metadata"
MARKER = "scaled_fp8"
WHOLE = 1 << 62
"""A group's length along an axis that it spans, however long the axis becomes."""


class Naming(NamedTuple):
    """A convention's keys. "_x" is added to the weight's key, and any other ending replaces its
    "weight". `divides` says that a value is its code ÷ the scale."""

    scale: str
    codes: str = ""
    zero: str = ""
    reciprocal: str = ""
    divides: bool = False


WEIGHT_SCALE = Naming("_scale", zero="_zero_point")
"""ComfyUI's new convention, compressed-tensors, LightX2V and LTX-2."""
SCALE_INV = Naming("_scale_inv")
"""Hugging Face and DeepSeek. It multiplies, despite its name."""
SCALE_WEIGHT = Naming("scale_weight")
"""ComfyUI's old convention and musubi-tuner."""
FLUX_FP8_API = Naming("scale", "float8_data", reciprocal="scale_reciprocal", divides=True)


class Marker(NamedTuple):
    """The tensor `prefix` + "scaled_fp8", without which ComfyUI ignores the old scales."""

    prefix: str
    tensor: Stored


class LayerEntry(NamedTuple):
    """A layer's JSON in ComfyUI's metadata, which may name layers without their `prefix`."""

    text: str
    prefix: str = ""


class Groups(NamedTuple):
    """A weight as a matrix, in which each `height` × `width` elements share a scale."""

    rows: int
    columns: int
    height: int
    width: int

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.rows // self.height), -(-self.columns // self.width)

    def bands(self, span: range) -> range:
        """The rows of the grid that a row-major span of the weight lies in."""
        first, last = (at // self.columns // self.height for at in (span.start, span.stop - 1))
        return range(first, last + 1)


@dataclass(frozen=True, slots=True)
class ScaledCodec:
    """A value is (code − zero) × scale."""

    codes: DType
    naming: Naming = WEIGHT_SCALE
    group: tuple[int, int] = (WHOLE, WHOLE)
    scale_shape: Shape = ()
    scale_type: DType = DType.F32
    zero_type: DType | None = None
    marker: Marker | None = None
    entry: LayerEntry | None = None

    @property
    def label(self) -> str:
        return f"{self.codes.label} scaled"

    @property
    def is_per_tensor(self) -> bool:
        return self.group == (WHOLE, WHOLE)

    def reads_like(self, other: object) -> bool:
        """Whether the same bytes mean the same in the other codec, under whatever keys."""
        return isinstance(other, ScaledCodec) and self._arithmetic == other._arithmetic

    @property
    def _arithmetic(self) -> tuple[object, ...]:
        return self.codes, self.group, self.scale_type, self.zero_type, self.naming.divides

    def groups(self, shape: Shape) -> Groups:
        rows, columns = scaled_matrix(shape)
        return Groups(rows, columns, min(rows, self.group[0]), min(columns, self.group[1]))

    def parts(self, key: str, shape: Shape) -> dict[str, Part]:
        naming = self.naming
        parts = {
            CODES: Part(beside(key, naming.codes), shape, self.codes),
            SCALE: Part(beside(key, naming.scale), self.scale_shape, self.scale_type),
        }
        if naming.reciprocal:
            parts[RECIPROCAL] = parts[SCALE]._replace(key=beside(key, naming.reciprocal))
        if self.zero_type:
            parts[ZERO] = Part(beside(key, naming.zero), self.scale_shape, self.zero_type)
        return parts

    def reshaped(self, key: str, old: Shape, shape: Shape) -> ScaledCodec:
        """The same convention for a weight of another shape."""
        if self.is_per_tensor or shape == old:
            return self
        groups = self.groups(shape)
        down, across = groups.grid
        if len(shape) == 3 and shape[1] % groups.height == 0:
            return replace(self, scale_shape=(shape[0], down // shape[0], across))
        if len(shape) == 2 or (len(shape) > 3 and across == 1):
            rank = len(self.scale_shape) if len(old) == len(shape) else len(shape)
            return replace(self, scale_shape=(down, across, *[1] * rank)[:rank])
        raise RefusalError(
            f"the scales of {key} cannot follow it from {list(old)} to {list(shape)}",
            remedy="Choose a wide dtype such as bf16.",
        )


def scaled_matrix(shape: Shape) -> tuple[int, int]:
    """The rows and columns that scales divide.

    Stacked experts have rows within each expert; a convolution's kernel is part of its row.
    """
    split = len(shape) - 1 if len(shape) <= 3 else 1
    return prod(shape[:split]), prod(shape[split:])


def module_of(key: str) -> str:
    """What a weight's companions have before their own endings, with its dot."""
    return key.removesuffix("weight") if f".{key}".endswith(".weight") else f"{key}."


def beside(key: str, ending: str) -> str:
    return key + ending if ending[:1] in ("", "_") else module_of(key) + ending
