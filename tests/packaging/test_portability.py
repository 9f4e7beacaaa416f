"""The rules of Windows, applied on any system."""

import os
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from tensorweld.core import fuse
from tests.support.flux import exact_update
from tests.support.jobs import make_job
from tests.support.measures import assert_accurate


def in_use(place):
    """The files at or under this path that are open or mapped."""
    process = psutil.Process()
    mapped = process.memory_maps() if psutil.LINUX else []
    paths = (Path(each.path) for each in (*process.open_files(), *mapped))
    return [path for path in paths if path.is_relative_to(place)]


@pytest.mark.parametrize("name", ["résultat 模型.safetensors", "résultat 模型"])
def test_a_job_moves_no_open_file_and_leaves_none_open(name, tmp_path, monkeypatch):
    job = make_job(tmp_path, hidden=256)
    for call in ("O_DIRECT", "posix_fallocate", "pread", "pwrite"):
        monkeypatch.delattr(os, call, raising=False)
    moved = []

    def strict(move):
        def checked(source, target):
            moved.append(in_use(source) + in_use(target))
            return move(source, target)

        return checked

    for call in ("rename", "replace"):
        monkeypatch.setattr(Path, call, strict(getattr(Path, call)))
    output = tmp_path / ("长 " * 20 + "folder") / name
    for strength in (0.3, 0.8):
        fuse(job.model, [(job.lora, strength)], output, rounding="nearest", force=True)

    assert len(moved) >= 2 and not any(moved)
    assert in_use(tmp_path) == []
    key = "double_blocks.0.img_mlp.0.weight"
    fused = load_file(output if output.is_file() else next(output.glob("*.safetensors")))
    assert_accurate(fused[key], job.base[key] + exact_update(key, [(job.factors, 0.8)]))
