"""Containers and codecs: how tensors lie in files."""

from .checkpoint import Checkpoint, WeightSet
from .opening import open_checkpoint
from .tensors import AssembledTensor, FileTensor, InputFile, MemoryTensor, Stored

__all__ = [
    "AssembledTensor",
    "Checkpoint",
    "FileTensor",
    "InputFile",
    "MemoryTensor",
    "Stored",
    "WeightSet",
    "open_checkpoint",
]
