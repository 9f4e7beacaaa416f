import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from tensorweld.core import RefusalError, convert, fuse
from tests.support.flux import random_lora, random_weights
from tests.support.measures import assert_same_tensors
from tests.support.models import build, save_pipeline, state_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def torchrun(script, *arguments):
    launch = (
        "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --local-addr 127.0.0.1"
    )
    command = [sys.executable, *launch.split(), "--rdzv-endpoint", "127.0.0.1:0", *script]
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=240, check=False
    )


def loaded_by_torch(folder, like):
    tensors = {key: torch.empty_like(value) for key, value in like.items()}
    dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    return tensors


@pytest.fixture
def model(tmp_path):
    tensors = {
        "up.weight": torch.randn(10, 6),
        "down.weight": torch.randn(6, 10),
        "b": torch.randn(6),
    }
    save_file(tensors, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors", tensors


def test_torch_loads_our_shards_after_resharding(model, tmp_path):
    path, tensors = model
    convert(path, tmp_path / "four", shards=4, shard_axes={"down": 1})
    second = load_file(sorted((tmp_path / "four").iterdir())[1])
    chunks = {"up.weight": tensors["up.weight"][3:6], "down.weight": tensors["down.weight"][:, 3:6]}
    assert_same_tensors(second, chunks)
    convert(tmp_path / "four", tmp_path / "three", shards=3, shard_axes={"up": -1, "b": 0})
    for name in ("four", "three"):
        assert_same_tensors(loaded_by_torch(tmp_path / name, tensors), tensors)


def test_fused_tensors_are_interleaved_again(tmp_path):
    gate, up = torch.randn(8, 3), torch.randn(8, 3)
    save_file({"w": torch.cat([gate, up])}, tmp_path / "m.safetensors")
    (tmp_path / "p.aoa").write_text("w -> w, fused_ffn, axis=0")
    source = tmp_path / "m.safetensors"
    for count in (2, 4):
        convert(source, source := tmp_path / str(count), shards=count, aoa=tmp_path / "p.aoa")
        for rank, shard in enumerate(sorted(source.iterdir())):
            expected = torch.cat([gate.chunk(count)[rank], up.chunk(count)[rank]])
            assert torch.equal(load_file(shard)["w"], expected)


@pytest.mark.parametrize("missing", [0, 1, 2])
def test_a_missing_shard_is_refused(model, tmp_path, missing):
    convert(model[0], tmp_path / "three", shards=3)
    sorted((tmp_path / "three").iterdir())[missing].unlink()
    with pytest.raises(RefusalError, match="2 of the 3 shards"):
        convert(tmp_path / "three", tmp_path / "o.safetensors")


_SAVE_SHARDED = """
import os, sys, torch, torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
mesh = init_device_mesh("cpu", (2,))
places = {"up.weight": Shard(0), "down.weight": Shard(1), "b": Replicate()}
tensors = {k: distribute_tensor(v, mesh, [places[k]]) for k, v in load_file(sys.argv[1]).items()}
dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(sys.argv[2], save_distributed=True))
torch.distributed.barrier()
os._exit(0)  # the mesh keeps gloo's threads alive, and they can abort an orderly exit
"""


def test_we_load_torchs_shards(model, tmp_path):
    (tmp_path / "save.py").write_text(_SAVE_SHARDED)
    done = torchrun([str(tmp_path / "save.py")], model[0], tmp_path / "theirs")
    assert done.returncode == 0, done.stderr
    convert(tmp_path / "theirs", tmp_path / "o.safetensors")
    assert_same_tensors(load_file(tmp_path / "o.safetensors"), model[1])


@pytest.fixture
def arguments(tmp_path):
    shapes = {f"blocks.{n}.weight": (2049, 2051) for n in range(3)}
    save_file(random_weights(shapes), tmp_path / "m.safetensors")
    save_file(random_lora(shapes, size=2e-5), tmp_path / "l.safetensors")
    return ["fuse", tmp_path / "m.safetensors", "-l", tmp_path / "l.safetensors"]


def test_two_ranks_write_what_one_process_writes(arguments, tmp_path):
    done = torchrun(["-m", "tensorweld.app"], *arguments, "-o", tmp_path / "two.safetensors")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("changes 3 tensors") == 1
    fuse(arguments[1], [arguments[3]], tmp_path / "one.safetensors")
    assert (tmp_path / "two.safetensors").read_bytes() == (
        tmp_path / "one.safetensors"
    ).read_bytes()


_SECOND_RANK_DIES = """
import os
from tensorweld.app.cli import main
from tensorweld.core.storage.writing import FileWriter
if os.environ["RANK"] == "1":
    FileWriter.write = lambda *_: os._exit(77)
main()
"""


def test_a_rank_that_dies_leaves_no_output(arguments, tmp_path):
    (tmp_path / "dies.py").write_text(_SECOND_RANK_DIES)
    done = torchrun([str(tmp_path / "dies.py")], *arguments, "-o", tmp_path / "o.safetensors")
    assert "77" in done.stderr, "the second rank had a share of the work"
    assert done.returncode != 0
    assert not (tmp_path / "o.safetensors").exists()


def test_a_pipelines_shards_become_a_pipeline_again(tmp_path):
    parts = {"transformer": build("flux1"), "text_encoder": build("clip_l")}
    convert(save_pipeline(tmp_path / "pipeline", **parts), tmp_path / "two", shards=2)
    convert(tmp_path / "two", tmp_path / "whole")
    for name, part in parts.items():
        loaded = type(part).from_pretrained(tmp_path / "whole" / name)
        assert_same_tensors(state_of(loaded), state_of(part))
