import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "packaging")
    return importlib.import_module


def test_modules_are_found_as_files(script, tmp_path):
    for name in ("app/__init__.py", "app/__main__.py", "core/new/by_name.py", "core/a.toml"):
        (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "top" / name).touch()
    assert script("contents").modules_in(tmp_path / "top") == ["top.app", "top.core.new.by_name"]


@pytest.mark.parametrize(
    ("name", "is_wanted"),
    [
        (r"PySide6\plugins\platforms\qwindows.dll", True),
        ("PySide6/Qt/plugins/platforms/libqcocoa.dylib", True),
        ("PySide6/Qt/plugins/platforms/libqwayland.so", True),
        (r"PySide6\plugins\imageformats\qsvg.dll", True),
        (r"torch\lib\torch_cuda.dll", True),
        ("torch/bin/torch_shm_manager", True),
        (r"torch\lib\cudnn64_9.dll", True),
        (r"torch\lib\cudnn_adv64_9.dll", False),
        (r"PySide6\opengl32sw.dll", False),
        ("torch/test/c10_Array_test", False),
        ("tensorweld-1.0.dist-info/direct_url.json", False),
    ],
)
def test_each_system_keeps_what_it_loads(script, name, is_wanted):
    assert script("contents").is_wanted(name) == is_wanted


def test_the_gpu_lane_needs_nothing_that_the_cpu_bundle_leaves_out(script, job):
    """On macOS that bundle drives the Apple GPU."""
    contents = script("contents")
    fusing = f"""
import sys, functools, torch
from tensorweld.core import fuse
from tensorweld.core.engine import devices
from tensorweld.core.engine.gpu import lane, torch_maths
devices.CpuLane = functools.partial(lane.GpuLane, torch.device("cpu"), torch_maths)
fuse(sys.argv[1], [sys.argv[2]], sys.argv[3], dtype="fp8", rounding="stochastic")
print(set({contents.TORCH_COMPILER}) & set(sys.modules))
"""
    said = subprocess.check_output([sys.executable, "-c", fusing, job.model, job.lora, job.out])
    assert said.strip() == b"set()"


def test_the_smoke_test_fails_on_an_unfused_model(script, tmp_path):
    job = script("smoke").Job(tmp_path)
    with pytest.raises(SystemExit, match=r"off by 100\.0%"):
        job.check(job.base, 1)


def test_the_windows_installer_quotes_paths_with_spaces(script):
    opening = r'ValueData: """{app}\tensorweld-window.exe"" open ""%1"""; Flags: uninsdeletekey'
    assert opening in script("installers").inno_registry()
