"""The few lines of torch that people write for each of the other jobs, as whole programs.

python -m tests.benchmarks.script_peers JOB OUTPUT INPUT...
"""

import os
import sys

import torch
from safetensors.torch import load_file, save_file


def narrow(model):
    return {k: t.to(torch.float8_e4m3fn) if t.dim() == 2 else t for k, t in model.items()}


def split_qkv(model):
    for key in [key for key in model if ".qkv." in key]:
        parts = model.pop(key).chunk(3)
        model |= {key.replace("qkv", n): part.clone() for n, part in zip("qkv", parts, strict=True)}
    return model


def merge(first, second):
    return {key: tensor.lerp_(second[key], 0.3) for key, tensor in first.items()}


def compare(first, second):
    return {key: (tensor.float() - second[key].float()).norm() for key, tensor in first.items()}


def stack_ranks(*loras):
    return {key: torch.cat([each[key] for each in loras], int("lora_B" in key)) for key in loras[0]}


def to_kohya(lora):
    def renamed(key):
        module, factor = key.removeprefix("diffusion_model.").split(".lora_")
        return (
            f"lora_unet_{module.replace('.', '_')}.lora_{'up' if 'B' in factor else 'down'}.weight"
        )

    return {renamed(key): tensor for key, tensor in lora.items()}


def rename(model):
    return {key.replace("layers.", "blocks."): tensor for key, tensor in model.items()}


if __name__ == "__main__":
    name, output, *inputs = sys.argv[1:]
    jobs = (narrow, split_qkv, merge, compare, stack_ranks, to_kohya, rename)
    save_file({job.__name__: job for job in jobs}[name](*map(load_file, inputs)), output)
    with open(output, "rb") as written:  # noqa: PTH123
        os.fsync(written.fileno())
