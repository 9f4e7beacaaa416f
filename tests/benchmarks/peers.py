"""The load-everything methods that other tools use, as whole programs.

python -m tests.benchmarks.peers METHOD MODEL OUTPUT STRENGTH LORA...
"""

import os
import sys

import torch
from safetensors.torch import load_file, save_file

# Without its instructions, a bf16 matmul is many times slower than one in fp32.
HAS_BF16 = os.environ.get("ONEDNN_MAX_CPU_ISA") != "AVX2"


def products(key, loras, strength, dtype, device):
    module = f"diffusion_model.{key.removesuffix('.weight')}"
    return [
        (lora[f"{module}.lora_B.weight"].to(device, dtype) * strength)
        @ lora[f"{module}.lora_A.weight"].to(device, dtype)
        for lora in loras
        if f"{module}.lora_A.weight" in lora
    ]


def stack_sum_add(weights, loras, strength):
    """A bf16 matmul for each LoRA, then stack, sum and add, into new tensors."""
    fused = {}
    for key, weight in weights.items():
        updates = products(key, loras, strength, torch.bfloat16, weight.device)
        fused[key] = weight + torch.stack(updates).sum(0) if updates else weight.clone()
    return fused


def add_in_place(weights, loras, strength):
    for key, weight in weights.items():
        dtype = torch.bfloat16 if weight.dtype is torch.bfloat16 and HAS_BF16 else torch.float32
        for update in products(key, loras, strength, dtype, weight.device):
            weight += update
    return weights


def round_stochastically(weights, loras, strength):
    """A lean stochastic rounding to e4m3: noise of one grid step, then torch's cast."""
    for key, weight in weights.items():
        if updates := products(key, loras, strength, torch.bfloat16, weight.device):
            scale = weights.get(f"{key}_scale")
            exact = weight.float() if scale is None else weight.float().mul_(scale)
            for update in updates:
                exact += update
            if scale is not None:
                scale.copy_(exact.abs().max() / 448)
                exact /= scale
            step = (exact.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2**-6)
            exact.addcmul_(torch.rand_like(exact).sub_(0.5), step, value=1 / 8)
            weights[key] = exact.clamp_(-448, 448).to(torch.float8_e4m3fn)
    return weights


if __name__ == "__main__":
    method, model, output, strength, *loras = sys.argv[1:]
    fuse = {"bf16": add_in_place, "fp8": round_stochastically}[method]
    save_file(fuse(load_file(model), [load_file(path) for path in loras], float(strength)), output)
    with open(output, "rb") as written:  # noqa: PTH123
        os.fsync(written.fileno())
