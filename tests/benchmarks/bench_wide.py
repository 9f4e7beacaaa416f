"""Every job through the command, the library and the window, on inputs of many shapes.

A row should be twice as fast as its peer, or within 1.25 times a copy of its input. The command and
the library are timed as whole processes, and the window from the start of the job to its end.
"""

import argparse
import os
import subprocess
import sys
from unittest.mock import patch

from tensorweld.core.recipes import save_recipe
from tensorweld.core.tools import Compare
from tests.benchmarks.harness import (
    TENSORWELD,
    check_target,
    copy_command,
    print_timings,
    scratch_folder,
    time_commands,
)
from tests.benchmarks.wide_cases import NAMES, Cases

INTERFACES = ("command", "library", "window")
_LIBRARY = "import sys, tensorweld.core as core; core.run(sys.argv[1])"


def evict(paths):
    for path in paths:
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_case(name, gigabytes, repeats, columns):
    with scratch_folder() as folder:
        cases, recipe = Cases(folder, gigabytes), folder / "job.toml"
        job = getattr(cases, name)()
        settings = {f"XDG_{kind}_HOME": str(folder / kind) for kind in ("CONFIG", "STATE")}
        command = first = [*TENSORWELD, *map(str, job.words)]
        if job.words[0] == "diff":
            save_recipe(Compare(first=job.inputs[0], second=job.inputs[1]), recipe)
        else:
            command = [*command, "-o", cases.output]
            first = [*command, "--save-recipe", recipe]
        commands = {
            "command": command,
            "library": [sys.executable, "-c", _LIBRARY, recipe],
            "window": [sys.executable, "-m", "tests.benchmarks.window_job", recipe],
            "peer": job.peer,
            "copy": copy_command(job.inputs[0], cases.output),
        }
        with patch.dict(os.environ, settings | job.environment):
            subprocess.run(first, check=True, stdout=subprocess.DEVNULL)  # compiles the kernels
            before = (lambda: evict(job.inputs)) if job.is_cold else (lambda: None)
            chosen = {column: commands[column] for column in columns}
            return job.inputs[0].stat().st_size, time_commands(
                chosen, cases.output, repeats, before
            )


def bench_rows(options):
    columns, met = [*options.interfaces, "peer", "copy"], []
    print(f"{'':20}{'GB':>6}", *(f"{each:>8}" for each in (*columns, "MB", "÷ peer", "× copy")))
    for name in filter(NAMES.__contains__, options.only):
        size, timings = time_case(name, options.gigabytes, options.repeats, columns)
        ours = [timings[each] for each in options.interfaces]
        slowest, peak = max(t.seconds for t in ours), max(t.peak_bytes for t in ours)
        lead, lag = timings["peer"].seconds / slowest, slowest / timings["copy"].seconds
        met.append((lead >= 2 or lag <= 1.25) and peak < 1e9)
        figures = (f"{timing.seconds:8.2f}" for timing in timings.values())
        verdict = f"{peak / 1e6:8.0f} {lead:8.1f} {lag:8.2f} {'met' if met[-1] else 'MISSED'}"
        print(f"{name:20}{size / 1e9:6.2f}", *figures, verdict, flush=True)
    return met


def bench_scaling(options):
    sizes = (options.gigabytes / 4, options.gigabytes * 2.5)
    (small, before), (large, after) = (
        time_case("odd_sizes", size, options.repeats, ["command"]) for size in sizes
    )
    before, after = before["command"], after["command"]
    print(f"\nFrom {small / 1e9:.1f} to {large / 1e9:.1f} GB")
    return [
        check_target("times the time", after.seconds / before.seconds, at_most=10),
        check_target("times the memory", after.peak_bytes / before.peak_bytes, at_most=1.1),
    ]


def bench_full_size(options):
    """It needs 48 GB of disk, and the peer would need 24 GB of memory."""
    size, timings = time_case("bf16", 24, 1, [*options.interfaces, "copy"])
    print_timings(f"The whole of Flux, {size / 1e9:.1f} GB", timings)
    copy = timings.pop("copy").seconds
    return [
        check_target("times cp", max(t.seconds for t in timings.values()) / copy, at_most=1.25),
        check_target("GB of memory", max(t.peak_bytes for t in timings.values()) / 1e9, at_most=1),
    ]


def bench_short_jobs(options):
    with scratch_folder() as folder:
        cases = Cases(folder, options.gigabytes)
        job = cases.bf16()
        commands = {path.stem: [*TENSORWELD, "inspect", path] for path in job.inputs}
        timings = time_commands(commands, cases.output, 3 * options.repeats)
    print()
    return [check_target(f"s to inspect {n}", t.seconds, at_most=0.3) for n, t in timings.items()]


def main():
    parts = {"scaling": bench_scaling, "inspect": bench_short_jobs, "full_size": bench_full_size}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=[*NAMES, *parts], default=[*NAMES, *parts][:-1]
    )
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    options = parser.parse_args()
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    met = bench_rows(options)
    for name in filter(parts.get, options.only):
        met += parts[name](options)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
