"""A small Flux-shaped model and two LoRAs of random weights, to try the app without a download."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .dtypes import DType
from .errors import refusing_os_errors
from .families import DIFFUSERS, open_model
from .geometry import Shape
from .storage.safetensors_format import make_header

_WIDTH = 128
_DOUBLE_BLOCKS, _SINGLE_BLOCKS = 4, 6
# Each layer's outputs and inputs, in widths.
_STREAM = {
    "mod.lin": (6, 1),
    "attn.qkv": (3, 1),
    "attn.proj": (1, 1),
    "mlp.0": (4, 1),
    "mlp.2": (1, 4),
}
_SINGLE = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}


def make_example(folder: Path) -> list[Path]:
    """Write the model, a diffusers-named LoRA and a kohya-named one, and give their paths."""
    names = ("tiny-flux", "watercolour", "fine-detail")
    model, style, detail = paths = [folder / f"{name}.safetensors" for name in names]
    _write(model, _model_shapes(), {})
    flux = open_model(model).components[0]

    shapes: dict[str, Shape] = {}
    for key, weight in flux.view(DIFFUSERS).items():
        if ".attn." in key and len(weight.shape) == 2:
            layer = "transformer." + key.removesuffix(".weight")
            shapes[f"{layer}.lora_A.weight"] = (16, weight.shape[1])
            shapes[f"{layer}.lora_B.weight"] = (weight.shape[0], 16)
    _write(style, shapes, {"modelspec.trigger_phrase": "watercolour, soft wash"})

    shapes = {}
    for key, weight in flux.view(flux.layout).items():
        if key.startswith("double_blocks") and "_mod." not in key and len(weight.shape) == 2:
            layer = "lora_unet_" + key.removesuffix(".weight").replace(".", "_")
            shapes[f"{layer}.lora_down.weight"] = (8, weight.shape[1])
            shapes[f"{layer}.lora_up.weight"] = (weight.shape[0], 8)
    _write(detail, shapes, {"ss_network_module": "networks.lora_flux", "ss_network_dim": "8"})
    return paths


def _model_shapes() -> dict[str, Shape]:
    layers: dict[str, Shape] = {
        "img_in": (_WIDTH, 64),
        "txt_in": (_WIDTH, 256),
        "final_layer.linear": (64, _WIDTH),
        "final_layer.adaLN_modulation.1": (2 * _WIDTH, _WIDTH),
    }
    for embedder in ("time_in", "vector_in", "guidance_in"):
        layers[f"{embedder}.in_layer"] = (_WIDTH, 256)
        layers[f"{embedder}.out_layer"] = (_WIDTH, _WIDTH)
    streams = [f"double_blocks.{n}.{s}_" for n in range(_DOUBLE_BLOCKS) for s in ("img", "txt")]
    singles = [f"single_blocks.{n}." for n in range(_SINGLE_BLOCKS)]
    shapes: dict[str, Shape] = {}
    for prefixes, block, norm in ((streams, _STREAM, "attn.norm"), (singles, _SINGLE, "norm")):
        for prefix in prefixes:
            layers |= {prefix + name: (o * _WIDTH, i * _WIDTH) for name, (o, i) in block.items()}
            shapes |= {f"{prefix}{norm}.{side}_norm.scale": (128,) for side in ("query", "key")}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _write(path: Path, shapes: Mapping[str, Shape], metadata: Mapping[str, str]) -> None:
    random = np.random.default_rng(len(shapes))
    header = make_header(((key, shape, DType.BF16) for key, shape in shapes.items()), metadata)
    with refusing_os_errors(path, "write it"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            stream.write(header)
            for shape in shapes.values():
                values = 0.02 * random.standard_normal(shape, np.float32)
                stream.write((values.view(np.uint32) >> 16).astype("<u2").tobytes())
