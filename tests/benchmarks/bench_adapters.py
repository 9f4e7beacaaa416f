"""SDXL and each kind of adapter beside the library that makes it, and the time to match a LoRA.

python -m tests.benchmarks.bench_adapters [--gigabytes 1] [--repeats 3] [--only sdxl LoHa ...]
"""

import argparse
import logging
import sys
from math import prod

import peft
import torch
from diffusers import UNet2DConditionModel
from lycoris.modules import (
    ButterflyOFTModule,
    DiagOFTModule,
    GLoRAModule,
    LoConModule,
    LohaModule,
    LokrModule,
)
from safetensors.torch import load_file, save_file

from tensorweld.core import convert
from tensorweld.core.adapters import open_adapter
from tensorweld.core.families import open_model
from tensorweld.core.plan.match import match_adapter
from tests.benchmarks import harness
from tests.benchmarks.adapter_peers import Layers
from tests.support.adapters import train

PEER = [sys.executable, "-m", "tests.benchmarks.adapter_peers"]
SDXL_GIGABYTES = 5.1
RANK = 16
BLOCK = [(9216, 3072), (3072, 3072), (12288, 3072), (3072, 12288)]
"""The matrices of half a Flux block."""
LYCORIS = {
    "LoCon": (LoConModule, {}),
    "LoHa": (LohaModule, {}),
    "LoKr": (LokrModule, {"factor": 8}),
    "LoKr-full": (LokrModule, {"factor": 16, "full_matrix": True}),
    "DoRA-rows": (LoConModule, {"weight_decompose": True}),
    "DoRA-inputs": (LoConModule, {"weight_decompose": True, "wd_on_out": False}),
    "OFT": (DiagOFTModule, {}),
    "BOFT": (ButterflyOFTModule, {"lora_dim": 32}),
    "GLoRA": (GLoRAModule, {}),
}
PEFT = {
    "peft-LoRA": peft.LoraConfig(r=RANK, target_modules="linear.*"),
    "peft-DoRA": peft.LoraConfig(r=RANK, target_modules="linear.*", use_dora=True),
    "peft-IA3": peft.IA3Config(target_modules="linear.*", feedforward_modules="linear.*_3"),
    "peft-OFT": peft.OFTConfig(oft_block_size=32, target_modules="linear.*"),
    "peft-BOFT": peft.BOFTConfig(boft_block_size=32, target_modules="linear.*"),
}
SLOW_PEERS = ("peft-OFT", "peft-BOFT")
"""peft multiplies by the whole rotation, for minutes a gigabyte, so these get one block."""
CASES = ["sdxl", *LYCORIS, "difference", *PEFT]


def write_sdxl(folder, gigabytes):
    """SDXL's 1,680 tensors, narrowed to the size, and a LoRA on every matrix and convolution."""
    width = max(32, min(320, round(10 * (gigabytes / SDXL_GIGABYTES) ** 0.5) * 32))
    with torch.device("meta"):
        unet = UNet2DConditionModel(
            block_out_channels=(width, 2 * width, 4 * width),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            transformer_layers_per_block=(1, 2, 10),
            cross_attention_dim=2048 * width // 320,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
    model, file = folder / "unet", folder / "sdxl-lora.safetensors"
    unet.save_config(model)
    shapes = {key: tuple(value.shape) for key, value in unet.state_dict().items()}
    harness.write_random_model(model / "diffusion_pytorch_model.safetensors", shapes, "float16")
    lora = {}
    for key, shape in shapes.items():
        if len(shape) > 1:
            module, up = f"unet.{key.removesuffix('.weight')}", (shape[0], RANK, 1, 1)[: len(shape)]
            lora[f"{module}.lora_A.weight"] = (0.02 * torch.randn(RANK, *shape[1:])).half()
            lora[f"{module}.lora_B.weight"] = (0.01 * torch.randn(up)).half()
    save_file(lora, file)
    return model, file


def write_layers(folder, gigabytes):
    blocks = max(1, round(gigabytes * 1e9 / (2 * sum(map(prod, BLOCK)))))
    shapes = {
        f"linear_{block}_{index}.weight": shape
        for block in range(blocks)
        for index, shape in enumerate(BLOCK)
    }
    return harness.write_random_model(folder / "layers.safetensors", shapes)


def write_adapter(folder, model, case):
    """Returns the adapter and the peer that merges it."""
    layers, file = Layers(load_file(model)), folder / "adapter.safetensors"
    if case in PEFT:
        tuned = peft.get_peft_model(layers, PEFT[case])
        train(tuned.parameters(), 0.01)
        tuned.save_pretrained(folder / "peft")
        return folder / "peft", "peft"
    if case == "difference":
        shapes = {
            f"lycoris_{name}.diff": each.weight.shape for name, each in layers.named_children()
        }
        return harness.write_random_model(file, shapes, std=0.002), "lycoris"
    kind, options = LYCORIS[case]
    tensors = {}
    for name, layer in layers.named_children():
        module = kind(f"lycoris_{name}", layer, **{"lora_dim": RANK, "alpha": RANK} | options)
        train(module.parameters(), 0.01)
        tensors |= module.state_dict(prefix=f"lycoris_{name}.")
    save_file({key: value.half().contiguous() for key, value in tensors.items()}, file)
    return file, "lycoris_modules" if case == "DoRA-inputs" else "lycoris"


def compare(case, model, adapter, peer, repeats):
    output = model.parent / "out.safetensors"
    commands = {
        "tensorweld": [*harness.TENSORWELD, "fuse", model, "-l", adapter, "-o", output],
        peer: [*PEER, peer, model, adapter, output],
    }
    timings = harness.time_commands(commands, output, repeats)
    harness.print_timings(f"{case}, {open_model(model).checkpoint.nbytes / 1e9:.2f} GB", timings)
    ours = timings["tensorweld"]
    return [
        harness.check_target("times faster", timings[peer].seconds / ours.seconds, at_least=2),
        harness.check_target("peak GB", ours.peak_bytes / 1e9, at_most=1),
    ]


def check_matching(model, file):
    """On the original layout, so that every name goes through the family's map."""
    original, kohya = model.parent / "original.safetensors", model.parent / "kohya.safetensors"
    convert(model, original, layout="native")
    lora = {}
    for key, value in load_file(file).items():
        module, factor, _ = key.rsplit(".", 2)
        name = "lora_" + module.replace(".", "_")
        lora |= {f"{name}.{factor}.weight": value, f"{name}.alpha": torch.tensor(8.0)}
    save_file(lora, kohya)
    adapter, models = open_adapter(kohya), [open_model(original) for _ in range(6)]
    if match_adapter(open_model(original), adapter).unplaced:
        raise SystemExit("the LoRA did not match")
    seconds = harness.time_call(lambda: match_adapter(models.pop(), adapter))
    harness.remove(original)
    label = f"ms to match 3,000 tensors (from {len(lora):,})"
    return harness.check_target(label, 1000 * seconds * 3000 / len(lora), at_most=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, help="default: 5.1 for SDXL, and 1 for the kinds"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    met = []
    if "sdxl" in options.only:
        with harness.scratch_folder() as folder:
            model, file = write_sdxl(folder, options.gigabytes or SDXL_GIGABYTES)
            met += compare("SDXL", model, file, "diffusers", options.repeats)
            met.append(check_matching(model, file))
    for case in (case for case in options.only if case != "sdxl"):
        with harness.scratch_folder() as folder:
            model = write_layers(folder, 0 if case in SLOW_PEERS else options.gigabytes or 1)
            met += compare(case, model, *write_adapter(folder, model, case), options.repeats)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
