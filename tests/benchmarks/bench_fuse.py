"""Fusing and remapping a Flux-shaped file, whole process, beside `cp` and load-everything."""

import argparse
import sys
from math import prod

from safetensors.torch import save_file

from tests.benchmarks import harness
from tests.benchmarks.harness import TENSORWELD, check_target, print_timings, time_commands
from tests.support.flux import flux_shapes, random_lora

LIBRARY = (
    "import sys, tensorweld.core as t; m, o, *l = sys.argv[1:]; t.fuse(m, [(p, .8) for p in l], o)"
)
REMAPS = {
    "rename": ("double_blocks.** -> joint.**\nsingle_blocks.** -> single.**", 1.25),
    "split": ("**.qkv.** -> **.q.**, **.k.**, **.v.**, axis=0", 1.25),
    "concat": ("**.img_mlp.2.weight, **.txt_mlp.2.weight -> **.mlp.weight, axis=1", 1.25),
    "transpose": ("**.weight^T -> **.weight", 2),
}


def shapes_of_size(gigabytes, width):
    """Full-width Flux with as many blocks as reach the size, two single to one double."""
    blocks = 1
    while True:
        shapes = flux_shapes(-(-blocks // 3), 2 * blocks // 3, hidden=3072)
        if width * sum(map(prod, shapes.values())) >= gigabytes * 1e9:
            return shapes
        blocks += 1


def make_files(folder, gigabytes, dtype):
    shapes = shapes_of_size(gigabytes, 1 if dtype.startswith("float8") else 2)
    model = harness.write_random_model(folder / "flux.safetensors", shapes, dtype)
    loras = [folder / f"rank{rank}.safetensors" for rank in (32, 16, 64)]
    for path, rank in zip(loras, (32, 16, 64), strict=True):
        save_file(random_lora(shapes, rank, size=0.0002, seed=rank), path)  # 1% of the weights
    print(f"\n{model.stat().st_size / 1e9:.1f} GB of {dtype}")
    return model, loras


def bench_fusing(kind, model, loras, options):
    output, met = model.with_name("out.safetensors"), []
    for stack in (loras[:1], loras):
        flags = [word for path in stack for word in ("-l", f"{path}:0.8")]
        fuse = [*TENSORWELD, "fuse", model, *flags, "-o", output]
        commands = {
            "cp + sync": harness.copy_command(model, output),
            "tensorweld fuse": fuse,
            "load everything": [
                sys.executable,
                "-m",
                "tests.benchmarks.peers",
                kind,
                model,
                output,
                0.8,
                *stack,
            ],
        }
        if kind == "bf16":
            commands["tensorweld.core.fuse"] = [
                sys.executable,
                "-c",
                LIBRARY,
                model,
                output,
                *stack,
            ]
        if options.device:
            commands[f"tensorweld fuse --device {options.device}"] = [
                *fuse,
                "--device",
                options.device,
            ]
        timings = time_commands(commands, output, options.repeats)
        print_timings(f"{kind}, {len(stack)} LoRA(s)", timings)
        copy, ours, peer = list(timings.values())[:3]
        ratio = 2 if kind == "bf16" else 4
        met.append(
            check_target("faster than the peer", peer.seconds / ours.seconds, at_least=ratio)
        )
        met.append(check_target("GB of memory", ours.peak_bytes / 1e9, at_most=1))
        if len(stack) == 1:
            limit = 1.25 if kind == "bf16" else 2
            met.append(check_target("times cp", ours.seconds / copy.seconds, at_most=limit))
    return met


def bench_remapping(model, options):
    output = model.with_name("out.safetensors")
    commands = {"cp + sync": harness.copy_command(model, output)}
    for name, (text, _) in REMAPS.items():
        model.with_name(f"{name}.aoa").write_text(text)
        commands[name] = [
            *TENSORWELD,
            "remap",
            model,
            "--aoa",
            model.with_name(f"{name}.aoa"),
            "-o",
            output,
        ]
    timings = time_commands(commands, output, options.repeats)
    print_timings("remap", timings)
    copy = timings.pop("cp + sync").seconds
    met = [
        check_target(f"{n}, times cp", t.seconds / copy, at_most=REMAPS[n][1])
        for n, t in timings.items()
    ]
    return [
        *met,
        check_target("GB of memory", max(t.peak_bytes for t in timings.values()) / 1e9, at_most=1),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", help="also time this device")
    parser.add_argument("--parts", nargs="+", default=["bf16", "remap", "fp8"])
    options, met = parser.parse_args(), []
    with harness.scratch_folder() as folder:
        if {"bf16", "remap"} & set(options.parts):
            model, loras = make_files(folder, options.gigabytes, "bfloat16")
            met += bench_fusing("bf16", model, loras, options) if "bf16" in options.parts else []
            met += bench_remapping(model, options) if "remap" in options.parts else []
        if "fp8" in options.parts:
            met += bench_fusing(
                "fp8", *make_files(folder, options.gigabytes, "float8_e4m3fn"), options
            )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
