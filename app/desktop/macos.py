"""The launcher and file types on macOS."""

from __future__ import annotations

import json
import plistlib
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.errors import RefusalError
from .identity import APP_ID, RESOURCES, TITLE, file_types

_LAUNCHER_ID = f"{APP_ID}.launcher"
_PROPERTIES = "Contents/Info.plist"
# Finder gives files as events, which only an application receives. This one passes them on.
_DROPLET = """
on run
    open {}
end run
on open dropped
    set command_line to %s
    repeat with one_file in dropped
        set command_line to command_line & " " & quoted form of POSIX path of one_file
    end repeat
    do shell script command_line & " >/dev/null 2>&1 &"
end open
"""


def document_types() -> list[dict[str, Any]]:
    """For Info.plist. A handler of rank None takes drops, and is never chosen to open a file."""
    return [
        {
            "CFBundleTypeName": each.title,
            "CFBundleTypeExtensions": [
                suffix[1:] for suffix in ([each.shared] if each.shared else each.suffixes)
            ],
            "CFBundleTypeRole": "Viewer",
            "LSHandlerRank": "None" if each.shared else "Default",
        }
        for each in file_types()
    ]


def install(command: Sequence[str]) -> Path:
    uninstall()
    launcher = _launcher()
    launcher.parent.mkdir(exist_ok=True)
    script = _DROPLET % json.dumps(shlex.join([*command, "open"]), ensure_ascii=False)
    subprocess.run(["osacompile", "-o", launcher, "-e", script], capture_output=True, check=True)
    shutil.copyfile(RESOURCES / "tensorweld.icns", launcher / "Contents/Resources/droplet.icns")
    properties = plistlib.loads((launcher / _PROPERTIES).read_bytes())
    properties |= {"CFBundleIdentifier": _LAUNCHER_ID, "CFBundleDocumentTypes": document_types()}
    (launcher / _PROPERTIES).write_bytes(plistlib.dumps(properties))
    subprocess.run(["codesign", "-fs", "-", launcher], capture_output=True, check=True)
    return launcher


def uninstall() -> None:
    launcher = _launcher()
    if not launcher.exists():
        return
    properties = plistlib.loads((launcher / _PROPERTIES).read_bytes())
    if properties.get("CFBundleIdentifier") != _LAUNCHER_ID:
        remedy = "Move it to the Bin if you no longer want it."
        raise RefusalError("this is an application, not a launcher", file=launcher, remedy=remedy)
    shutil.rmtree(launcher)


def _launcher() -> Path:
    return Path.home() / "Applications" / f"{TITLE}.app"
