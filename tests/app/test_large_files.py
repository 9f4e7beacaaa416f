"""A 46 GB model, in a process whose address space is too small to map it."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.measures import assert_accurate
from tests.support.sparse import write_after_padding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and sparse files")

PADDING = 46 * 10**9
LIMIT = f"""
import mmap, resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({PADDING // 2},) * 2)
try:
    mmap.mmap(open("huge.safetensors", "rb").fileno(), 0, prot=mmap.PROT_READ)
    sys.exit("the limit does not stop the file from being mapped")
except OSError:
    pass
"""
COMMAND = """
from tensorweld.app.cli import main
main("fuse huge.safetensors -l lora.safetensors --aoa drop.aoa -o huge-fused.safetensors".split())
"""
WINDOW = """
from pathlib import Path
from PySide6.QtWidgets import QApplication
from tensorweld.app.window.main_window import MainWindow
from tests.app.window.driving import drop, press, text_of
application, window = QApplication([]), MainWindow()
window.show()
drop(window, *map(Path.cwd().joinpath, ("huge.safetensors", "lora.safetensors", "drop.aoa")))
assert "46.0 GB" in text_of(window.key_tree)
press(window, "Fuse")
window.close()
"""


@pytest.mark.parametrize("script", [COMMAND, WINDOW], ids=["command", "window"])
def test_a_weight_at_the_far_end_is_fused(script, tmp_path, request):
    generator = torch.Generator().manual_seed(0)
    weight, down, up = (torch.randn(s, generator=generator) for s in ((8, 8), (2, 8), (8, 2)))
    write_after_padding(tmp_path / "huge.safetensors", "padding", PADDING, weight)
    save_file({"last.lora_A.weight": down, "last.lora_B.weight": up}, tmp_path / "lora.safetensors")
    (tmp_path / "drop.aoa").write_text("padding -> _")  # the output would not be sparse

    finding_tests = f"import sys; sys.path.append({str(request.config.rootpath)!r})"
    command = [sys.executable, "-c", finding_tests + LIMIT + script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    (tmp_path / "huge.safetensors").unlink()

    assert done.returncode == 0, done.stderr
    fused = load_file(tmp_path / "huge-fused.safetensors")
    assert_accurate(fused["last.weight"], weight.double() + up.double() @ down.double())
