"""Name patterns in family files: `$N` is a number, `**` any text and `{a,b}` either."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

_CHOICE = re.compile(r"\{([^{}]*)\}")
_WILDCARD = re.compile(r"(\$N|\*\*)")
_REGEX = {"$N": "([0-9]{1,9})", "**": ".*"}


def spelled_out(patterns: Iterable[str]) -> Iterator[str]:
    """Every combination of the choices."""
    for pattern in patterns:
        if choice := _CHOICE.search(pattern):
            before, after = pattern[: choice.start()], pattern[choice.end() :]
            yield from spelled_out(before + each + after for each in choice[1].split(","))
        else:
            yield pattern


def underscored(name: str) -> str:
    """As kohya writes module names. Dotted and underscored names are compared in this form."""
    return name.replace(".", "_")


@lru_cache(maxsize=512)
def compiled(patterns: tuple[str, ...], ending: str = "") -> re.Pattern[str]:
    """A regex for any of the patterns, followed by the regex `ending`."""
    choices = (
        "".join(_REGEX.get(part) or re.escape(part) for part in _WILDCARD.split(pattern))
        for pattern in spelled_out(patterns)
    )
    return re.compile(f"(?:{'|'.join(choices) or '(?!)'}){ending}")


def within(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the start of a name that is one of these modules, or lies inside one."""
    return compiled(patterns, r"(?:\.|$)")
