"""Flux.1 look-alikes that need neither diffusers nor a download."""

import torch


def flux_shapes(doubles=2, singles=2, hidden=64, guidance=True):
    """The original layout's tensors. The real model has 19, 38 and 3072."""
    linears = {
        "img_in": (hidden, 64),
        "txt_in": (hidden, hidden * 4 // 3),
        "final_layer.linear": (64, hidden),
        "final_layer.adaLN_modulation.1": (2 * hidden, hidden),
    }
    embedders = {"time_in": 256, "vector_in": 768} | ({"guidance_in": 256} if guidance else {})
    for name, width in embedders.items():
        linears |= {f"{name}.in_layer": (hidden, width), f"{name}.out_layer": (hidden, hidden)}
    norms = []
    for block in (f"double_blocks.{n}.{side}" for n in range(doubles) for side in ("img", "txt")):
        linears |= {
            f"{block}_mod.lin": (6 * hidden, hidden),
            f"{block}_attn.qkv": (3 * hidden, hidden),
            f"{block}_attn.proj": (hidden, hidden),
            f"{block}_mlp.0": (4 * hidden, hidden),
            f"{block}_mlp.2": (hidden, 4 * hidden),
        }
        norms.append(f"{block}_attn.norm")
    for block in (f"single_blocks.{n}" for n in range(singles)):
        linears |= {
            f"{block}.modulation.lin": (3 * hidden, hidden),
            f"{block}.linear1": (7 * hidden, hidden),
            f"{block}.linear2": (hidden, 5 * hidden),
        }
        norms.append(f"{block}.norm")
    shapes = {
        f"{n}.{side}_norm.scale": (min(128, hidden),) for n in norms for side in ("query", "key")
    }
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return dict(sorted(shapes.items()))


def random_weights(shapes, dtype=torch.bfloat16, seed=0, std=0.02, device="cpu"):
    generator = torch.Generator(device).manual_seed(seed)
    return {
        key: (torch.randn(shape, generator=generator, device=device) * std).to(dtype)
        for key, shape in shapes.items()
    }


def random_lora(shapes, rank=4, size=0.001, seed=1, dtype=torch.float16, where="blocks."):
    """A LoRA on each matrix whose key contains `where`, with updates of about `size` an element."""
    generator = torch.Generator().manual_seed(seed)
    std = (size / rank**0.5) ** 0.5
    lora = {}
    for key, shape in shapes.items():
        if len(shape) == 2 and where in key:
            module = key.removesuffix(".weight")
            for part, factor in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                values = torch.randn(factor, generator=generator) * std
                lora[f"diffusion_model.{module}.lora_{part}.weight"] = values.to(dtype)
    return lora


def exact_update(key, stack):
    """The float64 update of one weight from `[(lora, strength), ...]` made by `random_lora`."""
    module = f"diffusion_model.{key.removesuffix('.weight')}"
    return sum(
        strength
        * lora[f"{module}.lora_B.weight"].double()
        @ lora[f"{module}.lora_A.weight"].double()
        for lora, strength in stack
        if f"{module}.lora_A.weight" in lora
    )
