"""Folding each scaled weight's tensors into one, by names, types, markers and config together."""

from __future__ import annotations

import json
from collections.abc import Mapping
from math import prod
from typing import Any

from ...dtypes import DType
from ...errors import RefusalError
from ...geometry import Shape
from ..small_values import read_small
from ..tensors import CODES, QuantisedTensor, Stored
from . import foreign
from .scaled import (
    FLUX_FP8_API,
    LAYER_METADATA,
    MARKER,
    SCALE,
    SCALE_INV,
    SCALE_WEIGHT,
    WEIGHT_SCALE,
    WHOLE,
    LayerEntry,
    Marker,
    Naming,
    ScaledCodec,
    beside,
    module_of,
    scaled_matrix,
)

COMFY_QUANT = "comfy_quant"
QUANTISATION_CONFIG = "quantization_config"
_COMPANIONS = (
    COMFY_QUANT,
    "scale_input",
    "input_scale",
    "input_scale_reciprocal",
    "input_scale_ub",
    "input_zero_point",
    "output_scale",
    "activation_scale",
)
_CODE_TYPES = (DType.F8_E4M3, DType.F8_E5M2, DType.I8)
_SCALE_TYPES = (DType.F32, DType.BF16, DType.F16)
POWER_TYPES = (DType.U8, DType.F8_E8M0)
"""Scales of these types are 2^(byte − 127)."""
_COMFY_PREFIXES = ("", "model.diffusion_model.")
_USUAL_BLOCK = (128, 128)


def fold_scales(
    tensors: Mapping[str, Stored], metadata: Mapping[str, str], config: Mapping[str, Any] | None
) -> Mapping[str, Stored]:
    """The tensors with each quantised weight as one, in its place and under its usual name."""
    settings = (config or {}).get(QUANTISATION_CONFIG)
    settings = settings if isinstance(settings, dict) else {}
    foreign.check_config(settings)
    # No scale, marker or sign of quantisation has these endings, and nearly every other key has.
    unusual = {key: each for key, each in tensors.items() if not key.endswith((".weight", ".bias"))}
    entries = _layer_entries(unusual, metadata)
    foreign.check_names(unusual)
    if not unusual:
        return tensors
    marks = sorted((key for key in unusual if key.endswith(MARKER)), key=len, reverse=True)
    markers = [Marker(key.removesuffix(MARKER), tensors[key]) for key in marks]
    configured_block = _configured_block(settings)
    folded: dict[str, tuple[str, QuantisedTensor]] = {}
    used: set[str] = set()
    for stored, codes in tensors.items():
        if codes.dtype.bits > 8 or not (found := _naming(stored, tensors)):
            continue
        key, naming = found
        scale = tensors[beside(key, naming.scale)]
        _check_types(stored, codes, scale, naming)
        zero = tensors.get(beside(key, naming.zero)) if naming.zero else None
        block = configured_block or (_USUAL_BLOCK if naming is SCALE_INV else None)
        codec = ScaledCodec(
            codes.dtype,
            naming,
            _group(stored, codes.shape, scale.shape, block),
            scale.shape,
            scale.dtype,
            zero.dtype if zero else None,
            next((each for each in markers if key.startswith(each.prefix)), None),
            entries.get(module_of(key)),
        )
        weight, own_keys = _gathered(key, codes.shape, codec, tensors)
        folded[stored] = key, weight
        used.update(own_keys)
    if folded:
        tensors = dict(
            folded.get(key) or (key, tensor)
            for key, tensor in tensors.items()
            if key in folded or key not in used
        )
    foreign.refuse_stray_scales(tensors, moving_only=True)
    return tensors


def _gathered(
    key: str, shape: Shape, codec: ScaledCodec, tensors: Mapping[str, Stored]
) -> tuple[QuantisedTensor, list[str]]:
    """The weight, and the stored keys that it stands for."""
    parts = codec.parts(key, shape)
    for role, part in parts.items():
        found = tensors.get(part.key)
        if not found or (role != CODES and prod(found.shape) != prod(codec.scale_shape)):
            raise RefusalError(f"{part.key} is missing, or does not fit {parts[SCALE].key}")
    endings = (*_COMPANIONS, "weight") if codec.naming.codes else _COMPANIONS
    companions = {e: tensors[beside(key, e)] for e in endings if beside(key, e) in tensors}
    keys = [*(part.key for part in parts.values()), *(beside(key, each) for each in companions)]
    if codec.marker:
        keys.append(codec.marker.prefix + MARKER)
    own = {role: tensors[part.key] for role, part in parts.items()}
    return QuantisedTensor(shape, codec, own, companions), keys


def _naming(key: str, tensors: Mapping[str, Stored]) -> tuple[str, Naming] | None:
    if f".{key}".endswith(f".{FLUX_FP8_API.codes}"):
        key = key.removesuffix(FLUX_FP8_API.codes) + "weight"
        return (key, FLUX_FP8_API) if beside(key, FLUX_FP8_API.scale) in tensors else None
    namings = (WEIGHT_SCALE, SCALE_INV, SCALE_WEIGHT)
    return next(((key, each) for each in namings if beside(key, each.scale) in tensors), None)


def _check_types(key: str, codes: Stored, scale: Stored, naming: Naming) -> None:
    sign = f"{key} is {codes.dtype.label} with {scale.dtype.label} scales"
    is_packed = codes.dtype in (DType.U8, DType.F4)
    if is_packed and scale.dtype.bits == 8:
        raise foreign.unknown("mxfp4" if scale.dtype in POWER_TYPES else "nvfp4", sign)
    if codes.dtype is DType.I8 and naming is SCALE_INV:
        raise foreign.unknown("packed fp4", sign)
    if scale.dtype in POWER_TYPES and naming is not SCALE_INV:
        raise foreign.unknown("mxfp8", sign)
    if codes.dtype not in _CODE_TYPES or scale.dtype not in (*_SCALE_TYPES, *POWER_TYPES):
        raise foreign.unknown("an unknown method", sign)


def _layer_entries(
    tensors: Mapping[str, Stored], metadata: Mapping[str, str]
) -> dict[str, LayerEntry]:
    """Check ComfyUI's word on each layer, and give what the metadata says by module."""
    described = {key: each for key, each in tensors.items() if key.endswith(f".{COMFY_QUANT}")}
    for key, text in read_small(described).items():
        foreign.check_comfy_layer(key, _parsed(text.astype("uint8").tobytes(), key))
    if LAYER_METADATA not in metadata:
        return {}
    layers = _parsed(metadata[LAYER_METADATA], LAYER_METADATA).get("layers")
    if not isinstance(layers, dict):
        return {}
    entries = {}
    for layer, entry in layers.items():
        foreign.check_comfy_layer(layer, {"format": entry} if isinstance(entry, str) else entry)
        for prefix in _COMFY_PREFIXES:
            entries.setdefault(f"{prefix}{layer}.", LayerEntry(json.dumps(entry), prefix))
    return entries


def _parsed(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise RefusalError(f"{name} should describe the quantisation, but is not a JSON object")
    return value


def _configured_block(settings: Mapping[str, Any]) -> Shape | None:
    blocks: list[Any] = [settings.get("weight_block_size")]
    schemes = settings.get("config_groups")
    for scheme in schemes.values() if isinstance(schemes, dict) else ():
        if isinstance(scheme, dict) and isinstance(scheme.get("weights"), dict):
            blocks.append(scheme["weights"].get("block_structure"))
    for block in blocks:
        is_pair = isinstance(block, list) and len(block) == 2
        if is_pair and all(type(length) is int and length > 0 for length in block):
            return tuple(block)
    return None


def _group(key: str, shape: Shape, scales: Shape, block: Shape | None) -> tuple[int, int]:
    """How many rows and columns share a scale."""
    rows, columns = scaled_matrix(shape)
    if prod(scales) == 1 and not (block and len(scales) == 2):
        return WHOLE, WHOLE
    stacked = len(shape) == len(scales) == 3
    down = prod(scales[: 1 + stacked])
    across = prod(scales) // max(1, down)
    each = (shape[1], scales[1]) if stacked else (rows, down)
    choices = [(1, WHOLE)] if across == 1 else []
    choices += [block] if block else []
    if down == rows and across and columns % across == 0:
        choices.append((1, columns // across))
    choices.append(_USUAL_BLOCK)
    if down and across and rows % down == columns % across == 0:
        choices.append((rows // down, columns // across))
    for height, width in choices if prod(shape) else ():
        fits = (-(-rows // height), -(-columns // width)) == (down, across)
        if fits and not (stacked and each[0] != height * each[1]):
            return height, width
    if prod(scales) == 1:
        return WHOLE, WHOLE
    raise RefusalError(
        f"{key} is {list(shape)}, which its scales of {list(scales)} do not divide into blocks",
        remedy="Open the model's folder, whose config.json gives the block size.",
    )
