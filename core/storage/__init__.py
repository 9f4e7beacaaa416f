"""Containers and codecs: how tensors lie in files."""

from .checkpoint import Checkpoint, WeightSet
from .opening import open_checkpoint
from .tensors import (
    AssembledTensor,
    FileTensor,
    InputFile,
    MemoryTensor,
    QuantisedTensor,
    Stored,
    storage_label,
    storage_size,
)

__all__ = [
    "AssembledTensor",
    "Checkpoint",
    "FileTensor",
    "InputFile",
    "MemoryTensor",
    "QuantisedTensor",
    "Stored",
    "WeightSet",
    "open_checkpoint",
    "storage_label",
    "storage_size",
]
