"""What each place means in the lists of block weights that people share."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import RefusalError

OUTSIDE, TEXT = "outside", "text"
INPUT_LAYERS, OUTPUT_LAYERS = "outside.in", "outside.out"
_BASE = (TEXT, OUTSIDE)
_UNET = ("input_blocks", "middle_block", "output_blocks")
# The short lists cover only the blocks that have attention, on the way down and on the way up.
_WITH_ATTENTION = {
    "sd1": ((1, 2, 4, 5, 7, 8), range(3, 12)),
    "sd2": ((1, 2, 4, 5, 7, 8), range(3, 12)),
    "sdxl": ((4, 5, 7, 8), range(6)),
}

Places = list[tuple[str, ...]]


def list_rules(
    numbers: Sequence[float], family: str | None, title: str, blocks: Sequence[str]
) -> list[tuple[str, float]]:
    """The list as (selector, weight) pairs. A block that a short list has no place for gets 0."""
    forms = {len(places): places for places in _forms(family, blocks)}
    if len(numbers) not in forms:
        *others, last = map(str, sorted(forms))
        raise RefusalError(
            f"the list has {len(numbers):,} block weights, and {title} takes "
            f"{', '.join(others)} or {last}",
            remedy="Check that the list was made for this kind of model.",
        )
    places = zip(forms[len(numbers)], numbers, strict=True)
    given = {selector: number for selectors, number in places for selector in selectors}
    return [*given.items(), *((block, 0.0) for block in blocks if block not in given)]


def _forms(family: str | None, blocks: Sequence[str]) -> list[Places]:
    each: Places = [(block,) for block in blocks]
    forms = [each, [_BASE, *each]]
    if family in _WITH_ATTENTION:
        down, up = _WITH_ATTENTION[family]
        names = [*(f"{_UNET[0]}.{n}" for n in down), _UNET[1], *(f"{_UNET[2]}.{n}" for n in up)]
        forms.append([_BASE, *((name,) if name in blocks else () for name in names)])
    elif family in ("flux1", "chroma"):
        forms.append([("clip_l",), ("t5",), (INPUT_LAYERS,), *each, (OUTPUT_LAYERS,)])
    return forms
