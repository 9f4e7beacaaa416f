"""What the AOA editor offers for the word being typed."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ....core.aoa import ATTRIBUTES, FUSED_FLAGS, quote

_WORD_END = re.compile(r"(?<![\w.$*{}])[A-Za-z0-9_.$*{}]*$")
_PLACEHOLDER = re.compile(r"\$\{[^}]*\}|\$[A-Z_]+|\*")
_MOST = 50
_SHORTEST = 2


def word_before(text: str) -> str:
    found = _WORD_END.search(text[-500:])
    return found[0] if found else ""


def completions(before: str, keys: Iterable[str], is_asked: bool = False) -> list[str]:
    """Keys up to their next dot, keeping any placeholders typed; after the arrow, attributes."""
    word = word_before(before)
    if "#" in before or word.endswith("*") or (len(word) < _SHORTEST and not is_asked):
        return []
    if "->" in before:
        names = (*(f"{name}=" for name in ATTRIBUTES), *FUSED_FLAGS)
        follows_comma = before.removesuffix(word).rstrip().endswith(",")
        return [name for name in names if follows_comma and name.startswith(word) and name != word]
    typed = r"[^.]+".join(map(re.escape, _PLACEHOLDER.split(word)[:8]))
    pattern = re.compile(rf"{typed}(\.?[^.]*\.?)")
    offered: dict[str, None] = {}
    for key in keys:
        if (found := pattern.match(key)) and found[1]:
            offered[word + found[1] if quote(key) == key else quote(key)] = None
            if len(offered) == _MOST:
                break
    return list(offered)
