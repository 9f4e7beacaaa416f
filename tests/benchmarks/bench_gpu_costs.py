"""What limits the GPU path and can be counted without a GPU: the kernel's instructions for sm_90,
and the time that Python takes to plan a job and start its kernels."""

import re
import subprocess
import timeit
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig
from triton.backends.compiler import GPUTarget

from tensorweld.core import fuse_module, fuse_state_dict
from tensorweld.core.dtypes import DType
from tensorweld.core.engine import in_memory
from tensorweld.core.engine.gpu import lane, triton_maths
from tensorweld.core.live import modules
from tests.benchmarks import harness
from tests.core.engine.gpu.triton_checks import compile_for
from tests.support.cards import cpu_as_card
from tests.support.flux import flux_shapes, random_lora, random_weights

# Triton picks and compiles its kernel as on an H100, and then starts nothing.
IDLE_DRIVER = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    launcher_cls=lambda *_: lambda *_: None,
    utils=SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        get_device_properties=lambda _: {"max_shared_mem": 1 << 20},
    ),
)


def instructions(cubin):
    """For each element, in the kernel's longest loop."""
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin]
    listing = subprocess.check_output(command, text=True)
    jumps = re.findall(r"/\*([0-9a-f]+)\*/.*BRA.*0x([0-9a-f]+) ?;", listing)
    count = max(int(place, 16) - int(target, 16) for place, target in jumps) // 16 + 1
    block = triton_maths.block_for(32, False)
    return count / (block.rows * block.columns / (32 * block.warps))


def count_instructions(folder):
    print("\nInstructions an element at rank 32: nearest, stochastic, calibrated")
    for dtype, is_even in ((DType.BF16, True), (DType.F8_E4M3, True), (DType.F8_E4M3, False)):
        counts = []
        for dithered in range(3):
            compiled = compile_for(90, dtype, dithered, 32, "one", is_even)
            (folder / "kernel").write_bytes(compiled.asm["cubin"])
            counts.append(f"{instructions(folder / 'kernel'):.1f}")
        print(f"  {dtype.label}{'' if is_even else ', uneven rows'}: {', '.join(counts)}")


def time_python(folder):
    """The models of `bench_live` on a GPU, with as many tensors but tiny ones."""
    shapes = flux_shapes(19, 38, hidden=16)
    base, stack = random_weights(shapes), [(random_lora(shapes, r), 0.8) for r in (16, 32, 64)]
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 128}
    config = LlamaConfig(num_hidden_layers=32, num_attention_heads=2, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    layers = {key: tensor.shape for key, tensor in model.state_dict().items()}
    lora = random_lora(layers, 32, dtype=torch.float32, where="layers.")
    lora = {key.removeprefix("diffusion_model."): factor for key, factor in lora.items()}
    save_file(lora, folder / "lora.safetensors")
    jobs = {
        "fuse_state_dict": lambda: fuse_state_dict(base, stack, rounding="nearest"),
        "fuse_module, LoRA loaded": lambda: fuse_module(model, [lora], rounding="nearest"),
        "fuse_module": lambda: fuse_module(
            model, [folder / "lora.safetensors"], rounding="nearest"
        ),
    }
    totals = lane._totals
    triton.runtime.driver.set_active(IDLE_DRIVER)
    torch.set_num_threads(1)
    print("\nPython's share of a job, best of 40")
    with (
        mock.patch.object(in_memory, "choose_device", cpu_as_card),
        mock.patch.object(lane, "best_maths", lambda _: triton_maths),
        mock.patch.object(lane, "_totals", lambda sums: [[0, 1, 0, 0] for _ in totals(sums)]),
        mock.patch.object(modules, "_check_finite", lambda _: None),  # as on a card
    ):
        for name, job in jobs.items():
            print(f"  {name} {min(timeit.repeat(job, number=1, repeat=40)) * 1e3:.0f} ms")


if __name__ == "__main__":
    with harness.scratch_folder() as scratch:
        count_instructions(scratch)
        time_python(scratch)
