"""Fusing tensors in memory, beside matmul-stack-sum-add and peft's merge, on one device."""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from tensorweld.core import fuse_module, fuse_state_dict
from tests.benchmarks import harness, peers
from tests.benchmarks.harness import check_target, time_call
from tests.support.flux import flux_shapes, random_lora, random_weights

# The first job loads the kernels, which are not the budget's to pay for.
GROWTH = """
import sys, threading, psutil, tensorweld.core as t
small, small_lora, model, lora, out = sys.argv[1:]
t.fuse(small, [small_lora], out)
process, done, seen = psutil.Process(), threading.Event(), []
def watch():
    while not done.wait(0.005):
        seen.append(process.memory_info().rss)
before = process.memory_info().rss
threading.Thread(target=watch).start()
report = t.fuse(model, [lora], out, memory="256MB", device="cpu", force=True)
done.set()
print(max(seen) - before, report.memory.peak["host"])
"""


def settled(device, function):
    def run():
        result = function()
        if device != "cpu":
            torch.accelerator.synchronize()
        return result

    return run


def bench_state_dict(device):
    shapes = flux_shapes(*((1, 2) if device == "cpu" else (19, 38)), hidden=3072)
    base = random_weights(shapes, device=device)
    loras = [random_lora(shapes, rank, 0.0005, seed=rank) for rank in (16, 32, 64)]
    loras = [{key: value.to(device) for key, value in lora.items()} for lora in loras]
    stack = [(lora, 0.8) for lora in loras]
    peer = time_call(settled(device, lambda: peers.stack_sum_add(base, loras, 0.8)), 3)
    ours = time_call(lambda: fuse_state_dict(base, stack), 3)
    out = fuse_state_dict(base, stack)
    again = time_call(lambda: fuse_state_dict(base, stack, out=out), 3)
    print(f"\nfuse_state_dict, {sum(t.nbytes for t in base.values()) / 1e9:.1f} GB, three LoRAs")
    print(
        f"  matmul, stack, sum, add {peer:.3f} s; ours {ours:.3f} s; ours with out= {again:.3f} s"
    )
    return check_target("faster than the peer", peer / ours, at_least=3)


def language_model(device):
    sizes = {"vocab_size": 4000, "hidden_size": 2048, "intermediate_size": 8192}
    config = LlamaConfig(num_hidden_layers=6 if device == "cpu" else 32, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def flux_model(device):
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(num_layers=1, num_single_layers=1).bfloat16()


def load_and_merge(model, lora):
    PeftModel.from_pretrained(model, lora).merge_and_unload()


def bench_module(build, device, folder):
    with torch.device(device):
        model = build(device)
    seconds = defaultdict(list)

    def timed(name, function, *arguments, **options):
        start = time.perf_counter()
        result = settled(device, partial(function, *arguments, **options))()
        seconds[name].append(time.perf_counter() - start)
        return result

    for _ in range(3):
        config = LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)
        tuned = get_peft_model(model, config)
        tuned.save_pretrained(folder / "lora")
        timed("peft's merge", tuned.merge_and_unload)
        vars(model).pop("peft_config", None)
        timed("peft's load and merge", load_and_merge, model, folder / "lora")
        vars(model).pop("peft_config", None)
        with timed("ours", fuse_module, model, [folder / "lora"]) as handle:
            timed("then, for the originals to reach the host", handle.wait)
            timed("a strength change", handle.set_strengths, [0.5])
        # peft starts with its factors on the device, where the call above has to read them.
        factors = load_file(folder / "lora" / "adapter_model.safetensors", device)
        loaded = [(factors, config.lora_alpha / config.r)]
        with timed("ours with the LoRA loaded", fuse_module, model, loaded) as handle:
            handle.wait()
        with fuse_module(model, loaded, keep_on_device=True) as handle:
            timed("a change with keep_on_device", handle.set_strengths, [0.5])
    medians = {name: sorted(each)[1] for name, each in seconds.items()}
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"\nfuse_module, {type(model).__name__}, {size / 1e9:.1f} GB")
    print("\n".join(f"  {name} {median:.3f} s" for name, median in medians.items()))
    return check_target(
        "faster than the peer", medians["peft's merge"] / medians["ours"], at_least=2
    )


def bench_ledger(folder):
    paths = []
    for name, shape in (("small", (64, 64)), ("huge", (65536, 16384))):
        shapes = {"blocks.0.weight": shape}
        paths += [
            harness.write_random_model(folder / f"{name}.sft", shapes),
            folder / f"{name}-lora.sft",
        ]
        save_file(random_lora(shapes, 32), paths[-1])
    command = [sys.executable, "-c", GROWTH, *paths, folder / "out.sft"]
    growth, ledger = map(int, subprocess.check_output(command).split())
    print("\nOne 2.1 GB tensor with a budget of 256 MB")
    print(f"  the process grew {growth / 1e6:.0f} MB; the ledger says {ledger / 1e6:.0f} MB")
    return check_target("disagreement", abs(growth / ledger - 1), at_most=0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    with harness.scratch_folder() as folder:
        met = [bench_state_dict(device), bench_module(language_model, device, folder)]
        if device == "cpu":
            met += [bench_module(flux_model, device, folder), bench_ledger(folder)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
