"""Where the tensors of a zip-based torch file lie in it, so that they can be read by offset."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from ..dtypes import BY_TORCH_NAME
from ..geometry import Mosaic, Piece, Run, Shape
from ..geometry.box import unravel
from .tensors import AssembledTensor, FileTensor, InputFile, Stored


def by_offset(
    file: InputFile, tensors: Mapping[str, Any], records: Mapping[int, int]
) -> dict[str, Stored] | None:
    """None if the archive was packed again, or a view is more than a slice of what is stored."""
    found: dict[str, Stored] = {}
    for key, tensor in tensors.items():
        storage, shape = tensor.untyped_storage(), tuple(tensor.shape)
        dtype = BY_TORCH_NAME[str(tensor.dtype).removeprefix("torch.")]
        start = getattr(storage, "_checkpoint_offset", None)
        if start is None or records.get(start) != storage.nbytes():
            return None
        if tensor.is_neg() or tensor.is_conj():
            return None
        first, strides = tensor.storage_offset(), tensor.stride()
        if tensor.is_contiguous():
            found[key] = FileTensor(shape, dtype, file, start + dtype.nbytes(first))
            continue
        runs = tuple(Run(a, 1, shape[a], strides[a]) for a in range(len(shape)) if shape[a] > 1)
        if (around := _sliced_from(runs, first, storage.nbytes() // tensor.itemsize)) is None:
            return None
        origin, outer = around
        whole = FileTensor(outer, dtype, file, start + dtype.nbytes(origin))
        mosaic = Mosaic(shape, dtype, (Piece("", first - origin, (0,) * len(shape), runs),))
        found[key] = AssembledTensor(mosaic, {"": whole})
    return found


def _sliced_from(runs: tuple[Run, ...], first: int, stored: int) -> tuple[int, Shape] | None:
    """The start and shape of a row-major array in the storage that the view is a box of."""
    runs = tuple(sorted(runs, key=lambda run: -run.stride))
    strides = [*(run.stride for run in runs), 1]
    if any(not inner or outer % inner for outer, inner in pairwise(strides)):
        return None
    shape = (runs[0].length, *(outer // inner for outer, inner in pairwise(strides)))
    size = shape[0] * strides[0]
    origin = min(first, stored - size)
    if origin < 0 or first - origin >= size:
        return None
    ends = zip(unravel(first - origin, shape), runs, shape, strict=False)
    return (origin, shape) if all(at + run.length <= n for at, run, n in ends) else None
