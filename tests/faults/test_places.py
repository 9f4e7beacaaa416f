"""Outputs in awkward places, and jobs that share a folder."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from tensorweld.core import RefusalError, convert
from tensorweld.core.storage.staging import Destination


def test_jobs_on_different_outputs_in_one_folder_do_not_disturb_each_other(tmp_path):
    def write(name):
        for turn in range(60):
            destination = Destination(tmp_path / name, 1, (), force=True)
            with destination.staging():
                destination.staged.write_text(f"{name}{turn}")
            assert destination.path.read_text() == f"{name}{turn}"

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))


def test_jobs_on_one_output_never_write_at_once(tmp_path):
    def write(name):
        written = 0
        while written < 10:  # how often it is refused meanwhile is up to the scheduler
            destination = Destination(tmp_path / "out", 1, (), force=True)
            try:
                with destination.staging():
                    with destination.staged.open("x") as stream:
                        stream.write(name)
                    assert destination.staged.read_text() == name
                written += 1
            except RefusalError as refusal:
                assert "another job" in refusal.problem

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    assert (tmp_path / "out").read_text() in set("abcd")


@pytest.mark.parametrize(("left", "comes_back"), [(("old", "new"), True), (("old",), False)])
def test_only_a_whole_earlier_folder_comes_back_after_a_kill(job, left, comes_back):
    for name in left:
        (folder := job.out.parent / ".out.tensorweld-partial" / name).mkdir(parents=True)
        (folder / "config.json").write_text(name)
    convert(job.model, job.out)
    earlier = job.out.parent / "out" / "config.json"
    assert (earlier.read_text() == "old") if comes_back else not earlier.parent.exists()
    assert not list(job.out.parent.glob(".*"))


def test_the_working_folder_is_not_pulled_from_under_the_shell(job, monkeypatch):
    (folder := job.out.parent / "here").mkdir()
    monkeypatch.chdir(folder)
    before = folder.stat()
    with pytest.raises(RefusalError, match="inside it"):
        convert(job.model, ".")
    assert os.path.samestat(before, folder.stat())


def test_a_file_managers_litter_does_not_keep_a_folder_from_being_replaced(job):
    (folder := job.out.parent / "out").mkdir()
    for force in (False, True):
        (folder / ".DS_Store").write_text("view")
        convert(job.model, folder, force=force)
        assert [path.name for path in folder.iterdir()] == ["model.safetensors"]


@pytest.mark.skipif(sys.platform == "win32", reason="sets a POSIX limit")
def test_an_output_may_have_more_shards_than_a_process_has_open_files(tmp_path):
    import psutil

    resource = pytest.importorskip("resource")
    save_file({f"t{n}": torch.ones(4096) for n in range(80)}, tmp_path / "m.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, limits[1]))
    try:
        convert(tmp_path / "m.safetensors", tmp_path / "out", max_shard_size=20_000, threads=3)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(list(tmp_path.glob("out/*.safetensors"))) == 80
