"""Giving a pip or portable install a launcher, for this user only."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.errors import RefusalError

if sys.platform == "win32":
    from . import windows as system
elif sys.platform == "darwin":
    from . import macos as system
else:
    from . import freedesktop as system


def install_launcher() -> Path:
    with _refusing("add the launcher"):
        return system.install(_window_command())


def uninstall_launcher() -> None:
    with _refusing("remove the launcher"):
        system.uninstall()


def _window_command() -> list[str]:
    program, is_bundled = Path(sys.executable), hasattr(sys, "frozen")
    if sys.platform == "win32":  # these open no console
        program = program.with_name("tensorweld-window.exe" if is_bundled else "pythonw.exe")
    # Without -P, Python would import from the folder that a file was opened in.
    return [str(program)] if is_bundled else [str(program), "-P", "-m", "tensorweld.app"]


@contextmanager
def _refusing(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusalError(f"cannot {action}: {error.strerror}", file=error.filename) from error
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()
        raise RefusalError(f"cannot {action}: {error.cmd[0]} failed ({said})") from error
