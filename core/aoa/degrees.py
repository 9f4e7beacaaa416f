"""Tensor-parallel degrees, which decide how the parts of a fused tensor take turns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

from ..geometry import Mosaic, row_major_strides
from .namespace import TensorLike, Value

SourceDegree = Callable[[str, int], int]
"""A source key's number of shards along an axis."""


class Degrees:
    def __init__(
        self, sources: Mapping[str, TensorLike], source: SourceDegree | None, destination: int
    ) -> None:
        self.destination = destination
        self._sources = sources
        self._source = source

    def of(self, value: Value, tensor: Mosaic, axis: int) -> int:
        """The degree of the source behind an axis that no statement has cut or joined, else 1."""
        if self._source is None or len(tensor.pieces) != 1:
            return 1
        piece = tensor.pieces[0]
        key = piece.source
        if key not in self._sources or isinstance(self._sources[key], Mosaic):
            key = self._keys[value.position]
        shape = tuple(self._sources[key].shape)
        layout = list(zip(shape, row_major_strides(shape), strict=True))
        for run in piece.runs:
            if run.axis == axis and (run.length, run.stride) in layout:
                return self._source(key, layout.index((run.length, run.stride)))
        return 1

    @cached_property
    def _keys(self) -> list[str]:
        return list(self._sources)
