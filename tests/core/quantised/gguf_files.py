"""GGUF files written and read by the gguf package."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType


def write_gguf(path, architecture, tensors, describe=lambda writer: None):
    """`tensors` are (values, type). Values that are bytes are blocks already."""
    writer = gguf.GGUFWriter(path, architecture)
    describe(writer)
    for name, (values, kind) in tensors.items():
        values = values.float().numpy() if torch.is_tensor(values) else values
        data = values if values.dtype == np.uint8 else gguf.quantize(values, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_gguf(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def llama_cpp(program):
    return shutil.which(program) or pytest.skip(f"llama.cpp's {program} is not on PATH")


def permuted(weight, heads):
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape)


def write_llama(path, weights, config, kind, describe=lambda writer: None):
    """As llama.cpp's converter writes a Llama model."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {}
    for key, weight in weights.items():
        count = heads.get(key.split(".")[-2])
        tensors[names.get_name(key, (".weight", ".bias"))] = (
            permuted(weight, count) if count else weight,
            kind if weight.dim() == 2 else Type.F32,
        )

    def settings(writer):
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(heads["q_proj"])
        writer.add_head_count_kv(heads["k_proj"])
        writer.add_context_length(256)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(config.get("rope_theta", 1e4))
        describe(writer)

    return write_gguf(path, "llama", tensors, settings)


def write_smollm2(path, folder, kind):
    def vocabulary(writer):
        model = json.loads((folder / "tokenizer.json").read_text())["model"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)
        writer.add_add_bos_token(False)

    config = json.loads((folder / "config.json").read_text())
    return write_llama(path, load_file(folder / "model.safetensors"), config, kind, vocabulary)
