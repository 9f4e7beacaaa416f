"""Everything a job will do, worked out from headers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..adapters.layer import as_matrix
from ..errors import RefusalError
from ..families import Model
from ..geometry import Mosaic
from ..storage import InputFile
from ..storage.staging import Destination
from .match import Match
from .patches import Patch
from .physical import Encoding, Layer, Output, layer_of, markers, size_of
from .recipe import LoraEntry, Recipe

if TYPE_CHECKING:
    from ..aoa import Remap

_MANY_TENSORS, _TINY_TENSOR = 1000, 16_000


@dataclass(frozen=True)
class OutputFile:
    """A header, and then these tensors back to back. `name` is "" when the output is one file."""

    name: str
    header: bytes
    tensors: Mapping[str, Output]

    @cached_property
    def size(self) -> int:
        return len(self.header) + size_of(self.tensors)


@dataclass(frozen=True, eq=False)
class Plan:
    """`tensors` are the outputs, as mosaics of `model`'s tensors with `patches` applied.

    `model` includes any tensor that the LoRAs add or widen. `stack` holds the enabled LoRAs, and
    `remap` what the recipe's AOA program did. A quantised output is a float32 mosaic with an
    entry in `encodings`.
    """

    recipe: Recipe
    model: Model
    stack: tuple[tuple[LoraEntry, Match], ...]
    patches: tuple[Patch, ...]
    tensors: Mapping[str, Mosaic]
    encodings: Mapping[str, Encoding]
    remap: Remap | None
    dropped: tuple[str, ...]
    notes: tuple[str, ...]
    files: tuple[OutputFile, ...]
    side_files: Mapping[str, Path | bytes]
    inputs: tuple[Path, ...]

    @cached_property
    def outputs(self) -> Mapping[str, Output]:
        """The tensors as they are stored, scales and markers included, for `Tiler.tiles`."""
        if not self.encodings:
            return self.tensors
        stored = {name: each for key in self.tensors for name, each in self.layer(key).items()}
        return stored | markers(self.encodings)

    def layer(self, key: str) -> Layer:
        """What is stored for one of `tensors`."""
        encoding = self.encodings.get(key)
        return layer_of(key, self.tensors[key], encoding, self.model.checkpoint.tensors)

    def label(self, key: str) -> str:
        """How one of `tensors` is stored, for people: "bf16", "fp8 scaled", "q4_k"."""
        encoding = self.encodings.get(key)
        return (encoding.codec if encoding else self.tensors[key].dtype).label

    def nbytes(self, key: str) -> int:
        return size_of(self.layer(key))

    @cached_property
    def size(self) -> int:
        size = sum(file.size for file in self.files)
        for content in self.side_files.values():
            size += len(content) if isinstance(content, bytes) else InputFile.at(content).size
        return size

    @property
    def is_mostly_tiny(self) -> bool:
        """Whether its tensors are so many and so small that the job's time is all Python's."""
        return len(self.tensors) > _MANY_TENSORS and self.size < _TINY_TENSOR * len(self.tensors)

    @cached_property
    def factor_bytes(self) -> Counter[str]:
        """For each patched tensor, what its factors take as loaded and as stacked."""
        sizes: Counter[str] = Counter()
        for patch in self.patches:
            size = 8 * (patch.operation.rank or 0) * sum(as_matrix(patch.frame.shape))
            for key in patch.frame.sources:
                sizes[key] += size
        return sizes

    @property
    def destination(self) -> Destination:
        """Its `check()` refuses whatever would stop the output being written."""
        if self.recipe.output is None:
            raise RefusalError("the job has no output", remedy="Choose where to write it.")
        names = [*(file.name for file in self.files), *self.side_files]
        return Destination(
            self.recipe.output,
            self.size,
            self.inputs,
            self.recipe.force,
            names if names[0] else None,
        )

    def changed_by(self, lora: int | None = None) -> list[str]:
        """The outputs that one LoRA of the stack changes, or that any does."""
        keys = {k for p in self.patches if lora in (None, p.lora) for k in p.frame.sources}
        if not keys:
            return []
        reached = (
            name
            for name, mosaic in self.tensors.items()
            for piece in mosaic.pieces
            if piece.source in keys
        )
        return list(dict.fromkeys(reached))
