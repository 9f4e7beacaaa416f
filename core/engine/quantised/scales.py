"""Choosing a scaled weight's scales. Old ones stay, since new ones round every weight again."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...dtypes import GRIDS, DType
from ...geometry import Box, Piece, flat_span
from ...storage import QuantisedTensor
from ...storage.codecs import ScaledCodec
from ...storage.codecs.scaled import SCALE, ZERO
from ..arrays import Array
from ..gather import Sources, gather
from ..lane import Codes, Lane
from ..values import boxed
from .decoding import encode_grid, host_floats, multipliers, numbers, read_grid, spread
from .exact import Exact

INT8_BOUNDS = (-128, 127)
_INT8_SLACK = 2
"""How many steps past its range an int8 group is clamped before it gets a new scale."""


class Scales(NamedTuple):
    """By group, with scales as they are stored."""

    scales: np.ndarray
    zeros: np.ndarray


def old_scales(lane: Lane, exact: Exact, codec: ScaledCodec) -> Scales:
    """NaN for the groups that have none to keep."""
    old = _inherited(lane, exact, codec, SCALE)
    zeros = _inherited(lane, exact, codec, ZERO) if codec.zero_type else np.zeros_like(old)
    return Scales(old, zeros)


def safe_reach(codec: ScaledCodec, old: Scales) -> np.ndarray:
    """For each group, a magnitude up to which it is sure to keep its scale, or else NaN."""
    if codec.codes is DType.I8:
        # A new zero point would need the true range on both sides.
        limit = np.nan if codec.zero_type else INT8_BOUNDS[1] + _INT8_SLACK
    else:
        limit = GRIDS[codec.codes].reach
    units = multipliers(codec, old.scales)
    is_plain = np.isfinite(units) & (units > 0) & (old.zeros == 0)
    return np.where(is_plain, units * np.float32(limit * (1 - 1e-5)), np.float32(np.nan))


def choose_scales(lane: Lane, codec: ScaledCodec, inherited: Scales, reach: np.ndarray) -> Scales:
    """`reach` is how far each group goes below zero and above it."""
    (old, zeros), (below, above) = inherited, reach
    unit, largest = multipliers(codec, old), reach.max(0)
    fits = np.isfinite(unit) & (unit != 0) & np.isfinite(zeros)
    is_offset = codec.zero_type is not None and codec.codes is DType.I8
    if codec.codes is DType.I8:
        low, high = INT8_BOUNDS
        fits &= (unit > 0) & (zeros + above / unit <= high + _INT8_SLACK)
        fits &= zeros - below / unit >= low - _INT8_SLACK
        new = (below + above) / (high - low) if is_offset else largest / high
    else:
        grid = GRIDS[codec.codes]
        excess = largest / abs(unit) / grid.reach * (1 + 1e-6)
        # A power of two moves every code along the same grid, and so loses nothing.
        growth = np.exp2(np.ceil(np.log2(np.fmax(excess, 1)))).astype(np.float32)
        old = old / growth if codec.naming.divides else old * growth
        fits &= zeros == 0
        new = largest / np.float32(grid.largest)
    new = multipliers(codec, np.where(new > np.finfo(np.float32).tiny, new, np.float32(1)))
    codes = Codes(encode_grid(np.where(fits, old, new), codec.scale_type), codec.scale_type)
    scales = numbers(lane, codes, np.empty(old.size, np.float32)).reshape(old.shape)
    new_zeros = np.rint(below / scales) + INT8_BOUNDS[0] if is_offset else 0
    return Scales(scales, np.where(fits, zeros, new_zeros).astype(np.float32))


def _inherited(lane: Lane, exact: Exact, codec: ScaledCodec, role: str) -> np.ndarray:
    """For each group, the scale or zero that all its elements had before, or else NaN."""
    mosaic = exact.weight.mosaic
    groups = codec.groups(mosaic.shape)
    sources = {
        name: tensor
        for name in mosaic.sources
        if isinstance(tensor := exact.tensors[name], QuantisedTensor) and role in tensor.parts
        if isinstance(theirs := tensor.codec, ScaledCodec)
        if (theirs.codes, theirs.naming.divides) == (codec.codes, codec.naming.divides)
    }
    least, most = (np.full(groups.grid, np.nan, np.float32) for _ in range(2))
    if len(sources) < len(mosaic.sources) or not sources:
        return least
    first = next(iter(sources.values()))
    if len(sources) == 1:
        old = read_grid(lane, first, role, range(int(np.prod(first.shape))))
        is_whole = mosaic.is_run and mosaic.shape == first.shape and codec.reads_like(first.codec)
        if old.size == 1 or is_whole:
            return np.broadcast_to(old, groups.grid)

    def fetch(piece: Piece, box: Box) -> Array:
        tensor = sources[piece.source]
        assert isinstance(tensor.codec, ScaledCodec)
        span = flat_span(box, tensor.shape)
        grid, theirs = read_grid(lane, tensor, role, span), tensor.codec.groups(tensor.shape)
        return boxed(spread(lane, "spread", grid, theirs, span), box, tensor)

    edges = np.arange(0, groups.columns, groups.width)
    for cell in (cell for cells in exact.tiles for cell in cells):
        each = host_floats(lane, "steps", len(cell))
        gather(mosaic, cell, Sources(lambda name: sources[name].shape, fetch, by_span=True), each)
        bands = np.arange(cell.start, cell.stop, groups.columns) // groups.columns // groups.height
        for extreme, found in ((np.fmin, least), (np.fmax, most)):
            extreme.at(found, bands, extreme.reduceat(each.reshape(len(bands), -1), edges, 1))
    return np.where(least == most, least, np.float32(np.nan))
