"""A layer whose stored tensors go into the output as they are, under new names."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..adapters.layer import Tensor
from ..dtypes import GRIDS, DType
from ..engine.gather import STRETCH
from ..engine.lane import Lane
from ..engine.values import load_adapter_tensor, read_codes, read_floats
from ..storage import Stored
from .lora_files import Made, Step
from .spill import Spill
from .targets import Target


def copied(
    target: Target,
    tensors: Mapping[str, Tensor],
    numbers: Mapping[str, float],
    rank: int | None = None,
) -> Step:
    """`tensors` and `numbers` are by what follows the target's name in their new keys."""

    def make(lane: Lane, spill: Spill) -> Made:
        for tensor in tensors.values():
            spans = (range(tensor.size)[at : at + STRETCH] for at in range(0, tensor.size, STRETCH))
            if not all(_is_finite(lane, tensor.stored, span) for span in spans):
                load_adapter_tensor(lane, *tensor)  # which refuses it, as fusing would
        stored = {
            # Rounding a DoRA's magnitudes would change its weights by as much as its update does.
            ending: spill.put(lane, load_adapter_tensor(lane, *tensor))
            if spill.retypes(tensor.stored.dtype) and ending != "dora_scale"
            else tensor.stored
            for ending, tensor in tensors.items()
        }
        own = stored | {ending: spill.number(number) for ending, number in numbers.items()}
        return Made({f"{target.layer}.{ending}": each for ending, each in own.items()}, rank)

    values = sum(tensor.size for tensor in tensors.values())
    return Step(target.layer, target.view.sources, rank, values, values, make)


def _is_finite(lane: Lane, tensor: Stored, span: range) -> bool:
    """The usual types are judged by their codes, without the wait for the kernels."""
    if tensor.dtype in (DType.F16, DType.BF16):
        codes, largest = read_codes(lane, tensor, span), GRIDS[tensor.dtype].largest_code
        return codes.view(np.int16).max() <= largest and codes.max() <= 0x8000 + largest
    read = read_codes if tensor.dtype is DType.F32 else read_floats
    return bool(np.isfinite(read(lane, tensor, span)).all())
