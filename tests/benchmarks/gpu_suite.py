"""Every CUDA test and benchmark, with no Qt, diffusers or network."""

import subprocess
import sys

TESTS = ["pytest", "-q", "-m", "cuda", "tests/core/engine", "tests/core/live"]
BENCHMARKS = [
    ["tests.benchmarks.bench_gpu"],
    ["tests.benchmarks.bench_live", "--device", "cuda"],
    ["tests.benchmarks.bench_fuse", "--device", "cuda", "--parts", "bf16", "--repeats", "1"],
]

if __name__ == "__main__":
    statuses = [subprocess.call([sys.executable, "-m", *each]) for each in (TESTS, *BENCHMARKS)]
    sys.exit(statuses[0])
