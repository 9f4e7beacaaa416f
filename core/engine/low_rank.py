"""The best few factors of a product, or of a matrix that arrives a band of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..adapters.kinds.tiling import bands, everything
from ..errors import RefusalError
from .lane import Lane

BAND = 1 << 21
_OVERSAMPLING = 16
_POWER_PASSES = 2
_FIRST_RANK = 48
_NOISE = 2e-7
"""Directions this much weaker than the factors are float32's rounding."""


class Goal(NamedTuple):
    """At most `rank` directions, and no more than it takes to keep `share` of the whole."""

    rank: int | None = None
    share: float | None = None

    def check(self, *, is_needed: bool) -> None:
        if is_needed and self == Goal():
            raise RefusalError("the job needs a rank or a share", remedy="Give --rank or --share.")
        if self.rank is not None and self.rank < 1:
            raise RefusalError(f"the rank must be 1 or more, not {self.rank}")
        if self.share is not None and not 0 < self.share <= 1:
            problem = f"the share must be above 0 and at most 1, not {self.share:g}"
            raise RefusalError(problem, remedy="Write 90% as 0.9.")

    def rank_for(self, squares: np.ndarray, total: float) -> int:
        """`squares` are those of the singular values, and `total` is the whole's."""
        rank = min(len(squares), self.rank or len(squares))
        if self.share is None:
            return rank
        return min(rank, int(np.searchsorted(np.cumsum(squares), self.share * total)) + 1)


class Spectrum:
    """The singular values of up·down, from the factors' small Gram matrices in float64."""

    def __init__(self, up: np.ndarray, down: np.ndarray) -> None:
        self._up, self._down = up, down
        left, right = _gram(up.T), _gram(down)
        # Trainers leave the two factors of a direction at very different sizes.
        lengths = np.sqrt(np.diag(left)), np.sqrt(np.diag(right))
        sizes = np.sqrt(lengths[0] * lengths[1])
        self._left, self._right = (
            _root(gram, length) * sizes for gram, length in zip((left, right), lengths, strict=True)
        )
        self._scales = [sizes / (length + (length == 0)) for length in lengths]
        self._u, values, self._vt = np.linalg.svd(self._left @ self._right.T)
        self.squares: np.ndarray = values[values > _NOISE * sizes.max() ** 2] ** 2

    def factors(self, lane: Lane, rank: int, scale: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """The best pair of this rank for `scale` × the product, equally large."""
        shrink = self.squares[:rank] ** -0.25 * scale**0.5
        to_up = self._scales[0][:, None] * (self._right.T @ self._vt[:rank].T) * shrink
        to_down = shrink[:, None] * (self._u[:, :rank].T @ self._left) * self._scales[1]
        return lane.matmul(self._up, to_up), lane.matmul(to_down, self._down)


def _gram(rows: np.ndarray) -> np.ndarray:
    gram = np.zeros((len(rows), len(rows)))
    for band in bands(everything(rows.shape[1]), len(rows)):
        wide = rows[:, band].astype(np.float64)
        gram += wide @ wide.T
    return gram


def _eigen(gram: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the Gram matrix that the same vectors would have at length 1."""
    lengths = lengths + (lengths == 0)
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    return np.maximum(values, 0), vectors


def _root(gram: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The R of a QR decomposition, up to a rotation, of the vectors at length 1."""
    values, vectors = _eigen(gram, lengths)
    return np.sqrt(values)[:, None] * vectors.T


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    """Rows that span these, the strongest direction first."""
    gram = _gram(rows)
    lengths = np.sqrt(np.diag(gram))
    values, vectors = _eigen(gram, lengths)
    real = values > 1e-15 * values[-1]
    mix = (vectors[:, real] / np.sqrt(values[real])).T[::-1] / (lengths + (lengths == 0))
    out = np.empty((len(mix), rows.shape[1]), np.float32)
    for band in bands(everything(rows.shape[1]), len(rows)):
        out[:, band] = mix @ rows[:, band].astype(np.float64)
    return out


class Streamed:
    """A matrix that `read` gives by rows. The first `cache_bytes` of it are read only once."""

    def __init__(
        self,
        lane: Lane,
        shape: tuple[int, int],
        read: Callable[[slice], np.ndarray],
        cache_bytes: int = 0,
    ) -> None:
        self._lane, self.shape, self._read = lane, shape, read
        rows = min(shape[0], cache_bytes // (4 * shape[1]))
        self._cache = lane.scratch("matrix", rows * shape[1]).reshape(rows, shape[1])
        self._squares: dict[int, float] = {}

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Those that are not all zeros."""
        for rows in bands(everything(self.shape[0]), self.shape[1], BAND):
            is_cached, squares = rows.stop <= len(self._cache), self._squares.get(rows.start)
            if squares == 0:
                continue
            values = self._cache[rows] if is_cached and squares else self._read(rows)
            if squares is None:
                squares = self._squares[rows.start] = sum_of_squares(values)
                if is_cached:
                    self._cache[rows] = values
            if squares:
                yield rows, values

    @property
    def total(self) -> float:
        """Its sum of squares."""
        if not self._squares:
            for _ in self.bands():
                pass
        return sum(self._squares.values())

    def spectrum(self, goal: Goal, seed: int) -> Spectrum | None:
        """Enough of its leading directions to meet the goal. None if it is zero."""
        most = min(goal.rank or min(self.shape), *self.shape)
        rank = most if goal.share is None else min(most, _FIRST_RANK)
        while spectrum := self._sketch(rank + max(_OVERSAMPLING, rank // 4), seed):
            if rank == most or spectrum.squares[:rank].sum() >= (goal.share or 1) * self.total:
                return spectrum
            rank = min(most, 3 * rank)
        return None

    def _sketch(self, count: int, seed: int) -> Spectrum | None:
        """A randomised SVD. One reading serves both products of a power iteration."""
        lane, (height, width) = self._lane, self.shape
        if min(height, width) <= count:
            whole = lane.zeros(self.shape)
            for rows, values in self.bands():
                whole[rows] = values
            one = np.eye(min(height, width), dtype=np.float32)
            pair = (one, whole) if height < width else (whole, one)
            return Spectrum(*pair) if self.total else None
        basis = np.random.default_rng(seed).standard_normal((count, width), np.float32)
        for _ in range(_POWER_PASSES):
            columns, turned = np.ascontiguousarray(basis.T), lane.zeros(basis.shape)
            for _, values in self.bands():
                turned += lane.matmul(lane.matmul(values, columns).T, values)
            if not self.total:
                return None
            basis = _orthonormal(turned)
        columns, up = np.ascontiguousarray(basis.T), lane.zeros((height, len(basis)))
        for rows, values in self.bands():
            up[rows] = lane.matmul(values, columns)
        return Spectrum(up, basis)


def sum_of_squares(values: np.ndarray) -> float:
    total = float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))
    if not total < 1e30:
        raise RefusalError(
            "the change to a weight is not a number, or too large to compute",
            remedy="Check the strengths, and that no input is damaged.",
        )
    return total
