"""Where a tensor's values live. These are descriptions: making one reads nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..dtypes import BY_TORCH_NAME, DType
from ..errors import RefusalError, refusing_os_errors
from ..geometry import Mosaic, Shape


class InputFile(NamedTuple):
    """A file as it was when its header was read."""

    path: Path
    size: int
    modified_ns: int
    inode: int

    @staticmethod
    def from_status(path: Path, status: os.stat_result) -> InputFile:
        return InputFile(path, status.st_size, status.st_mtime_ns, status.st_ino)

    @staticmethod
    def at(path: Path) -> InputFile:
        with refusing_os_errors(path, "open it"):
            return InputFile.from_status(path, path.stat())

    def changed(self) -> RefusalError:
        return RefusalError(
            "the file changed after it was opened",
            file=self.path,
            remedy="Wait until nothing is writing to it, then open it again.",
        )


def check_unchanged(files: Iterable[InputFile]) -> None:
    for file in files:
        if InputFile.at(file.path) != file:
            raise file.changed()


class FileTensor(NamedTuple):
    """Row-major values that start at a byte offset in a file."""

    shape: Shape
    dtype: DType
    file: InputFile
    offset: int


@dataclass(slots=True, eq=False)  # a frozen one takes three times as long to make
class MemoryTensor:
    """A torch tensor, on any device. One that is not contiguous is copied when it is read."""

    shape: Shape
    dtype: DType
    tensor: Any

    @staticmethod
    def of(name: str, tensor: Any) -> MemoryTensor:
        dtype = _from_torch(getattr(tensor, "dtype", None)) if hasattr(tensor, "detach") else None
        if dtype is None:
            raise RefusalError(f"{name} is not a torch tensor of a type that checkpoints hold")
        if not _is_dense(tensor.layout):
            raise RefusalError(f"{name} is sparse, and checkpoints hold only dense tensors")
        if tensor.is_meta:
            raise RefusalError(f"{name} is on the meta device, so it has no values")
        return MemoryTensor(tuple(tensor.shape), dtype, tensor.detach())


@cache
def _from_torch(dtype: object) -> DType | None:
    return BY_TORCH_NAME.get(str(dtype).removeprefix("torch."))


@cache
def _is_dense(layout: object) -> bool:
    return str(layout) == "torch.strided"


@dataclass(frozen=True, slots=True, eq=False)
class AssembledTensor:
    """A mosaic of stored tensors of its own type: shards, a strided view, a padded tensor."""

    mosaic: Mosaic
    parts: Mapping[str, Stored]

    @property
    def shape(self) -> Shape:
        return self.mosaic.shape

    @property
    def dtype(self) -> DType:
        return self.mosaic.dtype

    @staticmethod
    def padded(tensor: Stored, shape: Shape) -> AssembledTensor:
        return AssembledTensor(
            Mosaic.whole("", tensor.shape, tensor.dtype).pad(shape), {"": tensor}
        )


CODES = "codes"


class Part(NamedTuple):
    """One of the tensors that a file holds for a quantised weight."""

    key: str
    shape: Shape
    dtype: DType


class Codec(Protocol):
    """One way of storing a weight in few bits. The engine holds the arithmetic of each."""

    @property
    def label(self) -> str: ...

    def parts(self, key: str, shape: Shape) -> dict[str, Part]:
        """What is stored for a weight, by role. The role `CODES` is always there."""
        ...


@dataclass(frozen=True, slots=True, eq=False)
class QuantisedTensor:
    """A weight that reads as float32.

    `parts` are by the codec's roles. `companions` are the layer's other quantisation tensors, such
    as its input scale, by the last part of their keys: they go wherever the weight goes.
    """

    shape: Shape
    codec: Codec
    parts: Mapping[str, Stored]
    companions: Mapping[str, Stored] = field(default_factory=dict)

    @property
    def dtype(self) -> DType:
        return DType.F32


Stored = FileTensor | MemoryTensor | AssembledTensor | QuantisedTensor


def quantised_within(tensor: Stored) -> QuantisedTensor | None:
    """The tensor if it is quantised, or else a quantised one that it is assembled from."""
    if isinstance(tensor, AssembledTensor):
        return next(filter(None, map(quantised_within, tensor.parts.values())), None)
    return tensor if isinstance(tensor, QuantisedTensor) else None


def storage_label(tensor: Stored) -> str:
    """How a tensor is stored, for people: "bf16", "fp8 scaled", "q4_k"."""
    quantised = quantised_within(tensor)
    return (quantised.codec if quantised else tensor.dtype).label


def storage_size(tensor: Stored) -> int:
    """The bytes that a tensor takes where it is stored, with its scales."""
    if isinstance(tensor, QuantisedTensor):
        return sum(map(storage_size, (*tensor.parts.values(), *tensor.companions.values())))
    return tensor.dtype.nbytes(prod(tensor.shape))
