"""Every benchmark of speed that needs no GPU, one after another."""

import os
import subprocess
import sys

NAMES = (
    "wide",
    "fuse",
    "quantised",
    "adapters",
    "aoa",
    "tools",
    "live",
    "window",
    "workbench",
    "gpu_costs",
)

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
commands = {name: [sys.executable, "-m", f"tests.benchmarks.bench_{name}"] for name in NAMES}
failed = [name for name, command in commands.items() if subprocess.call(command)]
sys.exit(f"Missed a target or stopped: {', '.join(failed)}" if failed else 0)
