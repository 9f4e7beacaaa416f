"""Fusing into scaled fp8 and GGUF, against a file copy and the gguf package.

python -m tests.benchmarks.bench_quantised [--size 4GB]
"""

import argparse
import sys
from math import prod

from safetensors.torch import save_file

from tensorweld.core.units import format_size, parse_size
from tests.benchmarks.harness import (
    TENSORWELD,
    check_target,
    copy_command,
    print_timings,
    run_untimed,
    scratch_folder,
    time_commands,
    write_random_model,
)
from tests.support.flux import flux_shapes, random_lora

# One tensor at a time, which is the most that the package allows for memory.
WITH_GGUF_PACKAGE = """
import sys, gguf
from safetensors.numpy import load_file
model, lora, out = sys.argv[1:]
reader, factors, writer = gguf.GGUFReader(model), load_file(lora), gguf.GGUFWriter(out, "flux")
for each in reader.tensors:
    data = each.data
    writer.add_tensor_info(each.name, data.shape, data.dtype, data.nbytes, each.tensor_type)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_ti_data_to_file()
for each in reader.tensors:
    data, module = each.data, "diffusion_model." + each.name.removesuffix(".weight")
    if f"{module}.lora_A.weight" in factors:
        up, down = (factors[f"{module}.lora_{n}.weight"].astype("float32") for n in "BA")
        data = gguf.quantize(gguf.dequantize(data, each.tensor_type) + up @ down, each.tensor_type)
    writer.write_tensor_data(data)
writer.close()
"""


def shapes_of(size):
    """Flux.1's shapes, with about so many weights in its blocks."""
    doubles = size // 1_000_000_000
    singles = max(1, round((size - doubles * 340e6) / 142e6))
    return flux_shapes(doubles, singles, 3072)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="4GB", help="of the fp8 model")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    shapes = shapes_of(arguments.size)
    with scratch_folder() as folder:
        wide, lora = write_random_model(folder / "wide.sft", shapes), folder / "lora.sft"
        save_file(random_lora(shapes, 32, 0.0002), lora)
        peaks = []

        def timed(title, commands, out):
            timings = time_commands(commands, out, arguments.repeats)
            print_timings(title, timings)
            peaks.extend(t.peak_bytes for name, t in timings.items() if "gguf package" not in name)
            # The copy's time is erratic, and a slow one would flatter us.
            return {n: t.fastest if n == "cp and sync" else t.seconds for n, t in timings.items()}

        def fusing(model, out, *options):
            return [*TENSORWELD, "fuse", model, "-l", lora, "-o", out, *options]

        def converted(name, dtype):
            run_untimed("convert", wide, "-o", folder / name, "--dtype", dtype)
            return folder / name

        print(f"{sum(map(prod, shapes.values())):,} weights, one LoRA of rank 32 and 1%")
        model, out = converted("fp8.sft", "fp8-scaled"), folder / "out.sft"
        commands = {"cp and sync": copy_command(model, out)}
        commands |= {each: fusing(model, out, "--rounding", each) for each in ("auto", "best")}
        commands["from bf16"] = fusing(wide, out, "--dtype", "fp8-scaled")
        seconds = timed(f"Scaled fp8, {format_size(model.stat().st_size)}", commands, out)
        check_target("auto ÷ the quickest cp", seconds["auto"] / seconds["cp and sync"], at_most=2)
        check_target("best ÷ auto", seconds["best"] / seconds["auto"], at_most=5)
        model.unlink()

        model, out = converted("q8_0.gguf", "q8_0"), folder / "out.gguf"
        commands = {
            "gguf package": [sys.executable, "-c", WITH_GGUF_PACKAGE, model, lora, out],
            "auto": fusing(model, out),
            "bf16 to q4_k": fusing(wide, out, "--dtype", "q4_k"),
        }
        seconds = timed(f"GGUF Q8_0, {format_size(model.stat().st_size)}", commands, out)
        check_target("gguf package ÷ auto", seconds["gguf package"] / seconds["auto"], at_least=2)
        check_target("peak memory in GB", max(peaks) / 1e9, at_most=1)


if __name__ == "__main__":
    main()
