"""The few numbers that planning needs from tensors: alphas, flags and markers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from math import prod

import numpy as np

from ..dtypes import DType
from ..errors import RefusalError
from .direct import PAGE
from .reading import Reader
from .tensors import FileTensor, MemoryTensor, Stored

MAX_BYTES = 16 * PAGE


def read_small(tensors: Mapping[str, Stored]) -> dict[str, np.ndarray]:
    """Flat arrays of the values, without the wait for torch or the kernels."""
    values = {}
    with closing(Reader(lambda _, size: np.empty(size, np.uint8))) as reader:
        for name, tensor in tensors.items():
            size = tensor.dtype.nbytes(prod(tensor.shape))
            if isinstance(tensor, MemoryTensor) and size <= MAX_BYTES:
                held = tensor.tensor.cpu().flatten()
                values[name] = (held.double() if held.is_floating_point() else held).numpy()
            elif isinstance(tensor, FileTensor) and size <= MAX_BYTES:
                data = reader.read(tensor.file, tensor.offset, size, "")
                values[name] = _numbers(data, tensor.dtype, name)
            else:
                raise RefusalError(f"{name} should be a few numbers, but is {list(tensor.shape)}")
    return values


def _numbers(data: np.ndarray, dtype: DType, name: str) -> np.ndarray:
    if dtype is DType.BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if hasattr(np, dtype.torch_name):
        return data.view(dtype.torch_name)
    return _fp8(data, dtype, name)


def _fp8(data: np.ndarray, dtype: DType, name: str) -> np.ndarray:
    # Both types are a float16 with fewer bits, once their exponents are lined up.
    codes = data.astype(np.uint16)
    if dtype is DType.F8_E5M2:
        return (codes << 8).view(np.float16)
    if dtype is not DType.F8_E4M3:
        raise RefusalError(f"{name} is {dtype.label}, which Tensorweld cannot read as numbers")
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16) * np.float16(256)
    return np.where(codes & 0x7F == 0x7F, np.nan, values)
