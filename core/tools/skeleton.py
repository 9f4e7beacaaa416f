"""As much of a model as its LoRAs reveal: names and shapes, with no values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from typing import Any, cast

from .. import aoa
from ..adapters import Adapter, Layer, kinds
from ..dtypes import DType
from ..errors import RefusalError
from ..families import NATIVE, Component, Family, Model, family_named, likely_families, programs
from ..families.family import Role
from ..families.patterns import spelled_out, underscored
from ..geometry import Mosaic, Shape
from ..plan.match_places import role_of
from ..storage import Checkpoint
from .targets import RUN_TIME_LAYOUTS

NEEDS_MODEL = "Name the model it was made for with --model."

Shapes = dict[str, Shape]

_NUMBER = re.compile(r"(?<=[._])\d+(?=[._]|$)")
_ENCODER_WORDS = re.compile(
    r"text_model|self_attn|(?:[qkvo]|out|gate|up|down)_proj|(?:final_)?layer_norm\d?|wi_\d"
    r"|(?:token|position)_embedding|text_projection|embed_tokens|relative_attention_bias|[^_]+"
)
_WHOLE_NAMES = (".scale", "modulation", "scale_shift_table")
_PROBE_ROWS, _PROBE_NUMBER = 55_440, "7"
_NOWHERE = Checkpoint(None, {})


def skeletons(
    adapters: Sequence[Adapter], family: str | None, *, as_named: bool = False
) -> list[Model]:
    """One for each family that the LoRAs may be made for, or `as_named` one of no family."""
    by_role: dict[str, list[list[Layer]]] = {}
    for adapter in adapters:
        own: dict[str, list[Layer]] = {}
        for layer in adapter.layers:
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
            models.append(_model(each, main, encoders))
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
    is_known = any(_is_listed(family, f"{module}.weight") for module in modules)
    if not is_known and (likely := _families(main)[0]) and likely is not family:
        raise RefusalError(
            f"its layers are those of {likely.title}, not of {family.title}",
            file=adapter.checkpoint.path,
            remedy="Choose the family that it was made for.",
        )


def _families(main: Sequence[Sequence[Layer]]) -> Sequence[Family | None]:
    sizes = {layer.address.module: kinds.size(layer) for layers in main for layer in layers}
    modules = {name: (size.outputs or None, size.inputs or None) for name, size in sizes.items()}
    likely = likely_families(modules) if modules else ()
    # Language models' layers are named alike, and with no sign of more their names should stay.
    plain = [each for each in likely if set(each.layouts).isdisjoint(RUN_TIME_LAYOUTS)]
    return plain or likely or [None]


def _model(
    family: Family | None, main: Sequence[Sequence[Layer]], encoders: Mapping[str, Shapes]
) -> Model:
    every = [layer.address for layers in main for layer in layers]
    dotted = {underscored(each.module): each.module for each in every if not each.flat}

    def with_dots(flat: str) -> str:
        return dotted.get(flat) or (_dotted(family, flat) if family else flat)

    shapes = [_shapes(layers, with_dots) for layers in main]
    role = family.role if family else "denoiser" if any(each.role for each in every) else "other"
    own = _union(_native(family, each) for each in shapes) if family else _union(shapes)
    if family and own:
        for layout in family.layouts:
            own = _always_there(family, layout) | own
            _check_depth(family, layout, own)
    parts = [(role, family, "", own)] if own else []
    parts += [(name, None, "", each) for name, each in encoders.items()]
    # Encoders name their layers alike, so each has a prefix that only its keys carry.
    tensors: Any = {}
    checkpoint, components = Checkpoint(None, tensors), []
    for index, (name, kin, _, each) in enumerate(parts):
        prefix = f"{name}." if index or not own else ""
        mosaics = _mosaics({prefix + key: shape for key, shape in each.items()})
        tensors |= mosaics
        components.append(Component(checkpoint, cast(Role, name), kin, NATIVE, prefix, (*mosaics,)))
    return Model(checkpoint, tuple(components))


def _mosaics(shapes: Shapes) -> dict[str, Mosaic]:
    return {name: Mosaic.whole(name, shape, DType.F32) for name, shape in shapes.items()}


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


def _dotted(family: Family, flat: str) -> str:
    outline = _outlines(family).get(_NUMBER.sub("0", flat))
    if outline is None:
        return flat
    numbers = iter(_NUMBER.findall(flat))
    return _NUMBER.sub(lambda _: next(numbers), _native_spelling(family, outline))


@lru_cache(maxsize=64)
def _outlines(family: Family) -> dict[str, str]:
    patterns = spelled_out(family.adapters.modules)
    names = (_NUMBER.sub("0", each.replace("$N", "0")) for each in patterns)
    return {underscored(name): name for name in names}


@lru_cache(maxsize=1024)
def _native_spelling(family: Family, module: str) -> str:
    """Two layouts may differ only in their dots, as in img_attn.qkv and img_attn_qkv."""
    probe = {f"{module}.weight": (_PROBE_ROWS, _PROBE_ROWS)}
    for layout in family.layouts:
        for name in _run(family, layout, probe, reverse=True) or ():
            if name not in probe and underscored(name) == underscored(f"{module}.weight"):
                return name.removesuffix(".weight")
    return module


def _is_listed(family: Family, name: str) -> bool:
    return _NUMBER.sub("0", underscored(name.rpartition(".")[0])) in _outlines(family)


def _native(family: Family, shapes: Shapes) -> Shapes:
    """A layout is the LoRA's if undoing it renames more than applying it does."""
    best, most = shapes, 0
    for layout in filter(family.program, family.layouts):
        filled = dict(_siblings(family, layout, shapes)) | shapes
        undone, applied = (_run(family, layout, filled, reverse=way) for way in (True, False))
        if undone is None:
            if applied and applied.keys() >= filled.keys():
                raise RefusalError(f"it has only part of a layer that {family.title} joins")
            continue
        # Undoing the stacking of experts would also rename a model that has none.
        new = undone.keys() - filled.keys()
        if family.role == "language" and not any(_is_listed(family, name) for name in new):
            continue
        renamed = len(shapes.keys() - undone.keys())
        if renamed > max(most, len(shapes.keys() - (applied or shapes).keys())):
            best, most = undone, renamed
    return best


def _run(family: Family, layout: str, shapes: Shapes, *, reverse: bool = False) -> Shapes | None:
    with suppress(programs.MisfitError):
        shapes = _always_there(family, layout, reverse=reverse) | shapes
        result = programs.run(family, layout, _mosaics(shapes), _NOWHERE, reverse=reverse)
        return {name: mosaic.shape for name, mosaic in result.items()}
    return None


def _always_there(family: Family, layout: str, *, reverse: bool = False) -> Shapes:
    """Stand-ins for the tensors that the layout's program names outright, and so cannot lack."""
    plain = [each for each in programs.parsed(family, layout).statements if not each.is_pattern]
    return {name.text: (1,) for each in plain for name in (each.right if reverse else each.left)}


def _check_depth(family: Family, layout: str, shapes: Shapes) -> None:
    """A program may treat the last block apart, and a LoRA's last need not be the model's."""
    program = programs.parsed(family, layout)
    lines = {
        each.line
        for each in program.statements
        if any(span.start < 0 for spans in each.options.bounds.values() for span in spans)
    }
    if lines and not lines <= set(aoa.evaluate(program, _mosaics(shapes)).idle_lines):
        raise RefusalError(f"{family.title}'s last block is unlike the others")


def _siblings(family: Family, layout: str, shapes: Shapes) -> Iterator[tuple[str, Shape]]:
    """The other parts of each fused weight that the LoRA has a part of."""
    for name, shape in shapes.items():
        module, _, parameter = name.rpartition(".")
        if (number := _NUMBER.search(module)) and shape:
            outline = _NUMBER.sub(_PROBE_NUMBER, module, count=1)
            for sibling, ratio in _splits(family, layout).get(outline, {}).items():
                own = _NUMBER.sub(number[0], sibling, count=1)
                yield f"{own}.{parameter}", (int(shape[0] * ratio), *shape[1:])


@lru_cache(maxsize=64)
def _splits(family: Family, layout: str) -> dict[str, dict[str, Fraction]]:
    """For each part that the layout cuts from a weight, how tall all parts are beside it."""
    splits = {}
    for pattern in (each for each in spelled_out(family.adapters.modules) if "$N" in each):
        probe = {f"{pattern.replace('$N', _PROBE_NUMBER)}.weight": (_PROBE_ROWS, _PROBE_ROWS)}
        parts = (_run(family, layout, probe) or {}).items()
        rows = {name.removesuffix(".weight"): shape[0] for name, shape in parts if shape != (1,)}
        if len(rows) > 1:
            splits |= {a: {b: Fraction(rows[b], rows[a]) for b in rows} for a in rows}
    return splits
