"""The LoRAs that are already part of a model."""

from __future__ import annotations

from dataclasses import dataclass

from ..plan.embedded import RECIPE, past_jobs
from ..plan.fingerprints import fingerprint
from ..storage import Checkpoint


@dataclass(frozen=True, slots=True)
class Baked:
    name: str
    strength: float
    fingerprint: str | None


def has_recipe(checkpoint: Checkpoint) -> bool:
    return RECIPE in checkpoint.metadata


def baked_loras(model: Checkpoint) -> tuple[Baked, ...]:
    """From every job in the model's past, the earliest first."""
    return tuple(
        Baked(lora.path, lora.strength, lora.fingerprint)
        for job in past_jobs(model)
        for lora in job.lora
        if lora.strength or any(lora.component_strengths.values())
    )


def baked_in(model: Checkpoint, lora: Checkpoint) -> tuple[Baked, ...]:
    """Each time that this LoRA, under any name, was fused into the model."""
    past = baked_loras(model)
    own = fingerprint(lora) if past else None
    return tuple(each for each in past if own and each.fingerprint == own)
