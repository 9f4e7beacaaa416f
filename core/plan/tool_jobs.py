"""The jobs that make a LoRA or compare two models, as plain data. docs/tools.md has each field."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from .recipe import LoraEntry, Resources

DIALECTS = ("kohya", "peft", "comfy")
LORA_DTYPES = ("keep", "bf16", "fp16", "fp32")


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraJob:
    output: Path | None = None
    dtype: str = "keep"
    force: bool = False
    resources: Resources = field(default_factory=Resources)


@dataclass(frozen=True, slots=True, kw_only=True)
class Extract(LoraJob):
    """Each layer gets `rank`, or the least rank up to that which keeps `share` of its change."""

    base: Path
    tuned: Path
    rank: int | None = None
    share: float | None = None
    to: str | None = None
    layout: str | None = None
    differences: bool = False
    embeddings: bool = False
    skip_mismatched: bool = False
    seed: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Combine(LoraJob):
    """Exact for low-rank kinds, unless `rank` or `share` asks for less."""

    loras: tuple[LoraEntry, ...]
    model: Path | None = None
    family: str | None = None
    rank: int | None = None
    share: float | None = None
    to: str | None = None
    layout: str | None = None
    seed: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Resize(LoraJob):
    lora: Path
    rank: int | None = None
    share: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvertLora(LoraJob):
    lora: Path
    to: str
    layout: str | None = None
    model: Path | None = None
    family: str | None = None
    skip_absent: bool = False
    skip_unmatched: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Compare:
    """Tensors count as equal up to a relative error of `tolerance`."""

    first: Path
    second: Path
    tolerance: float = 0.0
    resources: Resources = field(default_factory=Resources)


ToolJob = Extract | Combine | Resize | ConvertLora | Compare
