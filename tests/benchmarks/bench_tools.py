"""Extracting, resizing and merging at Flux's width, whole process, beside other tools.

The merge needs a Python that has sd-mecha and mergekit, named with --peers.
"""

import argparse
import shutil
import subprocess
import sys
from math import prod

import torch
from safetensors.torch import save_file

from tensorweld.core import fuse
from tensorweld.core.tools import Compare, compare
from tests.benchmarks import harness
from tests.benchmarks.harness import TENSORWELD, check_target, print_timings, time_commands
from tests.support.flux import flux_shapes, random_lora, random_weights

PEERS = ["-m", "tests.benchmarks.tool_peers"]
MERGES = {
    "sum": ("{0}:0.7", "{1}:0.3"),
    "add-difference": ("{0}", "{1}:0.3", "--base", "{2}"),
    "slerp": ("{0}:0.7", "{1}:0.3"),
    "ties": ("{0}", "{1}", "--base", "{2}"),
    "dare": ("{0}", "{1}", "--base", "{2}"),
}


def shapes_of_size(gigabytes):
    """The layers of Flux's blocks, the largest kinds first, until they reach the size in bf16."""
    every, shapes = flux_shapes(19, 38, hidden=3072), {}
    keys = [key for key in every if "_blocks." in key]
    for key in sorted(keys, key=lambda key: (int(key.split(".")[1]), key.startswith("double"))):
        if 2 * sum(map(prod, shapes.values())) < gigabytes * 1e9:
            shapes[key] = every[key]
    return shapes


def make_models(folder, shapes):
    """Two tuned models and their base. The changes have full rank, from their rounding."""
    base = harness.write_random_model(folder / "base.safetensors", shapes)
    for seed in (1, 2):
        save_file(random_lora(shapes, 128, size=0.002, seed=seed), folder / "lora.safetensors")
        fuse(base, [folder / "lora.safetensors"], folder / f"tuned{seed}.safetensors")
    return [*(folder / f"tuned{seed}.safetensors" for seed in (1, 2)), base]


def judged(title, commands, output, repeats, factors):
    """`factors` are how much faster than each group of peers Tensorweld should be."""
    timings = time_commands(commands, output, repeats)
    print_timings(title, timings)
    ours = timings["tensorweld"]
    met = [check_target("GB of memory", ours.peak_bytes / 1e9, at_most=1)]
    for peers, factor in factors.items():
        best = min(timings[peer].seconds for peer in peers)
        label = f"times faster than {' and '.join(peers)}"
        met.append(check_target(label, best / ours.seconds, at_least=factor))
    return met


def bench_extract(models, output, options):
    pair, peer = (models[2], models[0]), [sys.executable, *PEERS]
    commands = {
        "tensorweld": [*TENSORWELD, "extract", *pair, "--rank", 32, "-o", output],
        "torch.svd_lowrank": [*peer, "extract-randomised", output, 32, *pair],
    }
    factors = {("torch.svd_lowrank",): 2}
    if not options.no_full_svd:
        commands["full SVD"] = [*peer, "extract-full", output, 32, *pair]
        factors["full SVD",] = 5
    return judged("Extracting rank 32", commands, output, options.repeats, factors)


def bench_resize(models, output, options):
    lora = output.with_name("lora.safetensors")
    commands = {"tensorweld": [*TENSORWELD, "lora", "resize", lora, "--rank", 32, "-o", output]}
    factors = {}
    if not options.no_full_svd:
        commands["SVD of the product"] = [sys.executable, *PEERS, "resize", output, 32, lora]
        factors["SVD of the product",] = 20
    return judged("Resizing rank 128 to 32", commands, output, options.repeats, factors)


def merge_commands(method, models, output, python):
    words = [word.format(*models) for word in MERGES[method]]
    ours = {"tensorweld": [*TENSORWELD, "merge", *words, "--method", method, "-o", output]}
    peers = ("sd-mecha", "mergekit") if python else ()
    return ours | {peer: [python, *PEERS, peer, output, method, *models] for peer in peers}


def check_merges(folder, python):
    """In fp32, where rounding hides nothing. sd-mecha defines SLERP and TIES differently."""
    shapes, met = flux_shapes(1, 1), []
    models = [folder / f"small{seed}.safetensors" for seed in range(3)]
    for seed, path in enumerate(models):
        save_file(random_weights(shapes, torch.float32, seed), path)
    print("\nLargest difference from the peers, in millionths")
    for method in ("sum", "add-difference", "slerp", "ties"):
        commands = merge_commands(method, models, output := folder / "out.safetensors", python)
        if method in ("slerp", "ties"):
            del commands["sd-mecha"]
        for name, command in commands.items():
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
            shutil.move(output, folder / f"{name}.safetensors")
        for name in list(commands)[1:]:
            ours, theirs = (folder / f"{each}.safetensors" for each in ("tensorweld", name))
            found = compare(Compare(first=ours, second=theirs))
            assert found.tensors.keys() == shapes.keys()
            largest = max(each.largest for each in found.tensors.values())
            met.append(check_target(f"{method}, {name}", 1e6 * largest, at_most=0.1))
    return met


def bench_merge(models, output, options):
    met, factors = [], {("sd-mecha", "mergekit"): 2} if options.peers else {}
    for method in options.methods:
        commands = merge_commands(method, models, output, options.peers)
        met += judged(f"Merging: {method}", commands, output, options.repeats, factors)
    return met


def main():
    benches = {"extract": bench_extract, "resize": bench_resize, "merge": bench_merge}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1, help="size of each model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument(
        "--only", nargs="+", choices=[*benches, "equal"], default=[*benches, "equal"]
    )
    parser.add_argument("--methods", nargs="+", choices=MERGES, default=list(MERGES))
    parser.add_argument("--no-full-svd", action="store_true", help="skip the slowest peers")
    options, met = parser.parse_args(), []
    with harness.scratch_folder() as folder:
        if options.peers and "equal" in options.only:
            met += check_merges(folder, options.peers)
        models = make_models(folder, shapes_of_size(options.gigabytes))
        print(f"\nModels of {models[0].stat().st_size / 1e9:.2f} GB in bf16")
        for name in filter(benches.get, options.only):
            met += benches[name](models, folder / "out.safetensors", options)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
