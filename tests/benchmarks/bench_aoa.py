"""Planning a remap of a mixture of experts, beside Paddle's engine.

python -m tests.benchmarks.bench_aoa [--paddle-python PATH]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

EXPERTS = 256
LAYER = "model.layers.$LAYER_ID"
EXPERT = f"{LAYER}.mlp.experts.$EXPERT_ID"
LAYER_LINES = [
    f"{LAYER}.q_proj.weight^T, {LAYER}.k_proj.weight^T, {LAYER}.v_proj.weight^T"
    f" -> {LAYER}.qkv_proj.weight, fused_qkv, num_heads=4, num_key_value_groups=2",
    f"{LAYER}.o_proj.weight^T -> {LAYER}.o_proj.weight",
]
EXPERT_LINES = [
    f"{EXPERT}.gate_proj.weight^T, {EXPERT}.up_proj.weight^T -> {EXPERT}.gate_up.weight, fused_ffn",
    f"{EXPERT}.down_proj.weight^T -> {EXPERT}.down_proj.weight",
]
MACROS = "\n".join(LAYER_LINES + EXPERT_LINES)
# The same tensors with far less work for Paddle, which expands fused_ffn to three statements.
PLAIN_CONCAT = MACROS.replace("fused_ffn", "axis=1")


def model_shapes(layers):
    shapes = {}
    for layer in range(layers):
        for part, rows in {"q": 8, "k": 4, "v": 4, "o": 8}.items():
            shapes[f"model.layers.{layer}.{part}_proj.weight"] = (rows, 8)
        for expert in range(EXPERTS):
            for part, shape in {"gate": (4, 8), "up": (4, 8), "down": (8, 4)}.items():
                shapes[f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"] = shape
    return shapes


def unrolled(layers):
    experts = [line.replace("$EXPERT_ID", str(n)) for n in range(EXPERTS) for line in EXPERT_LINES]
    block = "\n".join(LAYER_LINES + experts)
    return "\n".join(block.replace("$LAYER_ID", str(layer)) for layer in range(layers))


def ask_paddle(python, jobs):
    script = Path(__file__).with_name("paddle_engine.py")
    done = subprocess.run(
        [python, script], input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def dry_run_seconds(folder, text, repeats):
    (folder / "program.aoa").write_text(text)
    command = [Path(sys.executable).with_name("tensorweld"), "remap", "model.safetensors"]
    command += ["--aoa", "program.aoa", "-o", "out.safetensors", "--dry-run"]
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        timings.append(time.perf_counter() - start)
    return min(timings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paddle-python", help="a Python that has paddlepaddle 3.3.1")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("Seconds for the whole process, best run")
    print("tensors  fused_ffn  plain concat  unrolled")
    for layers in (16, 32, 65):
        shapes = model_shapes(layers)
        programs = (MACROS, PLAIN_CONCAT, unrolled(layers))
        with tempfile.TemporaryDirectory() as name:
            arrays = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
            save_file(arrays, Path(name) / "model.safetensors")
            ours = [dry_run_seconds(Path(name), text, arguments.repeats) for text in programs]
        print(f"{len(shapes):7,}  {ours[0]:9.2f}  {ours[1]:12.2f}  {ours[2]:8.2f}")
    if arguments.paddle_python:
        jobs = [{"program": text, "source": shapes} for text in programs[:2]]
        theirs = [answer["seconds"] for answer in ask_paddle(arguments.paddle_python, jobs)]
        ratios = [paddle / own for paddle, own in zip(theirs, ours, strict=False)]
        print(f"Paddle   {theirs[0]:9.2f}  {theirs[1]:12.2f}  (its engine alone)")
        print(f"Ratio    {ratios[0]:9.1f}  {ratios[1]:12.1f}  (target: 10)")
        sys.exit(min(ratios) < 10)


if __name__ == "__main__":
    main()
