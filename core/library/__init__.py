"""The models and LoRAs in a person's folders, and mixes brought in from other tools.

library = Library(saved_folders())
library.scan(show, cancel)                    # off the UI thread; again when a folder changes
rows = search(library.items, "anime sdxl")
[mix, *others] = parse_mixes(pasted_text)     # or read_mixes(dropped_file)
found = resolve(mix, library.items)           # .model, .loras, .problems
"""

from .items import Item, fits, search
from .mixes import Mix, Wanted
from .reading import MIX_SUFFIXES, parse_mixes, read_mixes
from .resolving import Problem, Resolved, resolve
from .scanning import Library, save_folders, saved_folders

__all__ = [
    "MIX_SUFFIXES",
    "Item",
    "Library",
    "Mix",
    "Problem",
    "Resolved",
    "Wanted",
    "fits",
    "parse_mixes",
    "read_mixes",
    "resolve",
    "save_folders",
    "saved_folders",
    "search",
]
