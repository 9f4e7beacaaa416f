"""What a person should know about a LoRA that can be fused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...adapters import Adapter, Layer, kinds
from ...adapters.dialects import PEFT_PREFIX
from ...families import Model
from ...storage.checkpoint import ADAPTER_CONFIG
from ...units import counted
from .placement import Placement
from .twins import twin_warning


def warnings_for(
    model: Model, adapter: Adapter, placed: Sequence[Layer], placements: Sequence[Placement]
) -> Iterator[str]:
    if model.components[0].role != "language":  # nobody runs those in ComfyUI
        yield from dict.fromkeys(remark for layer in placed for remark in kinds.remarks(layer))
    if placed:
        yield from _about_alphas(placed)
    tensors = model.checkpoint.tensors
    for key, needs in {each.key: each.needs for each in placements if each.needs}.items():
        if key and key in tensors and needs[1:] > tensors[key].shape[1:]:
            yield (
                f"It widens {key} from {tensors[key].shape[1]} to {needs[1]} inputs, so the fused "
                "model will expect the extra inputs that it was trained with."
            )
    if names := adapter.embeddings:
        yield (
            f"It bundles prompt embeddings, which are not part of a model: install "
            f"{', '.join(names)} separately."
        )
    if warning := twin_warning(model, adapter, placements):
        yield warning


def _about_alphas(placed: Sequence[Layer]) -> Iterator[str]:
    """Alphas are taken as written, even where the trainer computed with another."""
    if zeros := [layer for layer in placed if layer.alpha == 0 and kinds.size(layer).rank]:
        yield (
            f"An alpha of 0 turns off the factors of {counted(len(zeros), 'layer')}, such as "
            f"{zeros[0].name}, as in ComfyUI. kohya and LyCORIS would read it as the rank."
        )
    unconfigured = (
        each for each in placed if not each.config and each.name.startswith(PEFT_PREFIX)
    )
    if any(layer.alpha is None for layer in unconfigured):
        yield (
            f"It has peft's names but no {ADAPTER_CONFIG}, so its alpha is taken to equal its "
            "rank, as in ComfyUI and diffusers. If you have that file, put it beside the LoRA."
        )
    if placed[0].trained_with("split_qkv"):
        yield (
            "It was trained with split_qkv, which saves attention layers at a third or a quarter "
            "of their trained strength. They are fused as saved, as ComfyUI loads them."
        )
