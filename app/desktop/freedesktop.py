"""The launcher, icons and file types on Linux."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ..folders import share_folder
from .identity import NAME, RESOURCES, SUMMARY, TITLE, file_types


def install(command: Sequence[str]) -> Path:
    share = share_folder()
    for name, content in shared_files(command).items():
        (share / name).parent.mkdir(parents=True, exist_ok=True)
        (share / name).write_bytes(content)
    _refresh(share)
    return share / "applications" / f"{NAME}.desktop"


def uninstall() -> None:
    share = share_folder()
    for name in shared_files([NAME]):
        (share / name).unlink(missing_ok=True)
    _refresh(share)


def shared_files(command: Sequence[str]) -> dict[str, bytes]:
    """By their paths under /usr/share, or under the user's counterpart of it."""
    return {
        f"applications/{NAME}.desktop": _entry(command).encode(errors="surrogateescape"),
        f"mime/packages/{NAME}.xml": _mime_types(),
        f"icons/hicolor/scalable/apps/{NAME}.svg": (RESOURCES.parent / f"{NAME}.svg").read_bytes(),
        f"icons/hicolor/256x256/apps/{NAME}.png": (RESOURCES / f"{NAME}.png").read_bytes(),
    }


def _entry(command: Sequence[str]) -> str:
    fields = {
        "Type": "Application",
        "Name": TITLE,
        "GenericName": "LoRA Fuser",
        "Comment": SUMMARY,
        "Exec": " ".join([*map(_quoted, command), "open", "%F"]),
        "Icon": NAME,
        "Terminal": "false",
        "Categories": "Science;ArtificialIntelligence;",
        "Keywords": "LoRA;checkpoint;safetensors;GGUF;merge;diffusion;",
        "MimeType": "".join(f"{each.mime};" for each in file_types()),
        "StartupWMClass": TITLE,
    }
    return "[Desktop Entry]\n" + "".join(f"{key}={value}\n" for key, value in fields.items())


def _quoted(argument: str) -> str:
    """An entry's value is unescaped once as a string, and again as a command line."""
    if re.fullmatch(r"[\w./-]+", argument):
        return argument
    in_quotes = re.sub(r'["`$\\]', r"\\\g<0>", argument)
    return '"' + in_quotes.replace("\\", "\\\\").replace("%", "%%").replace("\n", "\\n") + '"'


def _mime_types() -> bytes:
    root = Element("mime-info", xmlns="http://www.freedesktop.org/standards/shared-mime-info")
    for each in file_types():
        described = SubElement(root, "mime-type", type=each.mime)
        SubElement(described, "comment").text = each.title
        SubElement(described, "icon", name=NAME)
        SubElement(described, "sub-class-of", type=each.parent)
        for suffix in each.suffixes:
            SubElement(described, "glob", pattern=f"*{suffix}")
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _refresh(share: Path) -> None:
    """A system without these tools keeps no such caches."""
    caches = {"update-mime-database": "mime", "update-desktop-database": "applications"}
    for tool, folder in caches.items():
        if shutil.which(tool) and (share / folder).is_dir():
            subprocess.run([tool, share / folder], capture_output=True, check=True)
