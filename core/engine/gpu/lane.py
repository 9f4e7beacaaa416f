"""The arithmetic on a GPU.

Each lane is one place in a ring: its own pinned buffers, device buffers and stream. While one
lane's tile is copied in, another's is computed and a third's copied out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from math import isfinite
from typing import Any

import numpy as np
import torch

from ...adapters.update import Factors
from ...dtypes import DType
from ...storage.direct import PAGE
from ..arrays import Array, as_tensor, assign, on_host, torch_code_type
from ..lane import Codes, DeviceFullError, Lane, Product
from ..ledger import HOST, PINNED, Ledger
from ..rounding import Pass, Tally, round_tile
from . import torch_maths

_PINNED_TILE = 17 << 20
_runtime: Any = torch.cuda.cudart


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


class _Stack:
    def __init__(self, up: torch.Tensor, down: torch.Tensor, split: Any) -> None:
        self.up, self.down, self.split = up, down, split


class GpuLane(Lane):
    xp = torch

    def __init__(self, device: torch.device, maths: Any, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._device, self._maths, self._place = device, maths, str(device)
        self._slots: dict[str, torch.Tensor] = {}
        self._stream: Any = None
        self.host_place = PINNED if device.type == "cuda" else HOST

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                self._stream = self._stream or torch.cuda.Stream(self._device)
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
        if self._stream is not None:
            self._stream.synchronize()
        elif self._device.type == "mps":
            torch.mps.synchronize()

    def close(self) -> None:
        super().close()
        self._slots.clear()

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
        if slot not in self._slots or len(self._slots[slot]) < size:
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
        return isfinite(values.sum().item()) or bool(values.isfinite().all())

    def matmul(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        out = self.new(len(left) * right.shape[1]).view(len(left), right.shape[1])
        return self._multiply(left, right, out)

    def _multiply(self, left: Any, right: Any, out: torch.Tensor) -> torch.Tensor:
        # The host program may have switched on TF32, which keeps ten bits.
        if self._device.type == "cuda" and _uses_tf32():
            return out.copy_(left.double() @ right.double())
        return torch.mm(left, right, out=out)

    def stack(self, parts: Sequence[Factors]) -> _Stack:
        ups = [part.up * part.scale for part in parts]
        up = self._held(torch.cat(ups, 1) if len(parts) > 1 else ups[0])
        down = self._held(torch.cat([p.down for p in parts])) if len(parts) > 1 else parts[0].down
        split = None if self._maths is torch_maths else self._maths.split_factors(up, down)
        if split:
            self._held(split[0])
        return _Stack(up, down, split)

    def expand(self, product: Product) -> torch.Tensor:
        stack, rows = product
        out = self.scratch("product", len(rows) * stack.down.shape[1])
        self._multiply(stack.up[rows.start : rows.stop], stack.down, out.view(len(rows), -1))
        return out

    def round(self, base: Codes, update: Any, out: Codes, rounding: str, counter: int) -> Tally:
        count = len(out.array)
        base, result = self._brought("base", base, wait=False), out
        if not self._is_here(out.array):
            result = Codes(self._slot("result", count, torch_code_type(out.dtype)), out.dtype)
        if isinstance(update, Product) and update.stack.split and out.dtype is not DType.F32:
            up, down = update.stack.split
            update = up[update.rows.start : update.rows.stop], down
        elif isinstance(update, Product):
            update = self.expand(update)
        elif update is not None:
            update = update.contiguous()
        sums = self.scratch("sums", 4 * self._maths.programs(update, count))
        careful = self._maths is torch_maths or update is None

        def kernel(each: Pass) -> Tally:
            nonlocal careful
            while True:
                self._maths.launch(base, update, result, each, counter, sums, careful)
                *totals, clipped = self.to_host("sums", sums).reshape(-1, 4).sum(0, float).tolist()
                if careful or not clipped:
                    return Tally(*totals, clipped=int(clipped))
                careful = True

        exact = update is None or out.dtype is DType.F32
        # A whole pass costs little more than its launch, so samples would save nothing.
        tally = round_tile(kernel, None, "nearest" if exact else rounding)
        if result is not out:
            assign(out.array, result.array)
            self.ledger.move(self._place, self.host_place, result.array.nbytes)
        return tally


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # torch 2.9 and later
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"
