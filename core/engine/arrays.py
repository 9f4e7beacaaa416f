"""The few operations in which numpy arrays and torch tensors differ.

Stored values travel as codes: unsigned integers of the type's width, except that float32 stays
itself. On the host they are numpy arrays, and on any other device torch tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ..dtypes import DType

Array = Any

_TURN_FROM = 1 << 18
"""From this size on, a transposing copy is worth the wait for its kernel."""


def code_type(dtype: DType) -> str:
    return "float32" if dtype is DType.F32 else f"uint{max(8, dtype.bits)}"


def on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray)


def as_codes(data: np.ndarray, dtype: DType) -> np.ndarray:
    return data.view(code_type(dtype))


def tensor_codes(tensor: Any, dtype: DType) -> Array:
    """A contiguous torch tensor's memory as flat codes."""
    import torch

    flat = tensor.as_strided((tensor.numel(),), (1,))
    if flat.is_cpu:
        return as_codes(flat.view(torch.uint8).numpy(), dtype)
    return flat.view(torch_code_type(dtype))


@cache
def torch_code_type(dtype: DType) -> Any:
    import torch

    # torch can do little with unsigned types wider than a byte.
    name = code_type(dtype)
    return getattr(torch, name.removeprefix("u") if dtype.bits > 8 else name)


def element_strides(array: Array) -> Sequence[int]:
    return [step // array.itemsize for step in array.strides] if on_host(array) else array.stride()


def strided(array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """A view from the array's first element on, with strides counted in elements."""
    if on_host(array):
        return np.lib.stride_tricks.as_strided(array, shape, [s * array.itemsize for s in strides])
    return array.as_strided(tuple(shape), tuple(strides))


def assign(target: Array, values: Array) -> None:
    if not on_host(target):
        target.copy_(as_tensor(values, target))
    elif not on_host(values):
        as_tensor(target, values).copy_(values)
    elif target.size >= _TURN_FROM and _is_turned(target, values):
        from .cpu.transpose import copy_turned

        copy_turned(target, values)
    else:
        target[...] = values


def put_codes(out: Array, codes: Array) -> None:
    """Write flat codes into a tile's `out`, which may be their bytes."""
    assign(out.view(codes.dtype) if on_host(out) and on_host(codes) else out, codes)


def _is_turned(target: np.ndarray, values: np.ndarray) -> bool:
    alike = target.ndim == 2 and target.shape == values.shape and target.dtype == values.dtype
    return alike and target.strides[1] == values.strides[0] == target.itemsize


def as_tensor(array: Array, like: Any) -> Any:
    import torch

    return torch.from_numpy(array).view(like.dtype) if on_host(array) else array
