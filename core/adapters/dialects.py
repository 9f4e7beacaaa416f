"""The start of a layer's name: who wrote it, and which component of a model it means."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

COMPONENT_TITLES = {
    "denoiser": "diffusion model",
    "language": "language model",
    "clip_l": "CLIP-L text encoder",
    "clip_g": "CLIP-G text encoder",
    "clip_h": "CLIP-H text encoder",
    "t5": "T5 text encoder",
    "text": "text encoder",
    "vae": "VAE",
    "other": "model",
}


class Address(NamedTuple):
    """`module` follows the producer's `prefix`. When `flat`, its dots were written as underscores.

    `role` is the component that the prefix names, if any, and `folder` is what diffusers calls it.
    """

    prefix: str
    module: str
    flat: bool
    role: str | None
    folder: str | None


class _Prefix(NamedTuple):
    dialect: str
    role: str | None = None
    folder: str | None = None


PEFT_PREFIX = "base_model.model."
_PREFIXES = {
    "lora_unet_": _Prefix("kohya", "denoiser"),
    "lora_unet__": _Prefix("Wan Fun", "denoiser"),
    "lora_transformer_": _Prefix("OneTrainer", "denoiser"),
    "lora_te_": _Prefix("kohya", "text", "text_encoder"),
    "lora_te1_": _Prefix("kohya", "text", "text_encoder"),
    "lora_te2_": _Prefix("kohya", "text", "text_encoder_2"),
    "lora_te3_": _Prefix("kohya", "text", "text_encoder_3"),
    "lora_vae_": _Prefix("kohya", "vae", "vae"),
    "lycoris_": _Prefix("LyCORIS"),
    "unet.": _Prefix("diffusers", "denoiser", "unet"),
    "transformer.": _Prefix("diffusers", "denoiser", "transformer"),
    "transformer_2.": _Prefix("diffusers", "denoiser", "transformer_2"),
    "text_encoder.": _Prefix("diffusers", "text", "text_encoder"),
    "text_encoder_2.": _Prefix("diffusers", "text", "text_encoder_2"),
    "text_encoder_3.": _Prefix("diffusers", "text", "text_encoder_3"),
    "vae.": _Prefix("diffusers", "vae", "vae"),
    "diffusion_model.": _Prefix("ComfyUI", "denoiser"),
    "model.diffusion_model.": _Prefix("ComfyUI", "denoiser"),
    "pipe.dit.": _Prefix("DiffSynth", "denoiser"),
    "": _Prefix("unprefixed"),
}
_START = re.compile(
    rf"(?:{re.escape(PEFT_PREFIX)})?"
    r"(?:text_encoders\.(?P<encoder>\w+)\.(?:transformer\.)?"
    rf"|(?P<known>{'|'.join(map(re.escape, sorted(_PREFIXES, key=len, reverse=True)))}))"
)
_CLIP = re.compile(r"text_model[._]|encoder[._]layers[._]|text_projection|embeddings[._]")
_T5 = re.compile(r"encoder[._](block[._]|embed_tokens|final_layer_norm)|shared$")
_OLD_DIFFUSERS = re.compile(r"(?:\.processor)?\.(to_q|to_k|to_v|to_out|add_[kv]_proj)(?:_lora)?$")
_XLABS = re.compile(r"\.processor\.(qkv|proj)_lora([12]?)$")
_TRAINERS = {"musubi": "musubi-tuner", "ai-toolkit": "ai-toolkit", "simpletuner": "SimpleTuner"}
_MUSUBI_NETWORKS = ("wan", "framepack", "qwen_image", "flux_2", "zimage", "hv_1_5", "kandinsky")


@lru_cache(maxsize=4096)  # the LoRAs of a stack share their names
def address_of(name: str) -> Address:
    start = _START.match(name)
    assert start  # the empty prefix matches any name
    module = name[start.end() :]
    if encoder := start["encoder"]:
        role = encoder if encoder in COMPONENT_TITLES else "text"
        is_t5 = "t5" in encoder or _T5.match(module)
        return Address(start[0], module, False, "t5" if is_t5 else role, None)
    known = start["known"]
    _, role, folder = _PREFIXES[known]
    if start[0] != known and folder == "transformer":
        role = folder = None  # GPT-2 and its kin have a module of this name
    module = module.removeprefix(PEFT_PREFIX)  # a peft model saved as a pipeline's component
    if role == "text":
        if _CLIP.match(module):
            role = "clip_l" if folder == "text_encoder" else "clip_g"
        elif _T5.match(module):
            role = "t5"
    if module.endswith("_lora") or ".processor." in module:
        module = _from_processor(module, role)
    return Address(known, module, known.endswith("_"), role, folder)


def is_encoder_name(module: str) -> bool:
    return bool(_CLIP.match(module) or _T5.match(module))


def _from_processor(module: str, role: str | None) -> str:
    """Old diffusers files name an attention processor's LoRA, not the layer it belongs to."""
    found = _OLD_DIFFUSERS.search(module)
    if not found:
        return module
    layer = found[1]
    if role in ("clip_l", "clip_g"):
        layer = f"{layer.removeprefix('to_')}_proj"
    return f"{module[: found.start()]}.{'to_out.0' if layer == 'to_out' else layer}"


def name_dialect(keys: Iterable[str], metadata: Mapping[str, str]) -> str:
    """The producer, from the metadata where it says, and otherwise from how most keys read."""
    network = metadata.get("ss_network_module", "")
    signature = f"{network} {metadata.get('software', '')}".lower()
    for sign, trainer in _TRAINERS.items():
        if sign in signature:
            return trainer
    if network.removeprefix("networks.lora_") in _MUSUBI_NETWORKS:
        return "musubi-tuner"
    if any(entry.startswith("ot_") for entry in metadata):
        return "OneTrainer"
    if "lycoris" in signature:
        return "LyCORIS"
    return Counter(map(_dialect_of, keys)).most_common(1)[0][0]


def _dialect_of(key: str) -> str:
    if key.startswith(PEFT_PREFIX):
        return "peft"
    if _XLABS.search(key.rsplit(".", 2)[0]):
        return "XLabs"
    if key.endswith((".down.weight", ".up.weight")):
        return "diffusers (old)"
    start = _START.match(key)
    if start and start["encoder"]:
        return "ComfyUI"
    known = start["known"] if start else ""
    return "DiffSynth" if not known and ".default." in key else _PREFIXES[known].dialect
