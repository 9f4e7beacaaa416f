"""A short, seeded run of each trial in stress.py."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks and mounts")


def can_mount(folder):
    command = ["mount", "-t", "tmpfs", "tmpfs", folder]
    mounted = subprocess.run(command, capture_output=True, check=False).returncode == 0
    return mounted and subprocess.run(["umount", folder], check=True).returncode == 0


@pytest.mark.parametrize("trial", ["kills", "cancels", "read-only", "full-disk"])
def test_nothing_is_harmed_or_left(trial, tmp_path):
    if trial == "full-disk" and not can_mount(tmp_path):
        pytest.skip("needs the right to mount a tmpfs")
    command = [sys.executable, "-m", "tests.faults.stress", trial, "--count", "12"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
