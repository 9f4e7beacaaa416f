"""What the scripts here share."""

from __future__ import annotations

import subprocess
import sys
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = ("app", "core", "resources")


def run(*command: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """A command that fails ends the script."""
    words = [str(word) for word in command]
    done = subprocess.run(words, **options)
    require(not done.returncode, f"{' '.join(words)} exited with {done.returncode}")
    return done


def output_of(*command: object, **options: Any) -> str:
    return run(
        *command, stdout=subprocess.PIPE, text=True, errors="replace", **options
    ).stdout.strip()


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"error: {fault}")


def new_environment(folder: Path, *, with_pip: bool = True) -> Path:
    """Gives its interpreter."""
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=with_pip, symlinks=sys.platform != "win32")
    return python
