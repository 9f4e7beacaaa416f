"""Bringing many small tensors from files to a GPU.

A read and a copy each cost more to start than a LoRA's factor takes to move, so neighbours in a
file travel as one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod

import torch

from ...storage import FileTensor
from ..gather import STRETCH
from .lane import GpuLane


def fetch_together(lane: GpuLane, tensors: Iterable[FileTensor]) -> dict[FileTensor, torch.Tensor]:
    """As `GpuLane.as_stored` gives each. Nothing else in the files is brought along."""
    fetched = {}
    for run in _runs(tensors):
        sizes = [prod(tensor.shape) for tensor in run]
        parts = lane.as_stored(run[0]._replace(shape=(sum(sizes),)), None).split_with_sizes(sizes)
        fetched |= {each: part.view(each.shape) for each, part in zip(run, parts, strict=True)}
    return fetched


def _runs(tensors: Iterable[FileTensor]) -> Iterator[list[FileTensor]]:
    """Tensors of one type that follow each other without a gap, up to one read's worth."""
    run: list[FileTensor] = []
    count = 0
    for tensor in sorted(set(tensors), key=lambda each: (each.file.inode, each.offset)):
        size = prod(tensor.shape)
        if run and not (_goes_on(run[0], count, tensor) and count + size <= STRETCH):
            yield run
            run, count = [], 0
        run.append(tensor)
        count += size
    if run:
        yield run


def _goes_on(first: FileTensor, count: int, tensor: FileTensor) -> bool:
    return tensor[1:] == (first.dtype, first.file, first.offset + first.dtype.nbytes(count))
