"""Shared by the benchmarks: look-alike files, whole-process timing and the table of results."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path

# An installed program has its bytecode, as the peers' libraries do.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
TENSORWELD = [sys.executable, "-m", "tensorweld.app"]
# A child's peak memory starts at its parent's, so a small process in between does the timing.
# A child that prints `seconds=N` has timed the part of itself that counts.
_TIMER = """
import re, resource, subprocess, sys, time
start = time.perf_counter()
said = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE).stdout
seconds = time.perf_counter() - start
own = re.search(rb"^seconds=(.+)", said, re.MULTILINE)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
print(float(own[1]) if own else seconds, peak)
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int
    fastest: float
    slowest: float


@contextmanager
def scratch_folder():
    """On the disk that TMPDIR names."""
    with tempfile.TemporaryDirectory(prefix="tensorweld-bench-") as folder:
        yield Path(folder)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def time_commands(commands, output, repeats=3, before=lambda: None):
    """Median times of `{name: argv}`, whole process, taking turns so that noise hits all alike.

    `output` is what they write; it is removed before each run.
    """
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            remove(output)
            os.sync()
            before()
            timer = [sys.executable, "-c", _TIMER, *map(str, command)]
            done = subprocess.run(timer, capture_output=True, text=True, check=False)
            if done.returncode:
                raise SystemExit(f"{name} failed:\n{done.stderr}")
            runs[name].append([float(word) for word in done.stdout.split()])
    remove(output)
    timings = {}
    for name, results in runs.items():
        seconds, peaks = zip(*results, strict=True)
        timings[name] = Timing(
            statistics.median(seconds), int(max(peaks)), min(seconds), max(seconds)
        )
    return timings


def time_call(function, repeats=5):
    """Median seconds of a call in this process, after one call to warm up."""
    function()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run_untimed(*words):
    """Run a Tensorweld command to prepare a benchmark."""
    subprocess.run([*TENSORWELD, *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def copy_command(source, output):
    return ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', source, output]


def print_timings(title, timings):
    print(f"\n{title}")
    for name, each in timings.items():
        spread = f"({each.fastest:.2f}-{each.slowest:.2f})"
        print(
            f"  {name:<44}{each.seconds:7.2f} s {spread:<14}{each.peak_bytes / 1e6:7.0f} MB",
            flush=True,
        )


def check_target(label, value, *, at_least=None, at_most=None):
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    goal = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    print(f"  {'met   ' if met else 'MISSED'} {label}: {value:.2f} (target: {goal})", flush=True)
    return met


def write_random_model(path, shapes, dtype="bfloat16", std=0.02):
    """A safetensors file of Gaussian weights, streamed from one pool so that it is quick."""
    import torch

    codes = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float8_e4m3fn": "F8_E4M3"}
    generator = torch.Generator().manual_seed(0)
    pool = (torch.randn(16_777_259, generator=generator) * std).to(getattr(torch, dtype))
    width, data = pool.element_size(), pool.view(torch.uint8).numpy()
    header, position = {}, 0
    for key, shape in shapes.items():
        span = [position, position := position + prod(shape) * width]
        header[key] = {"dtype": codes[dtype], "shape": list(shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, position, data.size):
            stream.write(data[: position - start])
    return path
