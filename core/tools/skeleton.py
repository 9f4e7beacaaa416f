"""As much of a model as its LoRAs reveal: names and shapes, with no values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from ..adapters import Adapter, Layer, kinds
from ..errors import RefusalError
from ..families import NATIVE, Component, Family, Model, family_named
from ..families.family import Role
from ..families.patterns import underscored
from ..plan.match import families_of, role_of
from ..storage import Checkpoint
from .probing import (
    Shapes,
    always_there,
    as_mosaics,
    check_depth,
    dotted_name,
    in_native_layout,
    is_listed,
)
from .targets import RUN_TIME_LAYOUTS

NEEDS_MODEL = "Name the model it was made for with --model."

_ENCODER_WORDS = re.compile(
    r"text_model|self_attn|(?:[qkvo]|out|gate|up|down)_proj|(?:final_)?layer_norm\d?|wi_\d"
    r"|(?:token|position)_embedding|text_projection|embed_tokens|relative_attention_bias|[^_]+"
)
_BLOCK_LIST = re.compile(r".*?\.(?=\d)")
_WHOLE_NAMES = (".scale", "modulation", "scale_shift_table")


def skeletons(
    adapters: Sequence[Adapter], family: str | None, layout: str | None, *, as_named: bool = False
) -> list[Model]:
    """One for each family that the LoRAs may be made for, or `as_named` one of no family."""
    by_role: dict[str, list[list[Layer]]] = {}
    for adapter in adapters:
        own: dict[str, list[Layer]] = {}
        for layer in adapter.layers:
            if layer.parameters:
                problem = f"{layer.name} does not show which parameter it changes, or its shape"
                raise RefusalError(problem, file=adapter.checkpoint.path, remedy=NEEDS_MODEL)
            own.setdefault(_role(layer), []).append(layer)
        for role, layers in own.items():
            by_role.setdefault(role, []).append(layers)
    main = by_role.pop("", [])
    encoders = {
        role: _union(_shapes(each, _dotted_encoder) for each in by_role[role]) for role in by_role
    }
    if family and not as_named:
        _check_family(family_named(family), main, adapters[0])
    models, faults = [], []
    for each in [None] if as_named else [family_named(family)] if family else _families(main):
        try:
            models.append(_model(each, main, encoders, layout))
        except RefusalError as fault:
            faults.append(fault)
    if not models:
        path = adapters[0].checkpoint.path
        problem = f"its layers do not show enough of the model: {faults[0].problem}"
        raise RefusalError(problem, file=path, remedy=NEEDS_MODEL)
    return models


def is_run_together(name: str) -> bool:
    """Whether this is one of kohya's names in which the dots could not be put back."""
    return "." not in name.removesuffix(".weight").removesuffix(".bias") and name.count("_") > 1


def _role(layer: Layer) -> str:
    role = role_of(layer)
    return "" if role in (None, "denoiser") else role


def _check_family(family: Family, main: Sequence[Sequence[Layer]], adapter: Adapter) -> None:
    """A family that knows none of the names would pass them through unconverted."""
    modules = [layer.address.module for layers in main for layer in layers]
    is_known = any(is_listed(family, f"{module}.weight") for module in modules)
    if not is_known and (likely := _families(main)[0]) and likely is not family:
        raise RefusalError(
            f"its layers are those of {likely.title}, not of {family.title}",
            file=adapter.checkpoint.path,
            remedy="Choose the family that it was made for.",
        )


def _families(main: Sequence[Sequence[Layer]]) -> Sequence[Family | None]:
    likely = families_of([layer for layers in main for layer in layers])
    # Language models' layers are named alike, and with no sign of more their names should stay.
    plain = [each for each in likely if set(each.layouts).isdisjoint(RUN_TIME_LAYOUTS)]
    return plain or likely or [None]


def _model(
    family: Family | None,
    main: Sequence[Sequence[Layer]],
    encoders: Mapping[str, Shapes],
    asked: str | None,
) -> Model:
    every = [layer.address for layers in main for layer in layers]
    dotted = {underscored(each.module): each.module for each in every if not each.flat}

    def with_dots(flat: str) -> str:
        return dotted.get(flat) or (dotted_name(family, flat) if family else flat)

    shapes: list[Shapes] = []
    for layers in main:
        if (own := _shapes(layers, with_dots)) not in shapes:
            shapes.append(own)
    role = family.role if family else "denoiser" if any(each.role for each in every) else "other"
    is_turned = any(each.says_transposed for layers in main for each in layers)
    if is_turned and not (family and family.transposed):
        raise RefusalError("some may be stored transposed (fan_in_fan_out)")
    if (
        family
        and role == "language"
        and not (asked or family.transposed)
        and _are_named_alike(shapes)
    ):
        # The names are those of the class and the version of transformers that will load it.
        family = None
    own = _union(in_native_layout(family, each) for each in shapes) if family else _union(shapes)
    if family and own:
        for layout in family.layouts:
            own = always_there(family, layout) | own
            check_depth(family, layout, own)
    parts = [(role, family, "", own)] if own else []
    parts += [(name, None, "", each) for name, each in encoders.items()]
    if not any(each for *_, each in parts):
        raise RefusalError("none gives its weight's shape")
    # Encoders name their layers alike, so each has a prefix that only its keys carry.
    tensors: Any = {}
    checkpoint, components = Checkpoint(None, tensors), []
    for index, (name, kin, _, each) in enumerate(parts):
        prefix = f"{name}." if index or not own else ""
        mosaics = as_mosaics({prefix + key: shape for key, shape in each.items()})
        tensors |= mosaics
        components.append(Component(checkpoint, cast(Role, name), kin, NATIVE, prefix, (*mosaics,)))
    return Model(checkpoint, tuple(components))


def _are_named_alike(loras: Sequence[Shapes]) -> bool:
    """Whether one of them has all the lists of blocks that the others have."""
    lists = [{found[0] for found in map(_BLOCK_LIST.match, each) if found} for each in loras]
    return set().union(*lists) in lists


def _union(parts: Iterable[Shapes]) -> Shapes:
    shapes: Shapes = {}
    for part in parts:
        shapes |= {name: max(shape, shapes.get(name, ())) for name, shape in part.items()}
    return shapes


def _shapes(layers: Iterable[Layer], with_dots: Callable[[str], str]) -> Shapes:
    shapes: Shapes = {}
    for layer in layers:
        address, tensors = layer.address, layer.tensors
        module = with_dots(address.module) if address.flat else address.module
        outputs, inputs, _ = kinds.size(layer)
        whole = tensors.get("diff") or tensors.get("w_norm") or kinds.saved_weight(layer)
        kernel = tensors.get("lora_mid") or tensors.get("lora_down") or tensors.get("lokr_w2")
        name = module if module.endswith(_WHOLE_NAMES) and whole else f"{module}.weight"
        if outputs and inputs and (kernel or not whole):
            shapes[name] = (outputs, inputs, *(kernel.shape[2:] if kernel else ()))
        elif whole:
            shapes[f"{module}.scale" if "scale" in tensors else name] = whole.shape
        if modulation := tensors.get("diff_m"):
            shapes[f"{module}.modulation"] = modulation.shape
        for bias in filter(None, map(tensors.get, ("diff_b", "b_norm", "lora_bias", "bias"))):
            shapes[f"{module}.bias"] = bias.shape
            shapes.setdefault(name, bias.shape)
    return shapes


def _dotted_encoder(flat: str) -> str:
    return ".".join(_ENCODER_WORDS.findall(flat))
