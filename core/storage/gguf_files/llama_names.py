"""llama.cpp's names and q/k row order, for the architectures whose conversion we know.

Any other keeps llama.cpp's names, so no adapter can land on rows in an unknown order.
"""

from __future__ import annotations

import re

from ...geometry import Mosaic
from ..faults import damaged
from .header import Header

_ENDS = {"token_embd": "model.embed_tokens", "output": "lm_head"}
_LINEARS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_LLAMA = _LINEARS | {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_INTERLEAVED = ("llama", "granite", "smollm3")
_BLOCKS = {
    **dict.fromkeys(_INTERLEAVED, _LLAMA),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl"), _LLAMA),
    "phi3": _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    # Gemma's norms are stored plus 1, so they are not the tensors that its adapters know.
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), _LINEARS),
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def is_language_model(header: Header) -> bool:
    return f"{header.architecture}.block_count" in header.fields or any(
        name.startswith(("blk.", "enc.blk.")) for name in header.entries
    )


def usual_name(architecture: str, name: str) -> str:
    """The name that transformers has for a tensor."""
    blocks, named = _BLOCKS.get(architecture), _NAME.fullmatch(name)
    if blocks is None or named is None:
        return name
    number, module, kind = named.groups()
    if number is not None:
        return f"model.layers.{number}.{blocks[module]}.{kind}" if module in blocks else name
    ends = _ENDS | ({"output_norm": "model.norm"} if "attn_norm" in blocks else {})
    return f"{ends[module]}.{kind}" if module in ends else name


def stored_names(header: Header) -> dict[str, str]:
    """By usual name. A head that was tied may get a tensor of its own."""
    architecture = header.architecture
    return {usual_name(architecture, name): name for name in (*header.entries, "output.weight")}


def interleaved_heads(header: Header, name: str) -> int | None:
    """The number of heads, if llama.cpp interleaves the two halves of each in this tensor."""
    named = _NAME.fullmatch(name)
    if header.architecture not in _INTERLEAVED or not named or named[2] not in ("attn_q", "attn_k"):
        return None
    counts = f"{header.architecture}.attention.head_count"
    heads = (named[2] == "attn_k" and header.value(f"{counts}_kv")) or header.value(counts)
    shape = header.entries[name].shape
    if type(heads) is not int or heads < 1 or not shape or shape[0] % (2 * heads):
        raise damaged(f"{name} is {list(shape)}, which does not fit {counts}")
    return heads


def interleave(mosaic: Mosaic, heads: int, *, undo: bool = False) -> Mosaic:
    half = mosaic.shape[0] // heads // 2
    within = (half, 2) if undo else (2, half)
    split = mosaic.reshape((heads, *within, mosaic.size // mosaic.shape[0]))
    return split.permute((0, 2, 1, 3)).reshape(mosaic.shape)
