"""The type in which each output tensor is written."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from ..dtypes import DType
from ..errors import RefusalError
from ..families import Model
from ..geometry import Mosaic
from ..storage import Checkpoint
from .recipe import Recipe

FLOAT_TYPES = {
    dtype.label: dtype for dtype in (DType.BF16, DType.F16, DType.F32, DType.F8_E4M3, DType.F8_E5M2)
}
DTYPES = ("keep", *FLOAT_TYPES)


def cast(tensors: Mapping[str, Mosaic], recipe: Recipe) -> Mapping[str, Mosaic]:
    for pattern in recipe.keep_wide:
        if not any(matches(key, pattern) for key in tensors):
            raise RefusalError(f"no tensor matches the keep-wide pattern {pattern!r}")
    if recipe.dtype == "keep":
        return tensors
    target = FLOAT_TYPES[recipe.dtype]
    described: Any = tensors  # recognition needs only shapes and types
    model = Model.of(Checkpoint(None, described)) if target.bits == 8 else None

    def stays(key: str, mosaic: Mosaic) -> bool:
        # Empty tensors are markers, whose type may be their message.
        if not mosaic.dtype.is_weight or not mosaic.size:
            return True
        if mosaic.dtype.bits <= target.bits:
            return False
        if model is not None and model.is_sensitive(key, mosaic.shape):
            return True
        return any(matches(key, pattern) for pattern in recipe.keep_wide)

    return {key: each if stays(key, each) else each.cast(target) for key, each in tensors.items()}


def matches(key: str, pattern: str) -> bool:
    """Whether a key, or a run of its dotted parts, matches a shell-style pattern."""
    return fnmatchcase(f".{key}.", f"*.{pattern.strip('.')}.*")
