"""How much of its rank a LoRA uses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..adapters.update import Factors
from ..engine import low_rank
from ..engine.lane import Lane
from ..engine.updates import Applied, PatchIndex
from ..families import Model
from ..plan.match import Match
from ..plan.patches import attach
from .working import Cancel, at_full_strength, check_in, cpu_lane, spread

USED_SHARE = 0.99
_SKETCHED_LAYERS, _SKETCH_RANK = 12, 64


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Singular values of a LoRA's update at strength 1, largest first.

    `layers` holds each layer's own. `values[i]` is the root of the sum of the layers' squared i-th
    values, and `shares[i]` the part of ‖Δ‖² that cutting every layer to rank i + 1 would keep.
    Kinds without factors are `estimated`: the first 64 values of a dozen layers.
    """

    layers: Mapping[str, np.ndarray]
    values: np.ndarray
    shares: np.ndarray
    estimated: bool

    def rank_for(self, share: float) -> int | None:
        """The least rank that keeps this share. None if it is beyond the values found."""
        enough = np.flatnonzero(self.shares >= share - 1e-9)
        return int(enough[0]) + 1 if len(enough) else None

    @property
    def used_rank(self) -> int | None:
        """The rank that keeps 99% of ‖Δ‖², and 0 for a LoRA that changes nothing."""
        return self.rank_for(USED_SHARE) if self.values.any() else 0


def spectrum_of(model: Model, match: Match, cancel: Cancel = None) -> Spectrum:
    """Reads the LoRA once. Refuses one that does not fit the model."""
    attached = attach(model, [at_full_strength(match)])
    tensors = attached.model.checkpoint.tensors
    matrices = [patch for patch in attached.patches if len(patch.frame.shape) >= 2]
    factored = [patch for patch in matrices if patch.operation.rank]
    others = [patch for patch in matrices if not patch.operation.rank]
    sketched = spread(others, _SKETCHED_LAYERS)
    layers: dict[str, np.ndarray] = {}
    sums, total = np.zeros(0), 0.0
    with cpu_lane() as lane:
        for patch in (*factored, *sketched):
            check_in(cancel)
            applied = Applied(patch, PatchIndex(tensors, ()).on(patch.frame.sources))
            if patch.operation.rank:
                squares, weight = _of_factors(lane, applied), 1.0
                total += squares.sum()
            else:
                squares, whole = _sketched(lane, applied, cancel)
                weight = len(others) / len(sketched)
                total += weight * whole
            layers[patch.name] = np.sqrt(squares)
            sums = _with_length(sums, max(len(sums), len(squares)))
            sums[: len(squares)] += weight * squares
    return Spectrum(layers, np.sqrt(sums), sums.cumsum() / (total or 1), bool(others))


def _of_factors(lane: Lane, applied: Applied) -> np.ndarray:
    """The squared singular values."""
    factors = applied.update(lane)
    assert isinstance(factors, Factors)
    squares = low_rank.Spectrum(factors.up, factors.down).squares * factors.scale**2
    return _with_length(squares, min(len(factors.down), *applied.matrix))


def _sketched(lane: Lane, applied: Applied, cancel: Cancel) -> tuple[np.ndarray, float]:
    """The largest squared singular values, and the sum of all."""
    fetch, piece = applied.sources(lane).fetch, applied.patch.frame.pieces[0]

    def read(rows: slice) -> np.ndarray:
        check_in(cancel)
        return fetch(piece, (range(rows.start, rows.stop), range(applied.matrix[1])))

    matrix = low_rank.Streamed(lane, applied.matrix, read)
    found = matrix.spectrum(low_rank.Goal(_SKETCH_RANK), seed=0)
    squares = found.squares if found else np.zeros(0)
    return _with_length(squares, min(_SKETCH_RANK, *applied.matrix)), matrix.total


def _with_length(squares: np.ndarray, length: int) -> np.ndarray:
    return np.pad(squares[:length], (0, max(0, length - len(squares))))
