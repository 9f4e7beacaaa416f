"""Where a tensor's values live. These are descriptions: making one reads nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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


class FileTensor(NamedTuple):
    """Row-major values that start at a byte offset in a file."""

    shape: Shape
    dtype: DType
    file: InputFile
    offset: int


@dataclass(frozen=True, slots=True, eq=False)
class MemoryTensor:
    """A torch tensor, on any device. One that is not contiguous is copied when it is read."""

    shape: Shape
    dtype: DType
    tensor: Any

    @staticmethod
    def of(name: str, tensor: Any) -> MemoryTensor:
        dtype = BY_TORCH_NAME.get(str(getattr(tensor, "dtype", "")).removeprefix("torch."))
        if dtype is None or not hasattr(tensor, "detach"):
            raise RefusalError(f"{name} is not a torch tensor of a type that checkpoints hold")
        if tensor.is_meta:
            raise RefusalError(f"{name} is on the meta device, so it has no values")
        return MemoryTensor(tuple(tensor.shape), dtype, tensor.detach())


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


Stored = FileTensor | MemoryTensor | AssembledTensor
