"""The arithmetic on a GPU.

Each lane is one place in a ring: its own pinned buffers, device buffers and stream. While one
lane's tile is copied in, another's is computed and a third's copied out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import accumulate, repeat
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np
import torch

from ...adapters.update import Factors
from ...dtypes import DType
from ...storage import MemoryTensor, Stored
from ...storage.direct import PAGE
from ..arrays import Array, as_tensor, assign, on_host, torch_code_type
from ..gather import STRETCH
from ..lane import Codes, DeviceFullError, Lane, Product
from ..ledger import HOST, PINNED, Ledger
from ..rounding import Pass, Tally, round_tile
from ..values import read_codes
from . import torch_maths

_PINNED_TILE = 17 << 20
_NEAREST, _STOCHASTIC = Pass(), Pass(dither=1.0)
_runtime: Any = torch.cuda.cudart
# torch reuses freed memory only on the stream that first had it, so lanes hand theirs on.
_idle_streams: dict[torch.device, list[Any]] = defaultdict(list)


@cache
def best_maths(device: torch.device) -> Any:
    """The module whose `launch` rounds on this device: Triton's wherever that runs."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return torch_maths
    try:
        import triton  # pyright: ignore[reportMissingImports]

        from . import triton_maths

        triton.runtime.driver.active.get_current_target()  # builds its launcher with a C compiler
    except Exception:
        return torch_maths
    return triton_maths


class _Stack(NamedTuple):
    """The product is (up · scale) @ down. `operands` are there if the kernel can multiply it."""

    up: torch.Tensor
    scale: float | torch.Tensor
    down: torch.Tensor
    operands: Any


class Cell(NamedTuple):
    """The arguments of `Lane.round`."""

    base: Codes
    update: Any
    out: Codes
    rounding: str
    counter: int


class GpuLane(Lane):
    xp = torch

    def __init__(self, device: torch.device, maths: Any, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._device, self._maths, self._place = device, maths, str(device)
        self._slots: dict[str, torch.Tensor] = {}
        self._scales: dict[tuple[tuple[float, int], ...], torch.Tensor] = {}
        self._stream: Any = None
        self._is_hasty = False
        self.host_place = PINNED if device.type == "cuda" else HOST

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                self._stream = self._stream or _take_stream(self._device)
            with torch.inference_mode(), self._stream or nullcontext():
                try:
                    yield
                finally:
                    self.finish()
        except RuntimeError as error:
            # Only torch's own allocator raises OutOfMemoryError; the driver and cuBLAS just say so.
            if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
                raise DeviceFullError from None
            raise

    def finish(self) -> None:
        if self._is_hasty:
            return
        if self._stream is not None:
            self._stream.synchronize()
        elif self._device.type == "mps":
            torch.mps.synchronize()

    def close(self) -> None:
        super().close()
        self._slots.clear()
        if self._stream is not None:
            _idle_streams[self._device].append(self._stream)
            self._stream = None

    def _allocate(self, size: int) -> np.ndarray:
        if self.host_place != PINNED:
            return super()._allocate(size)
        # torch's own pinned allocator rounds sizes up to a power of two, and keeps them.
        if size > 2 << 20:
            size = max(size, _PINNED_TILE)  # pinning is slow, so skip the sizes on the way up
        buffer = self.host_bytes(size, PAGE, PINNED)
        torch.cuda.check_error(_runtime().cudaHostRegister(buffer.ctypes.data, size, 0))
        return buffer

    def _release(self, buffer: np.ndarray) -> None:
        if self.host_place == PINNED:
            _runtime().cudaHostUnregister(buffer.ctypes.data)

    def _held(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()  # views keep this alive, but not the tensor
        self.ledger.hold(self._place, storage, storage.nbytes())
        return tensor

    def _slot(self, slot: str, count: int, dtype: torch.dtype) -> torch.Tensor:
        size = count * dtype.itemsize
        if slot not in self._slots or self._slots[slot].numel() < size:
            self._slots.pop(slot, None)
            room = size + -size % (1 << 20)
            self._slots[slot] = self._held(
                torch.empty(room, dtype=torch.uint8, device=self._device)
            )
        return self._slots[slot][:size].view(dtype)

    def new(self, count: int) -> torch.Tensor:
        return self._held(torch.empty(count, dtype=torch.float32, device=self._device))

    def scratch(self, slot: str, count: int) -> torch.Tensor:
        return self._slot(slot, count, torch.float32)

    def asarray(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, device=self._device)

    def _is_here(self, array: Array) -> bool:
        return not on_host(array) and array.device == self._device

    def _brought(self, slot: str, codes: Codes, *, wait: bool) -> Codes:
        """Without `wait`, the source must stay as it is until the lane has finished."""
        if self._is_here(codes.array):
            return codes
        target = self._slot(slot, len(codes.array), torch_code_type(codes.dtype))
        target.copy_(as_tensor(codes.array, target), non_blocking=not wait and bool(self._stream))
        self.ledger.move(self.host_place, self._place, target.nbytes)
        return Codes(target, codes.dtype)

    def decode(self, codes: Codes, out: torch.Tensor) -> None:
        out.copy_(torch_maths.values_of(self._brought("decoded", codes, wait=True)))

    def is_finite(self, values: torch.Tensor) -> bool:
        return self._is_hasty or isfinite(values.sum().item()) or bool(values.isfinite().all())

    def as_stored(self, tensor: Stored, rows: slice | None) -> torch.Tensor:
        """These rows of a 16 or 32-bit tensor on the device, in its own type. Not to be changed."""
        if isinstance(tensor, MemoryTensor):
            values = tensor.tensor if rows is None else tensor.tensor[rows]
            if values.device == self._device:
                return values
            out = self._held(values.to(self._device))
        else:
            width, lines = prod(tensor.shape[1:]), range(tensor.shape[0])[rows or slice(None)]
            span = range(lines.start * width, lines.stop * width)
            stretches = (span[start : start + STRETCH] for start in range(0, len(span), STRETCH))
            parts = [self._fetched(tensor, stretch) for stretch in stretches]
            out = self._joined(parts, 0).view(len(lines), *tensor.shape[1:])
        self.ledger.move(self.host_place, self._place, out.nbytes)
        return out

    def _fetched(self, tensor: Stored, span: range) -> torch.Tensor:
        codes = torch.from_numpy(read_codes(self, tensor, span))
        values = codes.view(getattr(torch, tensor.dtype.torch_name))
        return self._held(values.to(self._device, copy=True))

    def matmul(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        out = self.new(len(left) * right.shape[1]).view(len(left), right.shape[1])
        return self._multiply(left, right, out)

    def _multiply(self, left: Any, right: Any, out: torch.Tensor) -> torch.Tensor:
        # The host program may have switched on TF32, which keeps ten bits.
        if self._device.type == "cuda" and _uses_tf32():
            return out.copy_(left.double() @ right.double())
        return torch.mm(left, right, out=out)

    def stack(self, parts: Sequence[Factors]) -> _Stack:
        """The factors may be 16-bit, as they were stored."""
        return self.stack_alike([parts])[0]

    def stack_alike(self, matrices: Sequence[Sequence[Factors]]) -> list[_Stack]:
        """Each one's stack, in a few launches. Their factors agree in shapes and types."""
        by_lora = zip(*matrices, strict=True)
        up = self._joined([self._joined([part.up for part in same], 0) for same in by_lora], 1)
        down = self._joined([part.down for parts in matrices for part in parts], 0)
        scales, count = [self._scale(parts) for parts in matrices], len(matrices)
        if self._maths is torch_maths or down.shape[0] > self._maths.MAX_RANK * count:
            downs = _shares(self._own(down.float(), down), count)
            return list(map(_Stack, _shares(up, count), scales, downs, repeat(None)))
        up, down = self._own(up.contiguous(), up), self._own(down.contiguous(), down)
        joint = self._maths.operands(up, 1.0, down)
        ups, downs = _shares(up, count), _shares(down, count)
        highs, lows = downs, repeat(None)
        if joint.down_low is not None:
            highs, lows = (
                _shares(self._held(each), count) for each in (joint.down, joint.down_low)
            )
        operands = map(self._maths.Operands, ups, scales, highs, lows)
        return list(map(_Stack, ups, scales, downs, operands))

    def _joined(self, tensors: list[torch.Tensor], axis: int) -> torch.Tensor:
        return tensors[0] if len(tensors) == 1 else self._held(torch.cat(tensors, axis))

    def _own(self, tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return tensor if tensor is source else self._held(tensor)

    def _scale(self, parts: Sequence[Factors]) -> float | torch.Tensor:
        """One number, or one for each rank."""
        if len(parts) == 1:
            return parts[0].scale
        runs = tuple([(part.scale, part.down.shape[0]) for part in parts])
        if runs not in self._scales:
            scales = [scale for scale, rank in runs for _ in range(rank)]
            on_cpu = torch.tensor(scales, dtype=torch.float32, device="cpu")
            self._scales[runs] = on_cpu.to(self._device, non_blocking=bool(self._stream))
        return self._scales[runs]

    def expand(self, product: Product) -> torch.Tensor:
        (up, scale, down, _), rows = product
        out = self.scratch("product", len(rows) * down.shape[1])
        left = up[rows.start : rows.stop].float() * scale
        self._multiply(left, down.float(), out.view(len(rows), -1))
        return out

    def round(self, base: Codes, update: Any, out: Codes, rounding: str, counter: int) -> Tally:
        base, result = self._brought("base", base, wait=False), out
        if not self._is_here(out.array):
            slot = self._slot("result", len(out.array), torch_code_type(out.dtype))
            result = Codes(slot, out.dtype)
        tally = self._settle(Cell(base, update, result, rounding, counter), {})
        if result is not out:
            assign(out.array, result.array)
            self.ledger.move(self._place, self.host_place, result.array.nbytes)
        return tally

    def round_together(self, cells: Iterable[Cell]) -> list[Tally]:
        """As `round` for each cell. Those on the device get their first pass, which is often the
        only one, before any result is waited for. Their arrays must not be in slots.

        While `cells` are drawn, `finish` does not wait and `is_finite` does not look: they may
        share nothing with other lanes, and a factor that is not finite shows in their tallies.
        """
        tallies: dict[int, Tally] = {}
        begun: dict[int, tuple[Cell, Pass]] = {}
        sums = []
        self._is_hasty = True
        try:
            for index, cell in enumerate(cells):
                is_light = cell.update is None or isinstance(cell.update, Product)
                if is_light and self._is_here(cell.base.array) and self._is_here(cell.out.array):
                    first = _STOCHASTIC if _rounding_of(cell) == "stochastic" else _NEAREST
                    update = self._kernel_update(cell)
                    sums.append(self._launch(cell, update, first, self._starts_careful(cell)))
                    begun[index] = cell, first
                else:
                    tallies[index] = self.round(*cell)
        finally:
            self._is_hasty = False
        totals = _totals(sums) if sums else []
        for (index, (cell, first)), total in zip(begun.items(), totals, strict=True):
            tallies[index] = self._settle(cell, {first: total})
        return [tallies[index] for index in range(len(tallies))]

    def _settle(self, cell: Cell, made: dict[Pass, list[float]]) -> Tally:
        """Run the passes that a cell needs. `made` has the sums of a pass that was just run."""
        careful, update = self._starts_careful(cell), None

        def kernel(each: Pass) -> Tally:
            nonlocal careful, update
            while True:
                sums = made.get(each)
                made.clear()
                if sums is None:
                    update = self._kernel_update(cell) if update is None else update
                    [sums] = _totals([self._launch(cell, update, each, careful)])
                if careful or not sums[3]:
                    return Tally(*sums[:3], clipped=int(sums[3]))
                careful = True

        # A whole pass costs little more than its launch, so samples would save nothing.
        return round_tile(kernel, None, _rounding_of(cell))

    def _starts_careful(self, cell: Cell) -> bool:
        return self._maths is torch_maths or cell.update is None

    def _kernel_update(self, cell: Cell) -> Any:
        update = cell.update
        if not isinstance(update, Product):
            return None if update is None else update.contiguous()
        operands, rows = update.stack.operands, update.rows
        if operands is None or cell.out.dtype is DType.F32:
            return self.expand(update)
        is_whole = len(rows) == operands.up.shape[0]
        return operands if is_whole else operands._replace(up=operands.up[rows.start : rows.stop])

    def _launch(self, cell: Cell, update: Any, each: Pass, careful: bool) -> torch.Tensor:
        """Start a pass. The result will hold rows of sums, for `_totals`."""
        count = self._maths.programs(update, cell.out.array.numel())
        sums = torch.empty((count, 4), dtype=torch.float32, device=self._device)
        self._maths.launch(cell.base, update, cell.out, each, cell.counter, sums, careful)
        return sums


def _totals(passes: list[torch.Tensor]) -> list[list[float]]:
    """Each pass's four sums. The host adds them up: that saves a launch for each, and gives the
    same figures for a pass that is read alone."""
    rows = (torch.cat(passes) if len(passes) > 1 else passes[0]).cpu().numpy()
    starts = [0, *accumulate(each.shape[0] for each in passes[:-1])]
    with np.errstate(all="ignore"):  # an update that overflows is refused by its tally
        return np.add.reduceat(rows, starts).tolist()


def _shares(joined: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    return joined.chunk(count) if count > 1 else [joined]


def _rounding_of(cell: Cell) -> str:
    return "nearest" if cell.update is None or cell.out.dtype is DType.F32 else cell.rounding


def _take_stream(device: torch.device) -> Any:
    try:
        return _idle_streams[device].pop()
    except IndexError:
        return torch.cuda.Stream(device)


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # torch 2.9 and later
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"
