"""Running a family's AOA programs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from .. import aoa
from ..dtypes import DType
from ..errors import RefusalError
from ..geometry import Mosaic
from ..storage import Checkpoint
from .family import Family


class MisfitError(RefusalError):
    """The program is sound, but this model's tensors are not what it expects."""


def run(
    family: Family,
    layout: str,
    tensors: Mapping[str, Mosaic],
    checkpoint: Checkpoint,
    *,
    reverse: bool = False,
) -> Mapping[str, Mosaic]:
    """From the native naming to `layout`, or back. `tensors` are mosaics over the checkpoint."""
    program = parsed(family, layout)
    # A partly narrowed model may hold q, k and v in different types, which AOA would not join.
    is_mixed = len({each.dtype for each in tensors.values() if each.dtype.is_weight}) > 1
    if is_mixed:
        tensors = {name: _as_if_wide(each) for name, each in tensors.items()}
    try:
        result = aoa.evaluate(program, tensors, reverse=reverse).tensors
    except aoa.AoaError as error:
        raise MisfitError(
            f"its tensors do not fit {family.title}'s {layout} layout: {error.problem}",
            file=checkpoint.path,
            remedy=f"See line {error.line} of that layout's program in {family.name}.toml.",
        ) from error
    if is_mixed:
        return {name: _in_own_type(each, checkpoint) for name, each in result.items()}
    return result


@lru_cache(maxsize=64)
def parsed(family: Family, layout: str) -> aoa.Program:
    return aoa.parse(family.program(layout), f"{family.file}, layout {layout}")


def _as_if_wide(mosaic: Mosaic) -> Mosaic:
    is_weights = mosaic.dtype.is_weight and mosaic.pieces
    return Mosaic(mosaic.shape, DType.F32, mosaic.pieces) if is_weights else mosaic


def _in_own_type(mosaic: Mosaic, checkpoint: Checkpoint) -> Mosaic:
    """In its sources' type, or where they differ, in one that holds them all exactly."""
    held = [checkpoint.tensors[piece.source].dtype for piece in mosaic.pieces]
    if not held:
        return mosaic
    bits = max(dtype.bits for dtype in held)
    widest = {dtype for dtype in held if dtype.bits == bits}
    dtype = widest.pop() if len(widest) == 1 else DType.F32
    pieces = tuple(
        piece._replace(casts=() if own is dtype else (dtype,))
        for piece, own in zip(mosaic.pieces, held, strict=True)
    )
    return Mosaic(mosaic.shape, dtype, pieces)
