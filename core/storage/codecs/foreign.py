"""Quantisations that Tensorweld cannot decode, recognised so that none passes for plain numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...dtypes import DType
from ...errors import RefusalError
from ..tensors import Stored

_SIGNS = {
    "bitsandbytes": (".absmax", "bitsandbytes__nf4", "bitsandbytes__fp4", ".SCB", ".weight_format"),
    "NVFP4": (".weight_scale_2", ".weight_global_scale"),
    "SVDQuant": (".wscales",),
    "compressed-tensors' activation order": (".weight_g_idx",),
    "GPTQ": (".g_idx",),
    "GPTQ or AWQ": (".qweight", ".qzeros"),
    "compressed-tensors' packed integers": (".weight_packed",),
    "compressed-tensors' sparse storage": (".bitmask", ".sparse_weight_packed"),
    "quanto": (".weight._data", ".weight._data._data"),
    "torchao": ("._weight_qdata",),
    "HQQ": (".W_q",),
    "EXL2": (".q_weight",),
    "EXL3": (".trellis",),
}
_ENDINGS = tuple(ending for endings in _SIGNS.values() for ending in endings)
_SCALES = (".weight_scale", ".weight_scale_inv", ".scale_weight", ".comfy_quant", ".float8_data")
_OTHER_SCALE = re.compile(r"(.*\.)(?:(?:w|weight)[._]*)?scales?(?:_inv|_factor)?")
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_PLAIN_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense")
_TITLES = {"gptq": "GPTQ", "awq": "AWQ", "nvfp4": "NVFP4", "mxfp8": "MXFP8", "mxfp4": "MXFP4"}
_COMFY_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")


def unknown(name: object, sign: str) -> RefusalError:
    title = _TITLES.get(str(name), str(name)[:80])
    return RefusalError(
        f"the weights are quantised with {title} ({sign}), which Tensorweld cannot decode",
        remedy="Fuse into the model's bf16, fp8 or GGUF release, and quantise the result.",
    )


def check_config(config: Mapping[str, Any]) -> None:
    method = config.get("quant_method")
    if method is not None and method not in _METHODS:
        raise unknown(method, "quant_method in config.json")
    if config.get("transform_config"):
        raise unknown("rotated weights", "transform_config in config.json")
    for part in (config, config.get("sparsity_config")):
        if isinstance(part, dict) and (part.get("format") or "dense") not in _PLAIN_FORMATS:
            raise unknown(part["format"], "format in config.json")


def check_names(tensors: Mapping[str, Stored]) -> None:
    found = [key for key in tensors if key.endswith((*_ENDINGS, "_blocks"))]
    for name, endings in _SIGNS.items():
        if key := next((key for key in found if key.endswith(endings)), None):
            raise unknown(name, key)
    for key in found:
        if key.removesuffix("blocks") + "scales" in tensors:
            raise unknown("MXFP4", key)


def check_comfy_layer(layer: str, entry: object) -> None:
    if not isinstance(entry, dict) or entry.get("format") not in _COMFY_FORMATS:
        name = entry.get("format") if isinstance(entry, dict) else None
        raise unknown(name or "a ComfyUI format that has no name", layer)
    for part in (entry, entry.get("params")):
        if isinstance(part, dict) and part.get("convrot"):
            raise unknown("rotated int8", f"convrot on {layer}")


def refuse_stray_scales(
    tensors: Mapping[str, Stored], file: Path | None = None, *, moving_only: bool = False
) -> None:
    """Refuse scales that no known convention has claimed.

    A wide weight with a scale may or may not have been multiplied by it. That does not matter to a
    job that is `moving_only` bits.
    """
    for key in (key for key in tensors if "scale" in key or key.endswith(_SCALES)):
        named = _OTHER_SCALE.fullmatch(key)
        weight = tensors.get(f"{named[1]}weight") if named else None
        packed = weight and (weight.dtype.bits <= 8 or weight.dtype in (DType.U32, DType.I32))
        if weight and not packed and moving_only:
            continue
        if key.endswith(_SCALES) or (weight and packed and len(weight.shape) > 1):
            raise RefusalError(
                f"{key} is a stray scale: it fits no quantisation that Tensorweld knows",
                file=file,
                remedy="Fuse into the model's bf16 release, or one in a documented convention.",
            )
