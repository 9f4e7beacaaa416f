"""One slow pass over a model and its LoRAs, after which any strengths cost next to nothing.

The stack's update to a tensor is Σ cᵢ·Δᵢ, so its squared norm is cᵀ·G·c with Gᵢⱼ = ⟨Δᵢ, Δⱼ⟩.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from time import monotonic

import numpy as np

from ..engine.lane import Lane
from ..engine.updates import PatchedTensors, PatchIndex
from ..errors import naming_file
from ..families import Model
from ..plan.blocks import blocks_of
from ..plan.match import Match
from ..plan.patches import attach, role_strengths
from ..plan.recipe import LoraEntry
from . import products
from .figures import Impact, Overlap, cosines
from .products import Pair
from .sections import arrange
from .store import Numbers, identity, prune
from .working import Cancel, at_full_strength, check_in, cpu_lane

Progress = Callable[[float], object] | None
_REPORT_EVERY = 0.1


class Survey:
    """`matches` has an item for each LoRA of the stack, turned on or not: None if it is unreadable.

    Making one reads only headers. `keys` are the model's tensors that any LoRA touches, and
    `sections` arrange them. While one thread measures, others may ask for figures. Methods take
    `entries` in the order of `matches`, and refuse block weights that do not fit the model.
    """

    def __init__(self, model: Model, matches: Sequence[Match | None]) -> None:
        self._source, self._count = model, len(matches)
        self._matches = {
            at: match
            for at, match in enumerate(matches)
            if match and not match.refusal(at_full_strength(match)[0])
        }
        attached = attach(model, [at_full_strength(match) for match in self._matches.values()])
        self._model, positions = attached.model, list(self._matches)
        self._patches = [(positions[patch.lora], patch) for patch in attached.patches]
        self._loras_on: dict[str, set[int]] = defaultdict(set)
        follows: list[tuple[str, int, str, int]] = []
        for lora, patch in self._patches:
            sources = patch.frame.sources
            if patch.operation.reads_weight:
                earlier = [(key, other) for key in sources for other in self._loras_on[key]]
                follows += [(key, lora, *each) for key in sources for each in earlier]
            for key in sources:
                self._loras_on[key].add(lora)

        self.keys = tuple(key for key in self._model.checkpoint.tensors if key in self._loras_on)
        self.sections = arrange(self._model, self.keys)
        self._index = {key: at for at, key in enumerate(self.keys)}
        self._touches = np.zeros((len(self.keys), self._count), bool)
        for key, loras in self._loras_on.items():
            self._touches[self._index[key], list(loras)] = True
        self._follows = np.array(
            [(self._index[a], i, self._index[b], j) for a, i, b, j in follows], int
        ).reshape(-1, 4)
        self._blocks = blocks_of(self._model)
        sites = [self._blocks.sites[key] for key in self.keys]
        self._roles, self._role_of = _numbered([site.component.role for site in sites])
        self._bands, self._band_of = _numbered([site.band for site in sites], self._blocks.names)
        self._grams = np.zeros((len(self.keys), self._count, self._count))
        self._measured = np.zeros(len(self.keys), bool)
        self._base = np.full(len(self.keys), np.nan)
        self._settled = np.zeros(len(self.keys), bool)
        self._exact: tuple[bytes, dict[int, float]] = b"", {}

    @property
    def is_complete(self) -> bool:
        return bool(self._measured.all() and self._settled.all())

    def impact(self, entries: Sequence[LoraEntry], only: int | None = None) -> Impact:
        """Of the whole stack, or of the LoRA at position `only` as if it were fused alone."""
        factors = self._coefficients(entries, only)
        measured, provisional = self._measured.copy(), ~self._settled
        approximate = self._approximate(factors)
        with np.errstate(all="ignore"):
            squares = np.einsum("ki,kij,kj->k", factors, self._grams, factors).clip(0)
            squares[~measured] = np.nan
            setting, exact = self._exact
            if exact and setting == factors.tobytes():
                squares[list(exact)], approximate[:] = list(exact.values()), False
            ratios = np.sqrt(np.where(squares == 0, 0, squares / self._base))
            known = np.isfinite(squares + self._base)
            known &= self._touches[:, self._counted(entries, only)].any(1)
            overall = float(np.sqrt(squares[known].sum() / self._base[known].sum()))
        return Impact(ratios, np.sqrt(squares), provisional, approximate, overall)

    def overlap(self, entries: Sequence[LoraEntry]) -> Overlap:
        """Between the LoRAs as they are weighted, over the tensors measured so far."""
        factors = self._coefficients(entries)
        grams = np.zeros((len(self._bands), self._count, self._count))
        with np.errstate(all="ignore"):
            np.add.at(grams, self._band_of, self._grams * factors[:, :, None] * factors[:, None, :])
            total = grams.sum(0)
            combined = float(np.sqrt(total.sum().clip(0) / total.trace()))
            return Overlap(cosines(total), self._bands, cosines(grams), combined)

    def measure(self, progress: Progress = None, cancel: Cancel = None) -> None:
        """The slow pass. `progress` gets the share done, on this thread, when figures have changed.

        The map fills from the LoRAs and samples of the model, and then settles as the model is
        read. What is measured is cached, even if `CancelledError` or `RefusalError` ends the pass.
        """
        tensors, model = self._model.checkpoint.tensors, identity(self._source.checkpoint)
        files = {at: identity(match.adapter.checkpoint) for at, match in self._matches.items()}
        norms = Numbers([model])
        stores = {
            (i, j): Numbers([model, *sorted((files[i], files[j]), key=str)])
            for i, j in combinations_with_replacement(self._matches, 2)
        }
        # Each LoRA alone, so that a kind that reads the weights sees the model's own.
        indexes = {
            at: PatchIndex(tensors, [patch for lora, patch in self._patches if lora == at])
            for at in self._matches
        }
        report = _Reporter(progress, 2 * len(self.keys))
        try:
            with cpu_lane() as lane:
                for at, key in enumerate(self.keys):
                    check_in(cancel)
                    self._settled[at] = key in norms.values
                    if self._settled[at]:
                        self._base[at] = norms.values[key]
                    else:
                        self._base[at] = products.estimated_squared_norm(lane, tensors[key])
                    self._measure_updates(lane, key, indexes, stores, cancel)
                    report.step()
                for at, key in enumerate(self.keys):
                    if not self._settled[at]:
                        norms.values[key] = products.squared_norm(lane, tensors[key], cancel)
                        self._base[at], self._settled[at] = norms.values[key], True
                    report.step()
        finally:
            for store in (norms, *stores.values()):
                store.save()
            prune()

    def measure_exactly(
        self, entries: Sequence[LoraEntry], progress: Progress = None, cancel: Cancel = None
    ) -> None:
        """Run the engine on the approximate tensors. `impact` is then exact for this setting."""
        factors = self._coefficients(entries)
        wanted = np.flatnonzero(self._approximate(factors)).tolist()
        stack = [(entries[at], match) for at, match in self._matches.items()]
        attached = attach(self._source, stack)
        index = PatchIndex(attached.model.checkpoint.tensors, attached.patches)
        report, exact = _Reporter(progress, len(wanted)), {}
        with cpu_lane() as lane:
            for at in wanted:
                key = self.keys[at]
                exact[at] = products.squared_update(lane, key, index.on([key]), cancel)
                if len(exact) == len(wanted):
                    self._exact = factors.tobytes(), exact
                report.step()

    def _measure_updates(
        self,
        lane: Lane,
        key: str,
        indexes: dict[int, PatchIndex],
        stores: dict[Pair, Numbers],
        cancel: Cancel,
    ) -> None:
        at, loras = self._index[key], sorted(self._loras_on[key])
        pairs = list(combinations_with_replacement(loras, 2))
        if missing := [pair for pair in pairs if key not in stores[pair].values]:
            patched: dict[int, PatchedTensors] = {lora: indexes[lora].on([key]) for lora in loras}
            for pair, value in products.inner_products(lane, key, patched, missing, cancel).items():
                stores[pair].values[key] = value
        for i, j in pairs:
            self._grams[at, i, j] = self._grams[at, j, i] = stores[i, j].values[key]
        self._measured[at] = True

    def _coefficients(self, entries: Sequence[LoraEntry], only: int | None = None) -> np.ndarray:
        if len(entries) != self._count:
            raise ValueError(f"the survey is of {self._count} LoRAs, not {len(entries)}")
        factors = np.zeros((len(self.keys), self._count))
        for at in self._counted(entries, only):
            entry = entries[at]
            strengths = role_strengths(entry)
            factors[:, at] = np.array([strengths[role] for role in self._roles])[self._role_of]
            if weights := entry.block_weights:
                with naming_file(entry.path):
                    factors[:, at] *= self._blocks.multipliers(weights, self.keys)
        return factors

    def _counted(self, entries: Sequence[LoraEntry], only: int | None) -> list[int]:
        return [at for at in self._matches if at == only or (only is None and entries[at].enabled)]

    def _approximate(self, factors: np.ndarray) -> np.ndarray:
        key, lora, earlier_key, earlier = self._follows.T
        marks = np.zeros(len(self.keys), bool)
        marks[key[(factors[key, lora] != 0) & (factors[earlier_key, earlier] != 0)]] = True
        return marks


class _Reporter:
    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total, self._done, self._last = progress, total, 0, 0.0

    def step(self) -> None:
        self._done += 1
        if self._progress and (self._done == self._total or monotonic() > self._last):
            self._last = monotonic() + _REPORT_EVERY
            self._progress(self._done / self._total)


def _numbered(
    names: Sequence[str], first: Sequence[str] = ()
) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct names, and each name's position among them."""
    positions = {name: at for at, name in enumerate(dict.fromkeys((*first, *names)))}
    return tuple(positions), np.array([positions[name] for name in names], int)
