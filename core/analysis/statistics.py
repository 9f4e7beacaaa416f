"""Statistics that add up over tiles."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, nan, sqrt

import numpy as np


@dataclass(frozen=True, slots=True)
class Statistics:
    """`count` is of all values. The other measures are of the finite ones."""

    count: int = 0
    nans: int = 0
    infinities: int = 0
    zeros: int = 0
    minimum: float = inf
    maximum: float = -inf
    total: float = 0.0
    squares: float = 0.0

    def plus(self, values: np.ndarray) -> Statistics:
        is_finite = np.isfinite(values)
        finite = (values if is_finite.all() else values[is_finite]).astype(np.float64).ravel()
        nans = int(np.isnan(values).sum()) if finite.size < values.size else 0
        return Statistics(
            self.count + values.size,
            self.nans + nans,
            self.infinities + values.size - finite.size - nans,
            self.zeros + int(np.count_nonzero(values == 0)),
            float(finite.min(initial=self.minimum)),
            float(finite.max(initial=self.maximum)),
            self.total + float(finite.sum()),
            self.squares + float(np.einsum("i,i", finite, finite)),
        )

    @property
    def finite(self) -> int:
        return self.count - self.nans - self.infinities

    @property
    def mean(self) -> float:
        return self.total / self.finite if self.finite else nan

    @property
    def rms(self) -> float:
        return sqrt(self.squares / self.finite) if self.finite else nan
