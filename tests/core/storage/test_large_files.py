import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.sparse import write_after_padding

LIMITED_FUSE = """
import mmap, resource
from tensorweld.core import fuse

resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
with open("m.sft", "rb") as file:
    try:
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    except OSError:
        fuse("m.sft", ["l.sft"], "out.sft", aoa="p.aoa", device="cpu")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and an address limit")
def test_a_file_too_big_to_map_is_fused(tmp_path):
    gap, weight = 46 * 10**9, torch.arange(32.0).reshape(4, 8)
    write_after_padding(tmp_path / "m.sft", "huge", gap, weight)
    factors = {"last.lora_A.weight": torch.ones(2, 8), "last.lora_B.weight": torch.ones(4, 2)}
    save_file(factors, tmp_path / "l.sft")
    # Only the end of the huge tensor is written, or the test would need that much disk.
    (tmp_path / "p.aoa").write_text('huge -> _, end, axis=0, sizes="[*, 2]"')

    subprocess.run([sys.executable, "-c", LIMITED_FUSE], cwd=tmp_path, check=True)

    assert torch.equal(load_file(tmp_path / "out.sft")["last.weight"], weight + 2)
