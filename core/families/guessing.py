"""Which family an adapter was trained for, from its module names and sizes alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from .catalog import all_families
from .family import Family
from .patterns import compiled, spelled_out, underscored

Modules = Mapping[str, tuple[int | None, int | None]]
"""Each module's output and input size, where the adapter shows them."""

_NUMBER = re.compile(r"(?<=_)(?:[0-9]+|\$N)(?=_|$)")
_ENOUGH = 0.75


def guess_family(modules: Modules) -> Family | None:
    families = likely_families(modules)
    return families[0] if len(families) == 1 else None


def likely_families(modules: Modules) -> tuple[Family, ...]:
    """The families that fit best. Many adapters cannot tell Flux.1 from Chroma, for example."""
    inputs = {underscored(name): size for name, (_, size) in modules.items()}
    outlines = Counter(_NUMBER.sub("0", name) for name in inputs)
    scores = {
        family: sum(outlines[name] for name in outlines.keys() & _known_outlines(family))
        for family in all_families()
    }
    best = max(scores.values())
    if not best or best < _ENOUGH * len(inputs):
        return ()
    families = [family for family, score in scores.items() if score == best]
    # A small test model has the sizes of no published one, so these only break ties.
    for fits in (_has_published_inputs, _is_deep_enough, _covers_every_block):
        if len(families) > 1:
            families = [family for family in families if fits(family, inputs)] or families
    return tuple(families)


@lru_cache(maxsize=256)
def _known_outlines(family: Family) -> frozenset[str]:
    return frozenset(
        _NUMBER.sub("0", underscored(name)) for name in spelled_out(family.adapters.modules)
    )


def _has_published_inputs(family: Family, inputs: Mapping[str, int | None]) -> bool:
    for pattern, published in family.adapters.inputs.items():
        names = filter(compiled((underscored(pattern),)).fullmatch, inputs)
        if any(inputs[name] not in (None, *published) for name in names):
            return False
    return True


def _is_deep_enough(family: Family, inputs: Mapping[str, int | None]) -> bool:
    depths = family.adapters.depths.items()
    return all(max(_numbers(pattern, inputs), default=0) < depth for pattern, depth in depths)


def _covers_every_block(family: Family, inputs: Mapping[str, int | None]) -> bool:
    """An adapter may leave blocks out, but hardly just those that another family lacks."""
    depths = family.adapters.depths.items()
    return bool(depths) and all(len(_numbers(each, inputs)) == depth for each, depth in depths)


def _numbers(pattern: str, names: Iterable[str]) -> set[int]:
    matches = map(compiled((underscored(pattern),), "_").match, names)
    return {int(match[match.lastindex]) for match in matches if match and match.lastindex}
