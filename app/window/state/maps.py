"""What the impact map and the overlap view show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import floor, inf, isfinite, log10

import numpy as np

from ....core.analysis import Section, Spectrum
from ....core.errors import RefusalError
from ....core.plan.recipe import Recipe
from ....core.units import counted
from .analysis import Analysis, Difference, at_unit_strength
from .merge_survey import MergeImpact
from .uses import Use, title_of
from .wording import joined, percent_text, refusal_message

_STEPS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
_TOP_PERCENTILE = 98
_RELATED = 0.2
_UPDATES_MEASURED = 0.5


@dataclass(frozen=True, eq=False)
class ImpactMap:
    """`ratios` are by `keys`, and `top` has the last colour. With no sections, `text` says why."""

    text: str
    sections: Sequence[Section] = ()
    keys: Sequence[str] = ()
    ratios: Sequence[float] | np.ndarray = ()
    top: float = 1.0
    is_approximate: bool = False

    def grid(self, section: Section) -> np.ndarray:
        """Layers down and blocks across, which suits a wide panel."""
        return np.append(self.ratios, np.nan)[section.cells.T]


@dataclass(frozen=True, eq=False)
class PairMap:
    """`cosines` has a row for each of `pairs`, whose title ends with its overall value."""

    text: str
    pairs: Sequence[str] = ()
    blocks: Sequence[str] = ()
    cosines: np.ndarray | None = None


_NO_PAIRS = PairMap("With two or more LoRAs at work, this shows which pull the same way or cancel.")


def impact_map(analysis: Analysis, recipe: Recipe, only: Use | None = None) -> ImpactMap:
    survey, entries = analysis.survey, analysis.entries(recipe)
    if not recipe.loras:
        return ImpactMap("Add a LoRA to see where it changes the model.")
    if fault := analysis.refusal_for(recipe, only):
        return ImpactMap(refusal_message(fault).text)
    if survey is None:
        return ImpactMap("Reading…")
    if not survey.keys:
        return ImpactMap("No LoRA in the stack fits this model.")
    position = analysis.uses.index(only) if only in analysis.uses else None
    try:
        impact = survey.impact(entries, position)
    except RefusalError as refusal:
        return ImpactMap(refusal_message(refusal).text)
    # The scale is that of strength 1, so that a weaker mix looks weaker.
    unit = survey.impact(list(map(at_unit_strength, entries)), position)
    is_approximate, overall = bool(impact.approximate.any()), impact.overall
    text = joined(
        "LoRAs only, without the merge" if recipe.merge else None,
        None if position is not None or any(e.enabled for e in entries) else "Every LoRA is off",
        f"Changes these weights by {percent_text(overall)}" if isfinite(overall) else None,
        f"measuring, {analysis.share:.0%}" if analysis.share < 1 else None,
        "approximate" if is_approximate else None,
    )
    top = scale_top(unit.ratios, impact.ratios)
    return ImpactMap(text, survey.sections, survey.keys, impact.ratios, top, is_approximate)


def merge_map(found: MergeImpact | RefusalError | None) -> ImpactMap:
    if found is None:
        return ImpactMap("Reading…")
    if isinstance(found, RefusalError):
        return ImpactMap(refusal_message(found).text)
    if not found.keys:
        return ImpactMap("This merge changes nothing.")
    ratios = np.full(len(found.keys), np.nan)
    ratios[: len(found.ratios)] = found.ratios
    share = len(found.ratios) / len(found.keys)
    text = joined(
        "What the merge changes",
        f"measuring, {share:.0%}" if share < 1 else None,
        "large layers are sampled" if found.is_sampled else None,
    )
    return ImpactMap(text, found.sections, found.keys, ratios, scale_top(ratios))


def difference_map(difference: Difference) -> ImpactMap:
    found = difference.comparison
    tensors = [found.tensors[key] for key in difference.keys]
    ratios = np.array([inf if each.not_finite else each.error for each in tensors])
    spoilt = sum(bool(each.not_finite) for each in tensors)
    apart = len(found.only_in_first) + len(found.only_in_second) + len(found.shapes)
    text = f"{len(found.changed):,} of {counted(len(found.tensors), 'tensor')} differ"
    text = joined(
        f"{found.first} → {found.second}",
        text,
        f"by {percent_text(found.error)} overall" if found.error else None,
        f"{spoilt:,} with NaN or infinity" if spoilt else None,
        f"{apart:,} not compared" if apart else None,
    )
    return ImpactMap(text, difference.sections, difference.keys, ratios, scale_top(ratios))


def scale_top(*sets: np.ndarray) -> float:
    """A round number that all but a few outliers are under."""
    sizes = (abs(values[np.isfinite(values) & (values != 0)]) for values in sets)
    top = max((_high(each) for each in sizes if each.size), default=0.01)
    unit = 10.0 ** floor(log10(top))
    return next((step * unit for step in _STEPS if step * unit >= top), top)


def _high(values: np.ndarray) -> float:
    place = values.size * _TOP_PERCENTILE // 100
    return float(np.partition(values, place)[place])


def pair_map(analysis: Analysis, recipe: Recipe) -> PairMap:
    entries = analysis.entries(recipe)
    pairs = list(combinations([n for n, entry in enumerate(entries) if entry.enabled], 2))
    if pairs and (fault := analysis.refusal_for(recipe)):
        return PairMap(refusal_message(fault).text)
    if analysis.survey is None or not pairs:
        return _NO_PAIRS
    try:
        overlap = analysis.survey.overlap(entries)
    except RefusalError as refusal:
        return PairMap(refusal_message(refusal).text)
    if analysis.share >= _UPDATES_MEASURED:
        # A LoRA that changes nothing has no direction to compare.
        pairs = [pair for pair in pairs if isfinite(overlap.cosines[pair])]
    if not pairs:
        return _NO_PAIRS
    cosines = np.array([[overlap.cosines[i, j], *overlap.by_block[:, i, j]] for i, j in pairs])
    names = [(title_of(analysis.uses[i]), title_of(analysis.uses[j])) for i, j in pairs]
    closest = int(abs(np.nan_to_num(cosines[:, 0])).argmax())
    cosine, (first, second) = cosines[closest, 0], names[closest]
    text = "These LoRAs are unrelated: none repeats or cancels another."
    if abs(cosine) >= _RELATED:
        verb = "pull the same way" if cosine > 0 else "partly cancel"
        text = f"{first} and {second} {verb} ({cosine:+.2f})."
    text = text if analysis.share >= _UPDATES_MEASURED else "Measuring…"
    overall = np.nan_to_num(cosines[:, 0]).round(2) + 0
    titles = [f"{a} · {b}   {value:+.2f}" for (a, b), value in zip(names, overall, strict=True)]
    return PairMap(text, titles, overlap.blocks, cosines[:, 1:])


def used_rank_text(spectrum: Spectrum) -> str:
    if spectrum.used_rank is None:
        return f"needs a rank above {len(spectrum.values)}"
    if spectrum.estimated:
        return f"uses about rank {spectrum.used_rank}"
    return f"uses rank {spectrum.used_rank} of {len(spectrum.values)}"
