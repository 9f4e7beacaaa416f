"""A model opened from its headers: one file, a sharded set or a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from ..errors import RefusalError
from .tensors import InputFile, MemoryTensor, Stored

CONFIG = "config.json"
_QUANTISED = tuple(
    """scaled_fp8 .scale_weight .weight_scale .weight_scale_inv .comfy_quant .float8_data .qweight
    .weight_packed .absmax .SCB _proj_scales""".split()  # noqa: SIM905
)


def refuse_quantised(tensors: Mapping[str, Any], path: Path | None) -> None:
    if key := next((key for key in tensors if key.endswith(_QUANTISED)), None):
        raise RefusalError(f"the model is quantised ({key}), which is not supported yet", file=path)


@dataclass(frozen=True, slots=True)
class WeightSet:
    """The files that one library model loads. A diffusers pipeline has a set per sub-folder.

    The checkpoint's keys are the stored ones behind `prefix`: "transformer." for the sub-folder
    "transformer", and nothing for the top level.
    """

    folder: str = ""
    stem: str | None = None
    largest_shard: int | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, Any] | None = None

    @property
    def prefix(self) -> str:
        return f"{self.folder}." if self.folder else ""


@dataclass(frozen=True, slots=True, eq=False)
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
        refuse_quantised(state_dict, None)
        return Checkpoint(None, {k: MemoryTensor.of(k, v) for k, v in state_dict.items()})

    @property
    def name(self) -> str:
        return self.path.name if self.path else "the state dict"

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.sets[0].metadata

    @property
    def nbytes(self) -> int:
        return sum(tensor.dtype.nbytes(prod(tensor.shape)) for tensor in self.tensors.values())

    def set_of(self, key: str) -> WeightSet | None:
        return next((each for each in self.sets if key.startswith(each.prefix)), None)
