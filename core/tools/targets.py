"""What each dialect calls a model's layers, and in which layout."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..adapters.dialects import PEFT_PREFIX
from ..adapters.layer import as_matrix
from ..errors import RefusalError
from ..families import DIFFUSERS, NATIVE, Component, Model
from ..families.patterns import underscored
from ..geometry import Mosaic

_TABLE = re.compile(
    r"(^|\.)(embed_(tokens|positions)|(word|token|token_type|position)_embeddings?|wte|wpe|shared"
    r"|relative_attention_bias)\.weight$"
)
_EARLY_SD = ("sd1", "sd2")
_UNETS = (*_EARLY_SD, "sdxl", "sdxl_refiner")
RUN_TIME_LAYOUTS = ("runtime5", "runtime", "with_head")
_KOHYA = {
    **{"denoiser": "unet", "other": "unet", "vae": "vae", "text": "te", "clip_h": "te"},
    **{"clip_l": "te1", "clip_g": "te2", "t5": "te3"},
}


class Target(NamedTuple):
    """One of a model's parameters. `view` is [out, in, kernel…], even if it is stored `turned`."""

    prefix: str
    name: str
    view: Mosaic
    turned: bool

    @property
    def module(self) -> str:
        """Without the prefix. A parameter that is no weight or bias keeps its whole name."""
        return self.name.removesuffix(".bias" if self.is_bias else ".weight")

    @property
    def layer(self) -> str:
        is_flat = self.prefix.endswith("_")
        return self.prefix + (underscored(self.module) if is_flat else self.module)

    @property
    def is_bias(self) -> bool:
        return self.name.endswith(".bias")

    @property
    def is_table(self) -> bool:
        return len(self.view.shape) == 2 and bool(_TABLE.search(self.name))

    @property
    def takes_factors(self) -> bool:
        return self.name.endswith(".weight") and self.matrix[1] > 1

    @property
    def matrix(self) -> tuple[int, int]:
        return as_matrix(self.view.shape)


def find_targets(
    model: Model, keys: frozenset[str], dialect: str, layout: str | None, *, is_folder: bool
) -> list[Target]:
    """The parameters that hold any of these keys. `layout` is the main component's."""
    components = [each for each in model.components if not keys.isdisjoint(each.keys)]
    if is_folder and len(components) > 1:
        raise RefusalError(
            f"a peft folder is for one model, and this LoRA changes {len(components)}: "
            + ", ".join(each.role for each in components),
            remedy="End the output's name in .safetensors.",
        )
    targets: list[Target] = []
    for component in components:
        own = layout if component is model.components[0] else None
        prefix = PEFT_PREFIX if is_folder else _prefix(model, component, dialect)
        targets += _targets(component, own or _layout(component, dialect), prefix, keys)
    named: dict[tuple[str, bool], Target] = {}
    for target in targets:
        if named.setdefault((target.layer, target.is_bias), target) is not target:
            raise RefusalError(
                f"two of the model's layers would both be called {target.layer}",
                file=model.checkpoint.path,
                remedy="Use one component's own file or folder as the model.",
            )
    return targets


def _targets(
    component: Component, layout: str, prefix: str, keys: frozenset[str]
) -> Iterator[Target]:
    for name, view in component.checked_view(layout).items():
        if not keys.isdisjoint(view.sources):
            turned = len(view.shape) == 2 and component.is_transposed(view.sources[0])
            # kohya has no name for other parameters, and ComfyUI finds them under its own.
            is_other = prefix == "lora_unet_" and not name.endswith((".weight", ".bias"))
            own = "diffusion_model." if is_other else prefix
            yield Target(own, name, view.permute((1, 0)) if turned else view, turned)


def _layout(component: Component, dialect: str) -> str:
    if component.family is None:
        return component.layout
    if component.role in ("language", "text"):
        wanted = RUN_TIME_LAYOUTS if dialect == "peft" else ()
    elif component.role != "denoiser" or dialect == "peft":
        wanted = (DIFFUSERS,)
    else:
        is_early = dialect == "kohya" and component.family.name in _EARLY_SD
        wanted = (DIFFUSERS if is_early else NATIVE,)
    return next((each for each in wanted if each in component.layouts), component.layout)


def _prefix(model: Model, component: Component, dialect: str) -> str:
    role, main = component.role, model.components[0].family
    family = main.name if main else ""
    if dialect == "kohya":
        if role == "language":
            return "lycoris_"
        return "lora_te_" if role == "clip_l" and family in _EARLY_SD else f"lora_{_KOHYA[role]}_"
    if role in ("language", "other"):
        return PEFT_PREFIX if dialect == "peft" else ""
    if role == "vae":
        return "vae."
    if dialect == "comfy":
        if role == "denoiser":
            return "diffusion_model."
        if component.prefix.startswith("text_encoders."):
            return f"text_encoders.{component.prefix.split('.')[1]}.transformer."
        return f"text_encoders.{'t5xxl' if role == 't5' else role}.transformer."
    weights = component.checkpoint.set_of(component.keys[0])
    if weights and weights.folder:
        return weights.prefix
    if role == "denoiser":
        return "unet." if family in _UNETS else "transformer."
    if role == "t5" and family in ("sd3", "hidream"):
        return "text_encoder_3."
    is_second = role == "clip_g" or (role == "t5" and family == "flux1")
    return "text_encoder_2." if is_second else "text_encoder."
