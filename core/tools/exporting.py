"""Patches on a model, as the layers of a LoRA in some dialect."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..adapters.kinds.lora import LowRank
from ..adapters.update import Factors
from ..engine.devices import Device
from ..engine.lane import Lane
from ..engine.low_rank import BAND, Goal, Spectrum, Streamed, sum_of_squares
from ..engine.updates import Applied, PatchedTensors, PatchIndex
from ..errors import CancelledError, RefusalError
from ..families import Model
from ..geometry import Shape
from ..plan.patches import Patch
from ..plan.recipe import Resources
from ..plan.tool_jobs import DIALECTS
from ..storage import FileTensor
from .copying import copied
from .lanes import cpu_lanes
from .lora_files import Made, Step
from .spill import Spill
from .stacking import Overlap, find_overlaps, stacked
from .targets import Target

MAX_WHOLE = 1 << 24
"""The most values of a difference that is stored whole."""

_BAND_BYTES = 22 * BAND
_FACTOR_COPIES = 20
_CACHE_USES = 8
"""Fresh memory is so slow to touch that a cache must be filled this often to pay."""


def check_dialect(dialect: str) -> str:
    if dialect not in DIALECTS:
        remedy = f"Choose from {', '.join(DIALECTS)}."
        raise RefusalError(f"there is no dialect {dialect!r}", remedy=remedy)
    return dialect


def factor_room(rank: int, shape: tuple[int, int]) -> int:
    return _FACTOR_COPIES * rank * sum(shape)


class Landing(NamedTuple):
    """A patch on a target. It has `overlaps` only if it is low-rank there too."""

    applied: Applied
    overlaps: Sequence[Overlap]

    @property
    def rank(self) -> int:
        return self.applied.patch.operation.rank or 0


class Exporter:
    """Makes a step for each target. Ask for `device` once they are all made."""

    def __init__(
        self,
        model: Model,
        patches: Sequence[Patch],
        dialect: str,
        seed: int,
        cancel: threading.Event | None,
    ) -> None:
        self._stored, self._dialect = model.checkpoint.tensors, dialect
        self._index, self._seed, self._cancel = PatchIndex(self._stored, patches), seed, cancel
        self._lane_bytes, self._cache_bytes = 1, 0
        self._matrix_bytes: list[int] = []

    def device(self, resources: Resources) -> Device:
        """Reading a matrix again costs more than its arithmetic, so lanes yield to caches."""
        device = cpu_lanes(resources, self._lane_bytes)
        cache = min(max(self._matrix_bytes, default=0), sum(self._matrix_bytes) // _CACHE_USES)
        lanes = min(device.lanes, max(2, resources.memory // (self._lane_bytes + cache)))
        worthwhile = sum(self._matrix_bytes) // (_CACHE_USES * lanes)
        self._cache_bytes = min(worthwhile, max(0, resources.memory // lanes - self._lane_bytes))
        return replace(device, lanes=lanes)

    def landings(self, target: Target) -> list[Landing]:
        """The patches that reach the target, in stack order."""
        on_sources = self._patched(target).patches.values()
        # The LoRAs of a stack mostly have the same frames.
        overlaps_with = cache(partial(find_overlaps, target.view, stored=self._stored))
        found = []
        for applied in dict.fromkeys(chain.from_iterable(on_sources)):
            overlaps = overlaps_with(applied.patch.frame)
            if overlaps == []:
                continue
            is_low_rank = applied.patch.operation.rank is not None and target.takes_factors
            found.append(Landing(applied, overlaps if overlaps and is_low_rank else ()))
        return found

    def _patched(self, target: Target) -> PatchedTensors:
        return self._index.on(target.view.sources)

    def _step(self, target: Target, rank: int | None, values: int, work: int, make: Any) -> Step:
        name = f"{target.layer}.bias" if target.is_bias and not rank else target.layer
        return Step(name, target.view.sources, rank, values, work, make)

    def stacked(self, target: Target, landings: Sequence[Landing], goal: Goal) -> Step:
        """For a target whose landings all have overlaps."""
        rank = sum(each.rank * len(each.overlaps) for each in landings)
        self._lane_bytes = max(self._lane_bytes, factor_room(rank, target.matrix))
        most, sides = min(rank, goal.rank or rank), sum(target.matrix)
        make = partial(self._stack, target, goal)
        return self._step(target, most, most * sides, 4 * rank * sides, make)

    def renamed(self, target: Target, landings: Sequence[Landing]) -> Step | None:
        """For a target that one stored pair fits as it is, which then need not be decoded."""
        (applied, overlaps), *others = landings
        pair = applied.patch.operation
        if others or len(overlaps) != 1 or not isinstance(pair, LowRank) or target.is_table:
            return None
        up, down, scale = pair.up.stored, pair.down.stored, pair.scale * applied.patch.strength
        fits = (
            pair == LowRank(pair.up, pair.down, pair.scale)
            and (up.shape, down.shape) == _factor_shapes(target, pair.rank)
            and overlaps[0].is_whole(target.matrix)
            and all(isinstance(each, FileTensor) and each.dtype.bits > 8 for each in (up, down))
            and (scale == 1 if self._dialect == "peft" else scale > 0)
        )
        tensors, numbers = self._layer(target, pair.up, pair.down, scale * pair.rank)
        return copied(target, tensors, numbers, pair.rank) if fits else None

    def sketched(self, target: Target, goal: Goal) -> Step:
        rank, size = min(goal.rank or 0, *target.matrix), 4 * target.view.size
        room = _BAND_BYTES + factor_room(rank + rank // 4 + 16, target.matrix)
        self._lane_bytes = max(self._lane_bytes, room)
        self._matrix_bytes.append(size)
        make = partial(self._sketch, target, goal)
        return self._step(target, rank, rank * sum(target.matrix), size // 2, make)

    def whole(self, target: Target) -> Step:
        if self._dialect == "peft":
            raise RefusalError(
                f"peft's LoRA files cannot hold a whole difference, as {target.name} needs",
                remedy="Write another dialect, such as --to comfy.",
            )
        if target.view.size > MAX_WHOLE:
            raise RefusalError(
                f"{target.name} is {list(target.view.shape)}: it cannot take factors, and is over "
                f"the limit of {MAX_WHOLE:,} values for a whole difference",
                remedy="Fuse the LoRAs into the model instead.",
            )
        size = target.view.size
        self._lane_bytes = max(self._lane_bytes, 20 * size)
        return self._step(target, None, size, 2 * size, partial(self._whole, target))

    def measured(self, target: Target) -> Step:
        """Left out, but counted as lost."""

        def make(lane: Lane, _: Spill) -> Made:
            total = self._streamed(target, lane, 0).total
            return Made({}, None, total, total)

        self._lane_bytes = max(self._lane_bytes, _BAND_BYTES)
        return self._step(target, None, 0, 2 * target.view.size, make)

    def _stack(self, target: Target, goal: Goal, lane: Lane, spill: Spill) -> Made:
        parts = []
        # Found again, since keeping every target's overlaps and factors would fill the memory.
        for applied, overlaps in self.landings(target):
            for overlap in overlaps:
                factors = applied.update(lane)
                assert isinstance(factors, Factors)
                if scale := factors.scale * applied.patch.strength:
                    parts.append((factors._replace(scale=scale), overlap))
        if not parts:
            return Made({})
        parts.sort(key=lambda part: part[1].rows.min())
        # An alpha carries the scale without touching a bit of the factors. peft's files have none.
        scale = 1.0 if self._dialect == "peft" else abs(parts[0][0].scale)
        joined = stacked(parts, target.matrix, scale)
        rank = len(joined.down)
        if goal == Goal():
            total = 0.0
            if self._matrix_bytes:  # its size only matters beside layers that lose something
                squares = (joined.up.T @ joined.up) * (joined.down @ joined.down.T)
                total = float(squares.sum(dtype=np.float64)) * scale**2
            return Made(self._named(target, joined, lane, spill, exactly=True), rank, total)
        spectrum = Spectrum(joined.up, joined.down)
        total = float(spectrum.squares.sum())
        return self._truncated(target, spectrum, goal, total, scale, lane, spill)

    def _streamed(self, target: Target, lane: Lane, cache_bytes: int) -> Streamed:
        patched, (height, width) = self._patched(target), target.matrix
        if not target.takes_factors:  # stacked experts have very long rows
            width = target.view.shape[-1] if target.view.shape else 1
            height = target.view.size // width

        def read(rows: slice) -> np.ndarray:
            if self._cancel and self._cancel.is_set():
                raise CancelledError
            span = range(rows.start * width, rows.stop * width)
            return patched.update(lane, target.view, span).reshape(-1, width)

        return Streamed(lane, (height, width), read, cache_bytes)

    def _sketch(self, target: Target, goal: Goal, lane: Lane, spill: Spill) -> Made:
        matrix = self._streamed(target, lane, self._cache_bytes)
        seed = zlib.crc32(f"{self._seed}:{target.name}".encode())
        if spectrum := matrix.spectrum(goal, seed):
            return self._truncated(target, spectrum, goal, matrix.total, 1.0, lane, spill)
        return Made({})

    def _truncated(
        self,
        target: Target,
        spectrum: Spectrum,
        goal: Goal,
        total: float,
        scale: float,
        lane: Lane,
        spill: Spill,
    ) -> Made:
        if not (rank := goal.rank_for(spectrum.squares, total)):
            return Made({})
        tensors = self._named(target, Factors(*spectrum.factors(lane, rank, scale)), lane, spill)
        lost = total - float(spectrum.squares[:rank].sum())
        return Made(tensors, rank, total * scale**2, lost * scale**2)

    def _whole(self, target: Target, lane: Lane, spill: Spill) -> Made:
        view = target.view.permute((1, 0)) if target.turned else target.view
        values = self._patched(target).update(lane, view, range(view.size))
        if not (total := sum_of_squares(values.reshape(1, -1))):
            return Made({})
        name = f"{target.layer}.{'diff_b' if target.is_bias else 'diff'}"
        return Made({name: spill.put(lane, values.reshape(view.shape), exactly=True)}, None, total)

    def _named(
        self, target: Target, factors: Factors, lane: Lane, spill: Spill, *, exactly: bool = False
    ) -> dict[str, Any]:
        rank = len(factors.down)
        up, down = map(np.reshape, (factors.up, factors.down), _factor_shapes(target, rank))
        if self._dialect == "peft" and target.is_table:
            up, down = down.T, up.T
        down, up = (spill.put(lane, each, exactly=exactly) for each in (down, up))
        tensors, numbers = self._layer(target, up, down, factors.scale * rank)
        tensors |= {ending: spill.number(number) for ending, number in numbers.items()}
        return {f"{target.layer}.{ending}": each for ending, each in tensors.items()}

    def _layer(
        self, target: Target, up: Any, down: Any, alpha: float
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """Its tensors and its numbers, by the endings of their keys."""
        if self._dialect != "peft":
            return {"lora_down.weight": down, "lora_up.weight": up}, {"alpha": alpha}
        if target.is_table:
            return {"lora_embedding_A": down, "lora_embedding_B": up}, {}
        return {"lora_A.weight": down, "lora_B.weight": up}, {}


def _factor_shapes(target: Target, rank: int) -> tuple[Shape, Shape]:
    outputs, inputs, *kernel = target.view.shape
    return (outputs, rank, *(1 for _ in kernel)), (rank, inputs, *kernel)
