"""What a bug report needs, without what identifies the person who makes it."""

from __future__ import annotations

import getpass
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .identity import NAME, TITLE
from .log import recent_lines

_LIBRARIES = ("torch", "numba", "numpy", "PySide6-Essentials", "triton", "gguf")
_LOG_LINES = 40
_LONGEST_LINE = 500
_FRAME = re.compile(r'([\s|]*File ")(.*)(", line \d+.*)')
_CODE = re.compile(r".*/(?:site-packages|dist-packages|_internal|Frameworks|python3\.\d+|Lib)/(.+)")
# A path may hold spaces, so one without quotes is taken to reach the next ": " or the line's end.
_PATH = re.compile(r"""(?<!\w)(['"])(?:(?!\1).)*[/\\].*?\1(?!\w)|[^\s'"(=]*[/\\]\S.*?(?=: |$)""")


def diagnostics(crash: str = "") -> str:
    import psutil

    kind = "bundle" if hasattr(sys, "frozen") else "Python package"
    memory = psutil.virtual_memory().total / 1e9
    facts = [
        f"{TITLE} {version(NAME)} ({kind})",
        f"{platform.platform()}, {psutil.cpu_count()} threads, {memory:.0f} GB",
        f"Python {platform.python_version()}",
    ]
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            facts.append(f"{library} {version(library)}")
    recent = "\n".join(recent_lines(_LOG_LINES))
    parts = ("\n".join(facts), anonymous(crash), recent and f"Log:\n{anonymous(recent)}")
    return "\n\n".join(filter(None, parts))


def anonymous(text: str) -> str:
    """Without paths and the names of the user and the computer. Code keeps its module's path."""
    text = "\n".join(_without_paths(line[:_LONGEST_LINE]) for line in text.splitlines())
    for name in sorted(_own_names(), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text)
    return text


def _without_paths(line: str) -> str:
    frame = _FRAME.fullmatch(line)
    if frame is None:
        return _PATH.sub("<path>", line)
    path, ours = frame[2].replace("\\", "/"), f"{Path(__file__).parents[2].as_posix()}/"
    if path.startswith(ours):
        module = f"{NAME}/{path.removeprefix(ours)}"
    elif re.fullmatch(r"\w[\w/]*\.py", path):  # as in a bundle
        module = path
    else:
        module = found[1] if (found := _CODE.fullmatch(path)) else path.rpartition("/")[2]
    return frame[1] + module + frame[3]


def _own_names() -> set[str]:
    names = {platform.node(), platform.node().partition(".")[0]}
    with suppress(OSError, KeyError, RuntimeError):  # a container's user may have no name
        names.add(Path.home().name)
        names.add(getpass.getuser())
    return names - {""}
