"""A model opened from its headers: one file, a sharded set or a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..geometry import Mosaic
from .codecs.conventions import fold_scales
from .gguf_files.header import Header
from .tensors import InputFile, MemoryTensor, Stored, storage_size

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_STEM = "adapter_model"


@dataclass(frozen=True, slots=True)
class WeightSet:
    """The files that one library model loads. A diffusers pipeline has a set per sub-folder.

    The checkpoint's keys are the stored ones behind `prefix`: "transformer." for the sub-folder
    "transformer", and nothing for the top level. `gguf` is a GGUF file's header.
    """

    folder: str = ""
    stem: str | None = None
    largest_shard: int | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, Any] | None = None
    gguf: Header | None = None

    @property
    def prefix(self) -> str:
        return f"{self.folder}." if self.folder else ""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """`path` is None for a state dict. `side_files` are copied into a folder output, by their
    relative names; a set's `config` is written in place of its config.json if the two differ."""

    path: Path | None
    tensors: Mapping[str, Stored]
    sets: tuple[WeightSet, ...] = (WeightSet(),)
    files: tuple[InputFile, ...] = ()
    side_files: Mapping[str, Path] = field(default_factory=dict)

    @staticmethod
    def from_state_dict(state_dict: Mapping[str, Any]) -> Checkpoint:
        tensors = {key: MemoryTensor.of(key, value) for key, value in state_dict.items()}
        return Checkpoint(None, fold_scales(tensors, {}, None))

    @cached_property
    def mosaics(self) -> Mapping[str, Mosaic]:
        """Each tensor, whole."""
        return {key: Mosaic.whole(key, t.shape, t.dtype) for key, t in self.tensors.items()}

    @property
    def name(self) -> str:
        return self.path.name if self.path else "the state dict"

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.sets[0].metadata

    @property
    def nbytes(self) -> int:
        return sum(map(storage_size, self.tensors.values()))

    @property
    def paths(self) -> list[Path]:
        """Every file that it was read from."""
        weights = [file.path for file in self.files]
        peft_configs = {path.with_name(ADAPTER_CONFIG) for path in weights}
        return [*weights, *self.side_files.values(), *filter(Path.is_file, peft_configs)]

    def config_of(self, key: str) -> Mapping[str, Any]:
        """The config.json of the weights that hold this key. It is empty if they have none."""
        weights = self.set_of(key)
        return (weights and weights.config) or {}

    def set_of(self, key: str) -> WeightSet | None:
        return next((each for each in self.sets if key.startswith(each.prefix)), None)
