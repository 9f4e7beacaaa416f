"""The Start menu shortcut and file types on Windows."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .identity import RESOURCES, TITLE, file_types

CLASSES = r"Software\Classes"
# Values travel in the environment, where no path needs quoting.
_MAKE_SHORTCUT = (
    "$link = (New-Object -ComObject WScript.Shell).CreateShortcut($env:LINK_FILE);"
    "$link.TargetPath = $env:LINK_TARGET; $link.Arguments = $env:LINK_ARGUMENTS;"
    "$link.IconLocation = $env:LINK_ICON; $link.Save()"
)


class Setting(NamedTuple):
    """A value under `CLASSES`. A key that is not `ours` is shared with other programs."""

    key: str
    name: str
    value: str
    ours: bool = True


def registry_settings(command_line: str, icon: str) -> Iterator[Setting]:
    """Each key comes after its parent."""
    opening = f'{command_line} open "%1"'
    for each in file_types():
        if each.shared:
            verb = rf"SystemFileAssociations\{each.shared}\shell\{TITLE}"
            yield Setting(verb, "", f"Open as a {each.title}")
            yield Setting(verb, "NeverDefault", "")
            yield Setting(rf"{verb}\command", "", opening)
            continue
        kind = f"{TITLE}.{each.name}"
        yield Setting(kind, "", each.title)
        yield Setting(rf"{kind}\DefaultIcon", "", icon)
        yield Setting(rf"{kind}\shell", "", "open")
        yield Setting(rf"{kind}\shell\open", "FriendlyAppName", TITLE)
        yield Setting(rf"{kind}\shell\open\command", "", opening)
        for suffix in each.suffixes:
            yield Setting(rf"{suffix}\OpenWithProgids", kind, "", ours=False)


def _shortcut() -> Path:
    return Path(os.environ["APPDATA"], "Microsoft/Windows/Start Menu/Programs", f"{TITLE}.lnk")


if sys.platform == "win32":
    import winreg

    def install(command: Sequence[str]) -> Path:
        icon = str(RESOURCES / "tensorweld.ico")
        link = {
            "LINK_FILE": str(_shortcut()),
            "LINK_TARGET": command[0],
            "LINK_ARGUMENTS": subprocess.list2cmdline([*command[1:], "open"]),
            "LINK_ICON": icon,
        }
        shell = ["powershell", "-NoProfile", "-Command", _MAKE_SHORTCUT]
        subprocess.run(shell, env=os.environ | link, capture_output=True, check=True)
        for each in registry_settings(subprocess.list2cmdline(command), icon):
            with winreg.CreateKey(winreg.HKEY_CURRENT_USER, rf"{CLASSES}\{each.key}") as key:
                winreg.SetValueEx(key, each.name, 0, winreg.REG_SZ, each.value)
        return _shortcut()

    def uninstall() -> None:
        _shortcut().unlink(missing_ok=True)
        for each in reversed(list(registry_settings("", ""))):
            place = (winreg.HKEY_CURRENT_USER, rf"{CLASSES}\{each.key}")
            with suppress(FileNotFoundError):
                if each.ours:
                    winreg.DeleteKey(*place)
                else:
                    with winreg.OpenKey(*place, access=winreg.KEY_SET_VALUE) as key:
                        winreg.DeleteValue(key, each.name)
