"""Finding weights, previews and sidecar files under a folder, without opening any."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..storage import folders
from ..storage.checkpoint import ADAPTER_CONFIG, CONFIG
from .items import Item, Stamp

SIDECARS = (".json", ".civitai.info", ".txt")
_WEIGHTS = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth")
_PREVIEWS = tuple(
    f"{middle}.{ending}" for middle in (".preview", "") for ending in ("png", "jpg", "jpeg", "webp")
)
# In ComfyUI's or Forge's own folder, these are all of "models" that a LoRA can go into or be.
_APP_MARKS = {"comfy", "comfyui_version.py", "webui.py", "launch.py"}
_APP_FOLDERS = {
    *("checkpoints", "diffusion_models", "unet", "diffusers", "loras"),
    *("stable-diffusion", "lora", "lycoris"),
}
_NEVER = {"__pycache__", "node_modules", "python_embeded", "site-packages", "venv"}
_FOLDER_MARKS = {folders.PIPELINE, CONFIG, ADAPTER_CONFIG}

Listing = Mapping[str, os.DirEntry[str]]
"""A folder's entries by their names in lower case."""


class Walk:
    """Yields pending items. Links are followed, and each real folder is visited once."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self._roots = list(roots)
        self.visited: list[Path] = []
        self.unreadable: list[Path] = []

    def __iter__(self) -> Iterator[Item | None]:
        """None marks the end of a folder, so that a caller can stop in a tree without weights."""
        seen: set[str] = set()
        pending = [(os.fspath(root.absolute()), "", False) for root in reversed(self._roots)]
        while pending:
            location, label, only_known = pending.pop()
            if (real := os.path.realpath(location)) in seen:
                continue
            seen.add(real)
            try:
                with os.scandir(location) as found:
                    entries = sorted((e for e in found if e.name[0] != "."), key=lambda e: e.name)
            except OSError:
                self.unreadable.append(Path(location))
                continue
            self.visited.append(Path(location))
            listing = {entry.name.lower(): entry for entry in entries}
            is_app = "models" in listing and not _APP_MARKS.isdisjoint(listing)
            wanted = {"models"} if is_app else _APP_FOLDERS if only_known else None
            if wanted is None:
                yield from _items(location, label, entries, listing)
            yield None
            if folders.PIPELINE in listing:
                continue
            for entry in reversed(entries):
                name = entry.name.lower()
                if (name in wanted if wanted else name not in _NEVER) and _is_folder(entry):
                    inner = label if is_app else f"{label}/{entry.name}".lstrip("/")
                    pending.append((entry.path, inner, is_app))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def _items(
    location: str, label: str, entries: list[os.DirEntry[str]], listing: Listing
) -> Iterator[Item]:
    own = []
    if not _FOLDER_MARKS.isdisjoint(listing):
        own = [each for each in entries if folders.is_weights(each.name) and _is_usual(each.name)]
        if own or folders.PIPELINE in listing:
            marks = [listing[name] for name in sorted(_FOLDER_MARKS.intersection(listing))]
            stamp, name = _stamp((*own, *marks)), Path(location).name
            size = sum(size for _, size, _ in stamp)
            yield Item(location, name, label.rpartition("/")[0], size, stamp)
    for entry in entries:
        name = entry.name.lower()
        is_index = name.endswith(".index.json")
        if not (is_index or name.endswith(_WEIGHTS)) or folders.SHARD.search(name) or entry in own:
            continue
        stem = entry.name.rsplit(".", 3 if is_index else 1)[0]
        if _is_folder(entry) or not (stamp := _stamp([entry])):
            continue
        lower = stem.lower()
        stamp += _stamp(listing[lower + end] for end in SIDECARS if lower + end in listing)
        preview = next((listing[lower + e].path for e in _PREVIEWS if lower + e in listing), None)
        yield Item(entry.path, stem, label, stamp[0][1], stamp, preview)


def _is_usual(name: str) -> bool:
    return folders.SHARD.sub("", name).split(".")[0] in folders.LIBRARY_STEMS


def _stamp(entries: Iterable[os.DirEntry[str]]) -> Stamp:
    found = []
    for entry in entries:
        with suppress(OSError):  # a broken link, or a file that has just gone
            status = entry.stat()
            found.append((entry.name, status.st_size, status.st_mtime_ns))
    return tuple(found)
