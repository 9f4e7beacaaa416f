"""Finding the files that a mix names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..families import Model
from ..plan.recipe import LoraEntry
from .items import Item, fits
from .mixes import Mix, Wanted

_SUFFIX = re.compile(r"\.(safetensors|sft|gguf|ckpt|pt|pth)$")


@dataclass(frozen=True, slots=True)
class Problem:
    """A name with no file, or with several `candidates`. `lora` is None for the model.

    Once the person has picked a file, `entry_for` makes the LoRA's entry.
    """

    name: str
    candidates: tuple[Path, ...]
    lora: Wanted | None

    def __str__(self) -> str:
        if not self.candidates:
            return f"{self.name} is not in the library."
        return f"{self.name} could be any of: {', '.join(map(str, self.candidates))}."

    def entry_for(self, path: Path) -> LoraEntry:
        return _entry(self.lora or Wanted(self.name), path)


@dataclass(frozen=True, slots=True)
class Resolved:
    """What was found, in the mix's order. `model` is None if the mix names none, too."""

    model: Path | None
    loras: tuple[LoraEntry, ...]
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]


def resolve(mix: Mix, items: Iterable[Item], model: Model | None = None) -> Resolved:
    """Files of one name are told apart by sub-folder, and then by which fit the open `model`."""
    by_name: dict[str, list[Item]] = defaultdict(list)
    by_alias: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        by_name[item.name.casefold()].append(item)
        by_alias[item.alias.casefold()].append(item)
    problems: list[Problem] = []

    def find(name: str, lora: Wanted | None) -> Path | None:
        written = name.strip().replace("\\", "/").casefold()
        tail = _SUFFIX.sub("", written)
        stem, other = tail.rpartition("/")[2], "model" if lora else "lora"
        found = [item for item in by_name[stem] if item.kind != other]
        found = found or (by_alias[stem] if lora and stem else [])
        for suits in (
            lambda item: f"/{item.path.parent.as_posix()}/{stem}".casefold().endswith(f"/{tail}"),
            lambda item: written.endswith(item.path.name.casefold()),
            lambda item: model is None or fits(item, model) is not False,
        ):
            found = list(filter(suits, found)) or found
        paths = tuple({item.path.resolve(): item.path for item in found}.values())
        if len(paths) == 1:
            return paths[0]
        problems.append(Problem(name, paths, lora))
        return None

    found_model = find(mix.model, None) if mix.model else None
    loras = [_entry(lora, path) for lora in mix.loras if (path := find(lora.name, lora))]
    return Resolved(found_model, tuple(loras), tuple(problems), mix.notes)


def _entry(lora: Wanted, path: Path) -> LoraEntry:
    text = {} if lora.text_strength is None else {"text": lora.text_strength}
    return LoraEntry(
        path, lora.strength, component_strengths=text, block_weights=lora.block_weights
    )
