"""Where the GGUF types that we write keep their integers and scales.

Blocks are a byte matrix with a block in each row. A value is step·level + offset, with one step
and offset for each group of elements.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...dtypes import DType
from ..cpu import levels as kernels
from ..cpu.lane import KERNEL_GRIDS

_HALF_LARGEST = 65504.0
_NO_OFFSET, _ANY_OFFSET, _NEGATIVE_OFFSET = 0, 1, -1


class _Plane(NamedTuple):
    """`bits` of each level, from the byte `start` on. Each `width` bytes hold `width` consecutive
    levels in their lowest bits, the next `width` above those, and so on."""

    start: int
    bits: int
    width: int


class Layout:
    """One step of 16 bits at the block's start, and then an offset if it has one."""

    def __init__(
        self, count: int, group: int, offsets: int, planes: list[_Plane], stretches: list[float]
    ) -> None:
        self.count, self.group, self.offsets, self._planes = count, group, offsets, planes
        self._stretches = np.array(stretches, np.float32)
        levels = 1 << sum(plane.bits for plane in planes)
        self.bounds = (0, levels - 1) if offsets else (-levels // 2, levels // 2 - 1)

    def unpack(self, blocks: np.ndarray, levels: np.ndarray) -> None:
        levels[:] = self.bounds[0]
        shift = 0
        for plane in self._planes:
            packed, parts = self._views(plane, blocks, levels)
            packed = np.ascontiguousarray(packed)
            for index, part in enumerate(parts):
                part += (packed >> index * plane.bits & (1 << plane.bits) - 1) << shift
            shift += plane.bits

    def pack(self, levels: np.ndarray, blocks: np.ndarray) -> None:
        """Uses up `levels`."""
        levels -= self.bounds[0]
        for plane in self._planes:
            packed, parts = self._views(plane, blocks, levels & (1 << plane.bits) - 1)
            packed[...] = sum(part << index * plane.bits for index, part in enumerate(parts))
            levels >>= plane.bits

    def _views(
        self, plane: _Plane, blocks: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        start, bits, width = plane
        packed = blocks[:, start : start + self.count * bits // 8].reshape(len(blocks), -1, width)
        parts = levels.view(np.uint8).reshape(len(blocks), -1, 8 // bits, width)
        return packed, [parts[:, :, index] for index in range(8 // bits)]

    def grid(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Steps and offsets, by block and group."""
        return _half(blocks, 0), _half(blocks, 2) if self.offsets else None

    def fit(self, values: np.ndarray, blocks: np.ndarray) -> None:
        """Write the scales that suit these values."""
        groups = values.reshape(-1, self.group)
        found = kernels.fit_groups(groups, self.bounds, self.offsets, self._stretches)
        self._put_grid(blocks, *found.reshape(2, len(blocks), -1))

    def _put_grid(self, blocks: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> None:
        _put_half(blocks, 0, steps)
        if self.offsets:
            _put_half(blocks, 2, offsets)


class _Bytes(Layout):
    """Q8_0. llama.cpp's dot product negates levels, so -128 is never written."""

    def __init__(self) -> None:
        super().__init__(32, 32, _NO_OFFSET, [], [])
        self.bounds = (-127, 127)

    def unpack(self, blocks: np.ndarray, levels: np.ndarray) -> None:
        levels.reshape(-1, 32)[...] = blocks[:, 2:].view(np.int8)

    def pack(self, levels: np.ndarray, blocks: np.ndarray) -> None:
        blocks[:, 2:] = levels.view(np.uint8).reshape(-1, 32)

    def fit(self, values: np.ndarray, blocks: np.ndarray) -> None:
        reach = np.zeros((2, 1, len(blocks)), np.float32)
        groups = (1, values.size, 1, 32)
        kernels.widen_range(
            values.reshape(-1), KERNEL_GRIDS[DType.F32], 1.0, None, groups, 0, reach
        )
        _put_half(blocks, 0, reach.max(0).T / np.float32(127))


class _SixBitScales(Layout):
    """Q4_K and Q5_K: two units of 16 bits, then eight 6-bit multiples of each in twelve bytes."""

    def grid(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        early, late = blocks[:, 4:12].reshape(-1, 2, 4), blocks[:, 12:16]
        late = np.stack([late & 15, late >> 4], 1) | early >> 6 << 4
        multiples = np.concatenate([early & 63, late], 2)
        return _half(blocks, 0) * multiples[:, 0], -_half(blocks, 2) * multiples[:, 1]

    def _put_grid(self, blocks: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> None:
        unit = _put_half(blocks, 0, steps.max(1, keepdims=True) / 63, away=True)
        step_counts = _multiples(steps, unit, 0, 63)
        # The offset moves so that rounding the step leaves the middle level where it was.
        depths = np.maximum((step_counts * unit - steps) * (self.bounds[1] / 2) - offsets, 0)
        unit = _put_half(blocks, 2, depths.max(1, keepdims=True) / 63, away=True)
        both = np.stack([step_counts, _multiples(depths, unit, 0, 63)], 1).astype(np.uint8)
        early, late = np.split(both, 2, 2)
        blocks[:, 4:12] = (early | late >> 4 << 6).reshape(-1, 8)
        blocks[:, 12:16] = late[:, 0] & 15 | late[:, 1] << 4


class _SignedScales(Layout):
    """Q6_K: after the levels, sixteen signed multiples and their unit of 16 bits."""

    def grid(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None

    def _put_grid(self, blocks: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> None:
        largest = np.take_along_axis(steps, abs(steps).argmax(1, keepdims=True), 1)
        unit = _put_half(blocks, 208, largest / -128, away=True)
        blocks[:, 192:208] = _multiples(steps, unit, -128, 127).astype(np.int8).view(np.uint8)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _put_half(blocks: np.ndarray, start: int, values: np.ndarray, away: bool = False) -> np.ndarray:
    """`away` rounds away from zero: a unit is often subnormal, and one too small would clip."""
    values = values.clip(-_HALF_LARGEST, _HALF_LARGEST)
    halves = values.astype(np.float16)
    if away:
        halves.view(np.uint16)[...] += abs(halves) < abs(values)
    blocks[:, start : start + 2] = halves.view(np.uint8)
    return _half(blocks, start)


def _multiples(wanted: np.ndarray, unit: np.ndarray, low: int, high: int) -> np.ndarray:
    shares = np.divide(wanted, unit, out=np.zeros_like(wanted), where=unit != 0)
    # A group of small values would be wiped out by a step of zero.
    return np.where(abs(shares) < 1, np.sign(shares), np.rint(shares)).clip(low, high)


_FEW = [0, -0.5, -0.25, 0.25, 0.5, 1]
_MANY = [0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1]
LAYOUTS = {
    "q8_0": _Bytes(),
    "q4_0": Layout(32, 32, _NO_OFFSET, [_Plane(2, 4, 16)], _FEW),
    "q4_1": Layout(32, 32, _ANY_OFFSET, [_Plane(4, 4, 16)], _FEW),
    "q5_0": Layout(32, 32, _NO_OFFSET, [_Plane(6, 4, 16), _Plane(2, 1, 1)], _FEW),
    "q5_1": Layout(32, 32, _ANY_OFFSET, [_Plane(8, 4, 16), _Plane(4, 1, 1)], _FEW),
    "q4_k": _SixBitScales(256, 32, _NEGATIVE_OFFSET, [_Plane(16, 4, 32)], _MANY),
    "q5_k": _SixBitScales(256, 32, _NEGATIVE_OFFSET, [_Plane(48, 4, 32), _Plane(16, 1, 32)], _MANY),
    "q6_k": _SignedScales(256, 16, _NO_OFFSET, [_Plane(0, 4, 64), _Plane(128, 2, 32)], _MANY),
}
