"""No job harms an input, an earlier output or a bystander."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file

from tensorweld.core import RefusalError, fuse
from tensorweld.core.engine.cpu.lane import CpuLane
from tensorweld.core.engine.ledger import Ledger
from tensorweld.core.storage import writing
from tensorweld.core.storage.direct import PAGE


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("alias", ["same", "dots", "symlink", "hard link", "lora", "folder"])
def test_an_input_is_never_overwritten(job, alias):
    folder, before = job.model.parent, job.model.read_bytes()
    (folder / "sub").mkdir()
    if alias == "symlink":
        job.out.symlink_to(job.model)
    elif alias == "hard link":
        job.out.hardlink_to(job.model)
    ways = {"same": job.model, "dots": folder / "sub/.." / job.model.name, "lora": job.lora}
    output = folder if alias == "folder" else ways.get(alias, job.out)
    with pytest.raises(RefusalError, match="would destroy the input"):
        fuse(job.model, [job.lora], output, force=True)
    assert job.model.read_bytes() == before


def test_an_input_is_safe_behind_a_folder_that_does_not_exist_yet(job):
    before = job.model.read_bytes()
    with pytest.raises(RefusalError, match="would destroy the input"):
        fuse(job.model, [job.lora], job.model.parent / "new/.." / job.model.name, force=True)
    assert job.model.read_bytes() == before


@pytest.mark.parametrize("name", ["out.safetensors", "new/folder"])
def test_only_force_replaces_an_earlier_output(job, name):
    output = job.out.parent / name
    file = output if output.suffix else output / "model.safetensors"
    fuse(job.model, [job.lora], output)
    first = file.read_bytes()
    with pytest.raises(RefusalError, match="already exists"):
        fuse(job.model, [(job.lora, 2)], output)
    assert file.read_bytes() == first
    fuse(job.model, [(job.lora, 2)], output, force=True)
    assert file.read_bytes() != first


def test_force_does_not_delete_a_folder_of_other_things(job):
    folder = job.out.parent / "documents"
    folder.mkdir()
    (folder / "thesis.txt").write_text("years")
    with pytest.raises(RefusalError, match=r"thesis\.txt"):
        fuse(job.model, [job.lora], folder, force=True)
    assert names(folder) == {"thesis.txt"}


def test_too_little_space_is_refused_first(job, monkeypatch):
    usage = shutil.disk_usage(job.out.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(RefusalError, match=r"needs \d.* has 1\.0 KB free"):
        fuse(job.model, [job.lora], job.out)


def test_a_disk_that_fills_leaves_the_earlier_output(job, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job.out.write_bytes(b"earlier")
    monkeypatch.setattr(writing, "_write_all", full)
    with pytest.raises(RefusalError, match=r"out\.safetensors: cannot write it: no space"):
        fuse(job.model, [job.lora], job.out, force=True)
    assert job.out.read_bytes() == b"earlier"
    assert len(names(job.out.parent)) == 3


def test_a_second_job_on_one_output_is_refused(job):
    refusals = []

    def compete(_):
        with pytest.raises(RefusalError, match="another job") as refused:
            fuse(job.model, [], job.out)
        refusals.append(refused)

    fuse(job.model, [job.lora], job.out, progress=compete)
    assert refusals
    assert load_file(job.out).keys() == job.base.keys()


# The command line, stopped by a signal once its data is written.
_INTERRUPTED = """
import os, signal, sys, time
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
from tensorweld.app.cli import main
from tensorweld.core.storage.writing import FileWriter
def stop(*_):
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(30)
FileWriter.finish = stop
main(sys.argv[2:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_the_earlier_output_and_the_next_job_cleans_up(job, stop):
    job.out.write_bytes(b"earlier")
    arguments = [int(signal.Signals[stop]), "convert", job.model, "-o", job.out, "--force"]
    command = [sys.executable, "-c", _INTERRUPTED, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == (-9 if stop == "SIGKILL" else 130)
    assert "Traceback" not in done.stderr
    assert job.out.read_bytes() == b"earlier"
    assert len(names(job.out.parent)) == (4 if stop == "SIGKILL" else 3)
    fuse(job.model, [], job.out.with_name("next.safetensors"))
    assert not [name for name in names(job.out.parent) if name.startswith(".")]


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_job_under_nohup_outlives_its_terminal(job):
    script = _INTERRUPTED.replace("SIG_DFL", "SIG_IGN").replace("time.sleep(30)", "")
    arguments = [int(signal.SIGHUP), "convert", job.model, "-o", job.out]
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True)
    assert job.out.exists()


@pytest.mark.parametrize("seed", range(5))
def test_stretches_written_in_any_order_make_the_file(tmp_path, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 100, PAGE, 2 * PAGE, rng.randrange(1, 9 * PAGE)]) for _ in range(60)]
    data = np.frombuffer(rng.randbytes(24 + sum(sizes)), np.uint8)
    stretches = [(24 + sum(sizes[:index]), size) for index, size in enumerate(sizes)]
    rng.shuffle(stretches)
    writing.preallocate(tmp_path / "f", data.size)
    writer = writing.FileWriter(tmp_path / "f")

    def write(position, size):
        buffer = CpuLane(Ledger()).host_bytes(size + 2 * PAGE, PAGE)
        buffer[position % PAGE :][:size] = data[position : position + size]
        writer.write(position, size, buffer)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, *zip(*stretches, strict=True)))
    writer.finish(data[:24].tobytes())
    assert (tmp_path / "f").read_bytes() == data.tobytes()
