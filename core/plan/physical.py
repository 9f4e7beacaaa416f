"""The tensors that are really written: a quantised weight is its codes, scales and markers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

from ..dtypes import DType
from ..geometry import Mosaic, Shape
from ..storage import AssembledTensor, QuantisedTensor, Stored
from ..storage.codecs import BlockCodec, ScaledCodec
from ..storage.codecs.scaled import MARKER, beside
from ..storage.tensors import CODES


@dataclass(frozen=True, slots=True, eq=False)
class Weight:
    """An output that is rounded into a codec."""

    key: str
    mosaic: Mosaic
    codec: ScaledCodec | BlockCodec


@dataclass(frozen=True, slots=True, eq=False)
class Piecework:
    """An output that is no mosaic: these bytes, a copy of a stored tensor, or a weight's `role`."""

    shape: Shape
    dtype: DType
    origin: bytes | Stored | Weight
    role: str = CODES

    @staticmethod
    def copy_of(tensor: Stored) -> Piecework:
        return Piecework(tensor.shape, tensor.dtype, tensor)

    @staticmethod
    def of_bytes(data: bytes) -> Piecework:
        return Piecework((len(data),), DType.U8, data)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def sources(self) -> tuple[str, ...]:
        """The model's tensors that it is computed from."""
        return self.origin.mosaic.sources if isinstance(self.origin, Weight) else ()


Output = Mosaic | Piecework
Layer = dict[str, Output]
"""The outputs of one logical tensor, which stay together in a file."""


@dataclass(frozen=True, slots=True)
class Encoding:
    """How a quantised output is stored. `companions` are by the last part of their keys."""

    codec: ScaledCodec | BlockCodec
    is_patched: bool
    companions: Mapping[str, Piecework] = field(default_factory=dict)


def size_of(outputs: Mapping[str, Output]) -> int:
    return sum([each.dtype.nbytes(prod(each.shape)) for each in outputs.values()])


def layer_of(
    key: str, mosaic: Mosaic, encoding: Encoding | None, stored: Mapping[str, Stored]
) -> Layer:
    if encoding is None or mosaic.dtype is not DType.F32:
        return {key: mosaic}
    codec = encoding.codec
    weight = Weight(key, mosaic, codec)
    copies = {} if encoding.is_patched else unchanged_parts(mosaic, codec, stored)
    layer: Layer = {
        part.key: Piecework(part.shape, part.dtype, copies.get(role, weight), role)
        for role, part in codec.parts(key, mosaic.shape).items()
    }
    return layer | {beside(key, ending): each for ending, each in encoding.companions.items()}


def markers(encodings: Mapping[str, Encoding]) -> dict[str, Output]:
    codecs = (each.codec for each in encodings.values())
    found = (codec.marker for codec in codecs if isinstance(codec, ScaledCodec) and codec.marker)
    return {marker.prefix + MARKER: Piecework.copy_of(marker.tensor) for marker in found}


def unchanged_parts(
    mosaic: Mosaic, codec: ScaledCodec | BlockCodec, stored: Mapping[str, Stored]
) -> Mapping[str, Stored]:
    """The output's parts by role, if they are stored bits that only have to be moved."""
    sources = {name: t for name in mosaic.sources if isinstance(t := stored[name], QuantisedTensor)}
    if not sources or len(sources) < len(mosaic.sources) or any(p.casts for p in mosaic.pieces):
        return {}
    first = next(iter(sources.values()))
    is_whole = mosaic.is_run and mosaic.shape == first.shape
    if isinstance(codec, ScaledCodec):
        return first.parts if is_whole and codec.reads_like(first.codec) else {}
    if any(each.codec != codec for each in sources.values()):
        return {}
    if is_whole:
        return first.parts
    moved = codec.moved_bytes(mosaic)
    codes = {name: each.parts[CODES] for name, each in sources.items()}
    return {CODES: AssembledTensor(moved, codes)} if moved else {}
