"""Rounding a weight into GGUF blocks."""

from __future__ import annotations

import numpy as np

from ...dtypes import DType
from ...plan.physical import unchanged_parts
from ...storage.codecs import BlockCodec
from ...storage.tensors import CODES
from ..cpu.levels import outgrown
from ..grids import Grid, round_on_host
from ..lane import Codes, Lane
from ..rounding import Tally
from ..values import TILE_SLOT, read_codes
from .block_layouts import LAYOUTS
from .decoding import host_floats, spread_flat
from .exact import Cells, Exact


class BlockEncoder:
    """Blocks that exist keep their scales, unless the update takes them far out of range."""

    def __init__(self, exact: Exact, codec: BlockCodec) -> None:
        self.exact, self._codec, self._layout = exact, codec, LAYOUTS[codec.label]
        self._old = unchanged_parts(exact.weight.mosaic, codec, exact.tensors).get(CODES)

    def nbytes(self, count: int) -> int:
        return self._codec.nbytes(count)

    def fill(self, lane: Lane, cells: Cells, out: np.ndarray) -> Tally:
        exact, stored, tally = self.exact, None, Tally()
        first = self.nbytes(cells[0].start)
        if self._old is None:
            stored = exact.read(lane, cells)
        else:
            out[:] = read_codes(lane, self._old, range(first, first + out.size), TILE_SLOT)
        for cell in cells:
            own = out[self.nbytes(cell.start) - first : self.nbytes(cell.stop) - first]
            blocks, update = own.reshape(-1, self._codec.size), exact.host_update(lane, cell)
            levels = lane.buffer("levels", len(cell)).view(np.int8)
            if self._old is None:
                base = exact.host_base(lane, stored, cells, cell)
                grid = self._fitted(lane, blocks, base, update)
            elif update is not None:
                base = host_floats(lane, "base", len(cell))
                grid = self._kept(lane, blocks, levels, base, update)
            else:
                continue
            options = (exact.tiler.rounding, exact.counter(cell), exact.row)
            rounded = round_on_host(lane, Codes(base, DType.F32), update, grid, levels, *options)
            self._layout.pack(levels, blocks)
            tally = tally.plus(rounded)
        return tally

    def _fitted(
        self, lane: Lane, blocks: np.ndarray, base: np.ndarray, update: np.ndarray | None
    ) -> Grid:
        """Give the blocks new scales, and take their offsets out of `base`."""
        layout, wanted = self._layout, base
        if update is not None:
            wanted = np.add(base, update, out=host_floats(lane, "steps", base.size))
        layout.fit(wanted, blocks)
        steps, offsets = layout.grid(blocks)
        if offsets is not None:
            base -= spread_flat(lane, "steps", offsets, layout.group)
        return Grid(DType.I8, spread_flat(lane, "steps", steps, layout.group), layout.bounds)

    def _kept(
        self,
        lane: Lane,
        blocks: np.ndarray,
        levels: np.ndarray,
        base: np.ndarray,
        update: np.ndarray,
    ) -> Grid:
        """Write the blocks' values, less their offsets, into `base`."""
        layout = self._layout
        layout.unpack(blocks, levels)
        bounds = (min(layout.bounds[0], int(levels.min())), layout.bounds[1])
        old_steps, old_offsets = layout.grid(blocks)
        steps = spread_flat(lane, "steps", old_steps, layout.group)
        np.multiply(levels, steps, out=base)
        moved = np.flatnonzero(outgrown(base, update, steps, bounds, layout.count))
        if moved.size:
            shape = (len(blocks), -1, layout.group)
            refitted, values = blocks[moved], base.reshape(shape)[moved]
            if old_offsets is not None:
                values += old_offsets[moved, :, None]
            layout.fit(values + update.reshape(shape)[moved], refitted)
            new_steps, new_offsets = layout.grid(refitted)
            if new_offsets is not None:
                values -= new_offsets[..., None]
            blocks[moved], base.reshape(shape)[moved] = refitted, values
            steps.reshape(shape)[moved] = new_steps[..., None]
        return Grid(DType.I8, steps, bounds)
