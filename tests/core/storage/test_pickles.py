import collections
import random
import zipfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tensorweld.core import RefusalError, convert, fuse, inspect
from tensorweld.core.storage import MemoryTensor, open_checkpoint
from tests.support.measures import assert_same_tensors


class ModelCheckpoint:
    """Like the callback that Lightning pickles into Stable Diffusion checkpoints."""

    def __init__(self):
        self.best = np.float64(0.5)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def awkward_tensors():
    whole = torch.randn(6, 8)
    return {
        "weight": torch.nn.Parameter(torch.randn(5, 3).bfloat16()),
        "rows": whole[2:4],
        "turned": whole.T,
        "conv": torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
        "ids": torch.arange(77).expand(1, -1),
        "fp8": torch.randn(4).to(torch.float8_e4m3fn),
        "scalar": torch.tensor(3),
    }


@pytest.mark.parametrize("form", ["zip", "old", "packed again"])
def test_tensors_come_out_and_trainer_objects_are_ignored(tmp_path, form):
    tensors, path = awkward_tensors(), tmp_path / "m.ckpt"
    if form == "old":
        del tensors["fp8"]  # torch cannot read it back from this format
    trainer = {
        "callbacks": {ModelCheckpoint: ModelCheckpoint()},
        "counts": collections.defaultdict(int, steps=3),
        "optimizer_states": [{"step": torch.ones(1)}],
    }
    torch.save(
        trainer | {"state_dict": tensors}, path, _use_new_zipfile_serialization=form != "old"
    )
    if form == "packed again":
        with zipfile.ZipFile(path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in entries.items():
                archive.writestr(name, data)
    convert(path, tmp_path / "o.safetensors")
    assert_same_tensors(load_file(tmp_path / "o.safetensors"), tensors)
    in_memory = [isinstance(t, MemoryTensor) for t in open_checkpoint(path).tensors.values()]
    assert any(in_memory) == (form != "zip")


def test_a_pickled_lora_fuses_like_its_safetensors_twin(job):
    torch.save(job.factors, job.lora.with_suffix(".pt"))
    torch.save(job.base, job.model.with_suffix(".bin"))
    fuse(job.model, [job.lora], job.out)
    twin = job.out.with_name("twin.safetensors")
    fuse(job.model.with_suffix(".bin"), [job.lora.with_suffix(".pt")], twin)
    assert_same_tensors(load_file(twin), load_file(job.out))


def test_a_pickle_runs_no_code(tmp_path):
    content = {"state_dict": {"w": torch.ones(2)}, "extra": Touches(tmp_path / "ran")}
    torch.save(content, tmp_path / "m.pt")
    assert list(open_checkpoint(tmp_path / "m.pt").tensors) == ["w"]
    assert not (tmp_path / "ran").exists()


def test_files_that_hold_no_model_are_refused(tmp_path):
    path = tmp_path / "m.pth"
    torch.save(torch.nn.Linear(2, 2), path)
    with pytest.raises(RefusalError, match="no dictionary of tensors"):
        open_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(RefusalError, match=r"m\.pth: this torch file is damaged"):
        open_checkpoint(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("lora.safetensors", "x")
    with pytest.raises(RefusalError, match="Unpack it"):
        open_checkpoint(path)


def test_slices_of_shared_storage_are_read_by_offset(tmp_path):
    rng, whole = random.Random(0), torch.randn(6, 4, 8)
    views = {
        "q": whole[..., :4],
        "k": whole[..., 4:],
        "even": whole[..., ::2],
        "line": whole[:, 1, 2],
    }
    for number in range(60):
        starts = [rng.randrange(length) for length in whole.shape]
        box = [slice(a, rng.randint(a + 1, n)) for a, n in zip(starts, whole.shape, strict=True)]
        views[f"box{number}"] = whole[tuple(box)].permute(rng.sample(range(3), 3))
    torch.save(views, tmp_path / "m.pt")
    convert(tmp_path / "m.pt", tmp_path / "o.safetensors")
    assert_same_tensors(load_file(tmp_path / "o.safetensors"), views)
    stored = open_checkpoint(tmp_path / "m.pt").tensors.values()
    assert not any(isinstance(each, MemoryTensor) for each in stored)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:1].expand(3, -1),
        lambda t: t.view(-1).unfold(0, 4, 2),
        lambda t: t[:, ::3],
        lambda t: t.diagonal(1),
        lambda t: t._neg_view(),
        lambda t: torch.complex(t, t).conj(),
    ],
)
def test_any_view_gives_its_values(tmp_path, view):
    tensor = view(torch.randn(6, 8))
    torch.save({"w": tensor}, tmp_path / "m.pt")
    convert(tmp_path / "m.pt", tmp_path / "o.safetensors")
    assert torch.equal(load_file(tmp_path / "o.safetensors")["w"], tensor)


def test_a_pickle_under_a_safetensors_name_opens(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "m.safetensors")
    assert list(open_checkpoint(tmp_path / "m.safetensors").tensors) == ["w"]


def test_nested_names_that_collide_are_refused(tmp_path):
    torch.save({"a.b": torch.ones(2), "a": {"b": torch.zeros(2)}}, tmp_path / "m.pt")
    with pytest.raises(RefusalError, match=r"two tensors the name a\.b"):
        open_checkpoint(tmp_path / "m.pt")


def test_threads_can_open_pickles_at_once(tmp_path):
    path = tmp_path / "model.ckpt"
    torch.save(
        {"state_dict": {"w": torch.ones(3)}, "args": [Namespace() for _ in range(300)]}, path
    )
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(inspect, [path] * 40))
    assert {tuple(each.tensors) for each in found} == {("w",)}
