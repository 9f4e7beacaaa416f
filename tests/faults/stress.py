"""Kills, a full disk, a read-only folder and cancels, on the example's small files.

    python -m tests.faults.stress kills --count 200
    python -m tests.faults.stress cancels --count 200
    python -m tests.faults.stress full-disk       # as root, which may mount a tmpfs
    python -m tests.faults.stress read-only

Linux only. A job is killed in a fork of a process that has run it once, so that the moments fall
within the job and not within Python's start.
"""

import argparse
import gc
import hashlib
import io
import os
import random
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import psutil

from tensorweld.app.cli import main
from tensorweld.core import CancelledError, convert, fuse
from tensorweld.core.example import make_example

NOBODY = 65534
EARLIER = b"an earlier output"


def contents(path):
    """The digest of each file at or under a path."""
    files = (each for each in (path, *path.rglob("*")) if each.is_file())
    return {str(f.relative_to(path)): hashlib.sha256(f.read_bytes()).digest() for f in files}


def run(*arguments):
    """The exit status, and what was printed."""
    text = io.StringIO()
    with redirect_stdout(text), redirect_stderr(text):
        try:
            main([str(each) for each in arguments])
        except SystemExit as stop:
            return stop.code or 0, text.getvalue()
    return 0, text.getvalue()


def writing_commands(inputs):
    """By the name of their output."""
    model, style, detail = make_example(inputs)
    tuned, program = inputs / "tuned.safetensors", inputs / "rename.aoa"
    fuse(model, [style], tuned)
    program.write_text("img_in.weight -> first.weight\n")
    return {
        "fused.safetensors": ["fuse", model, "-l", style, "-l", f"{detail}:0.5"],
        "fused.gguf": ["fuse", model, "-l", style, "--dtype", "q8_0"],
        "folder": ["fuse", model, "-l", style, "--layout", "diffusers", "--max-shard-size", "1MB"],
        "shards": ["convert", model, "--shards", "3"],
        "remapped.safetensors": ["remap", model, "--aoa", program],
        "again.safetensors": ["run", tuned],
        "merged.safetensors": ["merge", model, tuned],
        "extracted.safetensors": ["extract", model, tuned, "--rank", "4"],
        "combined.safetensors": ["lora", "merge", style, detail, "--model", model],
        "resized.safetensors": ["lora", "resize", style, "--rank", "4"],
        "converted.safetensors": ["lora", "convert", style, "--to", "kohya", "--model", model],
    }


def forked(work):
    """Runs `work` in a child, and gives its process. The child's status is 1 if `work` raises."""
    if not (child := os.fork()):
        status = 1
        try:
            work()
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    return psutil.Process(child)


def kills(root, count, rng):
    inputs, outputs = root / "inputs", root / "outputs"
    jobs = []
    for name, command in writing_commands(inputs).items():
        arguments = [*command, "-o", outputs / name, "--force"]
        for _ in range(2):  # the second is warm
            started = time.perf_counter()
            status, text = run(*arguments)
            assert status == 0, text
        jobs.append((outputs / name, arguments, time.perf_counter() - started))
    untouched, whole = contents(inputs), {output: contents(output) for output, *_ in jobs}
    outcomes = Counter()
    for _ in range(count):
        output, arguments, seconds = rng.choice(jobs)
        if had_one := rng.random() < 0.7:
            for name in whole[output]:
                (output / name).parent.mkdir(exist_ok=True)
                (output / name).write_bytes(EARLIER)
        elif output.is_dir():
            shutil.rmtree(output)
        else:
            output.unlink(missing_ok=True)
        earlier = contents(output)
        stop = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        child = forked(partial(run, *arguments))
        # Half of the moments count from when writing begins, as planning can take longer.
        if rng.random() < 0.5:
            while not any(outputs.glob(".*")) and child.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.0005)
        time.sleep(rng.uniform(0, 1.2 * seconds))
        child.send_signal(stop)
        child.wait(60)
        left = bool(list(outputs.glob(".*")))
        # A folder is swapped by two renames, and the next job undoes the first if it came alone.
        between = had_one and not output.exists()
        assert between or contents(output) in (earlier, whole[output]), (output.name, stop)
        convert(inputs / "tiny-flux.safetensors", outputs / "next.safetensors", force=True)
        assert contents(output) in (earlier, whole[output]), (output.name, stop)
        assert not list(outputs.glob(".*")), "the next job left something"
        state = "finished" if contents(output) == whole[output] else "as it was"
        outcomes[f"{stop.name}, {state}{', with leftovers' if left else ''}"] += 1
    assert contents(inputs) == untouched
    return dict(sorted(outcomes.items()))


def cancels(root, count, rng):
    model, style, _ = make_example(root / "inputs")
    output, process = root / "outputs" / "fused.safetensors", psutil.Process()
    seconds = min(fuse(model, [style], output, force=True).seconds for _ in range(3))
    whole, cancelled = contents(output.parent), 0

    def use():
        gc.collect()
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    for turn in range(-10, count):
        if turn == 0:
            before, cancelled = use(), 0
        cancel = threading.Event()
        timer = threading.Timer(rng.uniform(0, 1.5 * seconds), cancel.set)
        if turn % 4 == 0:  # a busy machine may run every timer late
            cancel.set()
        timer.start()
        try:
            fuse(model, [style], output, force=True, cancel=cancel)
        except CancelledError:
            cancelled += 1
        timer.join()
        assert contents(output.parent) == whole
    # A thread that has been joined takes a moment to leave the system's list.
    deadline = time.monotonic() + 60
    while process.num_threads() > before[1] and time.monotonic() < deadline:
        time.sleep(0.01)
    memory, threads, files = (now - then for now, then in zip(use(), before, strict=True))
    assert cancelled and memory < 30e6 and threads <= 0 and files <= 0, (memory, threads, files)
    return {"cancelled": cancelled, "bytes": memory, "threads": threads, "files": files}


def full_disk(root, count, rng):
    """Every command, on a disk that is full at the start and on one that fills after the check."""
    commands, disk = writing_commands(root / "inputs"), root / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], check=True)
    real_usage = shutil.disk_usage
    try:
        status, text = run(*commands["folder"], "-o", disk)
        assert status == 1 and "inside it" in text, text
        for usage in (real_usage, lambda path: real_usage(path)._replace(free=2**40)):
            shutil.disk_usage = usage
            for name, command in commands.items():
                if is_file := "." in name:
                    (disk / name).write_bytes(EARLIER)
                earlier = contents(disk)
                status, text = run(*command, "-o", disk / name, "--force")
                assert status == 1 and ("free" in text or "no space" in text), text
                assert contents(disk) == earlier and len(list(disk.iterdir())) == is_file
                (disk / name).unlink(missing_ok=True)
    finally:
        shutil.disk_usage = real_usage
        subprocess.run(["umount", disk], check=True)
    return {"refused": 2 * len(commands)}


def read_only(root, count, rng):
    commands, locked = writing_commands(root / "inputs"), root / "locked"
    for name, command in commands.items():  # loads every module while they can all be read
        status, text = run(*command, "-o", root / "warm" / name)
        assert status == 0, text
    locked.mkdir(0o555)
    root.chmod(0o755)

    def attempt():
        if os.getuid() == 0:
            os.setuid(NOBODY)
        for name, command in commands.items():
            status, text = run(*command, "-o", locked / name)
            assert status == 1 and "not a folder you can write to" in text, text

    assert forked(attempt).wait(120) == 0
    assert not list(locked.iterdir())
    return {"refused": len(commands)}


TRIALS = {"kills": kills, "cancels": cancels, "full-disk": full_disk, "read-only": read_only}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", choices=TRIALS)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for trial in given.trials:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CONFIG_HOME"] = folder
            print(trial, TRIALS[trial](Path(folder), given.count, random.Random(given.seed)))
