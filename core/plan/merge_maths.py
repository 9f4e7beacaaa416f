"""The merge methods, as operations on the first model's weight. Every frame is a matrix."""

from __future__ import annotations

import math
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from types import ModuleType

import numpy as np

from ..adapters.kinds.kind import OnWeight
from ..adapters.kinds.tiling import TILE, bands, everything
from ..adapters.update import Array, Context
from ..errors import RefusalError
from ..geometry import Shape
from ..storage import Stored
from . import merge_arrays
from .counterparts import Foreign

_PARALLEL = 0.9995
"""The cosine from which SLERP is a straight line, as in mergekit."""

Source = Foreign | None
"""Another model's weight, or the first model's."""


def _read(context: Context, source: Source, rows: slice, columns: slice) -> Array:
    if source is None:
        return context.weight(rows, columns)
    if columns.stop - columns.start < source.mosaic.shape[1]:
        box = (range(rows.start, rows.stop), range(columns.start, columns.stop))
        source, rows = replace(source, mosaic=source.mosaic.crop(box)), everything(len(box[0]))
    out, *others = (_load(context, source, term, rows) for term in source.terms)
    for other in others:
        out += other
    return out


def _load(context: Context, source: Foreign, term: Stored, rows: slice) -> Array:
    key = source.mosaic.sources[0]
    try:
        return context.load(key, term, rows)
    except RefusalError as refusal:
        if refusal.problem.startswith(key):  # its remedy is meant for LoRAs
            refusal.file, refusal.remedy = source.model.checkpoint.path, "Use an undamaged copy."
        raise


def _steps(context: Context) -> ModuleType:
    if context.xp is not np:
        return merge_arrays
    from . import merge_kernels

    return merge_kernels


def _bands(context: Context, rows: slice, columns: slice) -> Iterator[slice]:
    """On the CPU, the many temporaries of a whole tile would be fresh memory each time."""
    budget = TILE // 4 if context.xp is np else TILE
    return bands(rows, columns.stop - columns.start, budget)


def _whole(context: Context, shape: Shape) -> Iterator[tuple[slice, slice]]:
    columns = everything(shape[1])
    return ((rows, columns) for rows in _bands(context, everything(shape[0]), columns))


@dataclass(frozen=True, slots=True)
class Differences(OnWeight):
    """Adds each weight × (model − origin), and `growth` × the origin."""

    models: tuple[tuple[Foreign, float], ...]
    origin: Source = None
    growth: float = 0.0

    def prepare(self, context: Context, shape: Shape) -> Differences:
        return self

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        origin, total = _read(context, self.origin, rows, columns), None
        for model, weight in self.models:
            part = _read(context, model, rows, columns)
            part -= origin
            if weight != 1:
                part *= weight
            if total is not None:
                part += total
            total = part
        if self.growth:
            origin *= self.growth
            total += origin
        return total


@dataclass(frozen=True, slots=True)
class Slerp(OnWeight):
    other: Foreign
    position: float

    def prepare(self, context: Context, shape: Shape) -> Differences:
        sums = np.zeros(3)
        for band in _whole(context, shape):
            ours, theirs = (_read(context, source, *band) for source in (None, self.other))
            pairs = ((ours, ours), (theirs, theirs), (ours, theirs))
            sums += [math.fsum(context.xp.einsum("ij,ij->i", *pair).tolist()) for pair in pairs]
        lengths = math.sqrt(sums[0] * sums[1])
        cosine = float(sums[2]) / lengths if lengths else 1.0
        if not abs(cosine) <= _PARALLEL:
            return Differences(((self.other, self.position),))
        angle = math.acos(cosine)
        near, far = (
            math.sin(angle * part) / math.sin(angle) for part in (1 - self.position, self.position)
        )
        return Differences(((self.other, far),), growth=near + far - 1)


@dataclass(frozen=True, slots=True)
class Sparse(OnWeight):
    """The base plus thinned differences from it: the largest (TIES), or with `seeds` (DARE) any.

    With `elects`, only differences whose sign agrees with the weighted majority count.
    """

    models: tuple[tuple[Source, float], ...]
    base: Source
    density: float
    elects: bool
    seeds: tuple[str, ...] = ()
    width: int = 0
    floors: tuple[float, ...] = ()

    def prepare(self, context: Context, shape: Shape) -> Sparse:
        floors = () if self.seeds else self._floors(context, shape)
        return replace(self, width=shape[1], floors=floors)

    def _differences(self, context: Context, base: Array, *band: slice) -> Iterator[Array]:
        for model, _ in self.models:
            difference = _read(context, model, *band)
            difference -= base
            yield difference

    def _floors(self, context: Context, shape: Shape) -> tuple[float, ...]:
        """Each model's least magnitude that is kept, exactly: its high bits, then its low ones."""
        if self.density == 1:
            return (0.0,) * len(self.models)
        xp, steps = context.xp, _steps(context)
        wanted = [max(1, int(self.density * shape[0] * shape[1])) for _ in self.models]
        found = [0] * len(self.models)
        for is_high in (True, False):
            counts = context.asarray(np.zeros((len(self.models), 1 << 16), np.int64))
            for band in _whole(context, shape):
                base = _read(context, self.base, *band)
                for index, difference in enumerate(self._differences(context, base, *band)):
                    high = -1 if is_high else found[index]
                    steps.count_digits(difference.reshape(-1).view(xp.int32), high, counts[index])
            for index, count in enumerate(counts):
                present = xp.argwhere(count).reshape(-1)
                reached = [0, *accumulate(reversed(count[present].tolist()))]
                place = bisect_left(reached, wanted[index])
                wanted[index] -= reached[place - 1]
                found[index] = found[index] << 16 | int(present[-place])
        return tuple(np.array(found, np.int32).view(np.float32).tolist())

    def _is_drawn(self, seed: str, rows: slice, columns: slice) -> np.ndarray:
        """Each element has its own place in the stream, whichever tile asks for it."""
        first, count = rows.start * self.width, (rows.stop - rows.start) * self.width
        stream = np.random.PCG64DXSM(zlib.crc32(seed.encode())).advance(first // 2)
        draws = stream.random_raw(count // 2 + 1).view(np.uint32)[first % 2 :][:count]
        return draws.reshape(-1, self.width)[:, columns] <= round(self.density * (2**32 - 1))

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        out = context.empty((rows.stop - rows.start, columns.stop - columns.start))
        for some in _bands(context, rows, columns):
            own = slice(some.start - rows.start, some.stop - rows.start)
            out[own] = self._merged(context, some, columns)
        return out

    def _merged(self, context: Context, rows: slice, columns: slice) -> Array:
        steps, base = _steps(context), _read(context, self.base, rows, columns)
        parts = [each.reshape(-1) for each in self._differences(context, base, rows, columns)]
        weights = [weight for _, weight in self.models]
        total = context.xp.zeros_like(parts[0])
        for index, (part, weight) in enumerate(zip(parts, weights, strict=True)):
            if self.seeds:
                drawn = self._is_drawn(self.seeds[index], rows, columns)
                part *= context.asarray(drawn).reshape(-1)
                floor, gain = 0.0, weight / self.density
            else:
                floor, gain = self.floors[index], weight
            steps.trim_and_add(part, np.float32(floor), np.float32(gain), total)
        if self.elects:
            majority = total
            total, votes = context.xp.zeros_like(majority), context.xp.zeros_like(majority)
            for part, weight in zip(parts, weights, strict=True):
                steps.add_agreeing(part, np.float32(weight), majority, total, votes)
            if not self.seeds:
                votes += votes == 0
                total /= votes
        total = total.reshape(base.shape)
        if self.base is not None:
            base -= context.weight(rows, columns)
            total += base
        return total
