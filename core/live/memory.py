"""Counting, moving and cloning tensors by their storage, so that what is shared stays shared."""

from __future__ import annotations

import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from math import prod
from typing import Any, TypeVar

import numpy as np
import torch

from ..engine.devices import available_devices
from ..engine.ledger import HOST, PINNED
from ..errors import RefusalError
from ..storage.direct import PAGE
from ..storage.plain import check_plain

Holder = torch.Tensor | Mapping[str, torch.Tensor] | torch.nn.Module
_Holder = TypeVar("_Holder", bound=Holder)
ALIGNMENT = 256
_HUGE_PAGES_FROM = 1 << 22


def memory_use(holder: Holder) -> dict[str, int]:
    """Bytes by place: "host", "pinned", "cuda:0"… Shared storage counts once."""
    use: Counter[str] = Counter()
    for first, *_ in _by_storage(_tensors(holder)):
        use[_place(first)] += first.untyped_storage().nbytes()
    return dict(use)


def move(holder: _Holder, to: str | torch.device | torch.Tensor) -> _Holder:
    """Move in place to a device, to "pinned" memory or into a buffer, a storage at a time.

    Each source is freed as soon as it has moved, unless something else still holds it.
    """
    groups = _by_storage(_tensors(holder))
    if isinstance(to, torch.Tensor):
        homes = _places_in(to, groups)
    else:
        check_place(to)
        groups = [group for group in groups if _place(group[0]) != _place_named(to)]
        homes = (allocate(group[0].untyped_storage().nbytes(), to) for group in groups)
    for group, home in zip(groups, homes, strict=True):
        _copy_storage(group[0], home)
        for tensor in group:
            # A parameter whose data changes from or to an inference tensor no longer works.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = _viewed_in(home, tensor)
    return holder


def clone_to(holder: _Holder, device: str | torch.device) -> _Holder:
    """A copy on a device or in "pinned" memory, made without a copy at the source."""
    check_place(device)
    clones: dict[int, torch.Tensor] = {}
    for group in _by_storage(_tensors(holder)):
        home = allocate(group[0].untyped_storage().nbytes(), device)
        _copy_storage(group[0], home)
        for tensor in group:
            view = _viewed_in(home, tensor)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            clones[id(tensor)] = (
                torch.nn.Parameter(view, tensor.requires_grad) if is_parameter else view
            )
    return copy.deepcopy(holder, clones)


def allocate(size: int, place: str | torch.device) -> torch.Tensor:
    pinned = place == PINNED
    device = "cpu" if place in (PINNED, HOST) else place
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)


def check_place(place: str | torch.device) -> None:
    try:
        is_usable = not allocate(0, place).is_meta
    except (RuntimeError, AssertionError):  # the latter from a torch built without that device
        is_usable = False
    if not is_usable:
        names = ", ".join(name for name, _ in available_devices() if name != "auto")
        raise RefusalError(f"the device {place} is not available", remedy=f"Choose from {names}.")


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGES_FROM:
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks for huge pages, whose first touch is several times cheaper.
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def pinned_bytes(size: int) -> torch.Tensor:
    """For blocking copies only. torch's own are rounded up to a power of two, and never freed."""
    memory = np.empty(size + 2 * PAGE, np.uint8)
    address = memory.ctypes.data + -memory.ctypes.data % PAGE
    # All cores touch the pages, which the driver would do on one.
    tensor = torch.from_numpy(memory)[address - memory.ctypes.data :][:size].zero_()
    runtime: Any = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(address, max(1, size), 0))
    weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
    return tensor


def extent(tensor: torch.Tensor) -> tuple[str, int, int]:
    """The device and the addresses within which a tensor lies."""
    reach = (
        tensor.numel() - 1
        if tensor.is_contiguous()
        else sum(
            (length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    )
    size = (reach + 1) * tensor.itemsize if tensor.numel() else 0
    return str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + size


def overlapping(tensors: Mapping[str, torch.Tensor]) -> list[set[str]]:
    """The groups of names whose memory overlaps."""
    groups: list[set[str]] = []
    place, end = "", 0
    for (device, start, stop), name in sorted((extent(t), name) for name, t in tensors.items()):
        if start == stop:
            continue
        if device != place or start >= end:
            groups.append(set())
            place, end = device, 0
        groups[-1].add(name)
        end = max(end, stop)
    return [group for group in groups if len(group) > 1]


def _tensors(holder: Holder) -> Iterable[torch.Tensor]:
    if isinstance(holder, torch.nn.Module):
        named = dict(chain(holder.named_parameters(), holder.named_buffers()))
    else:
        named = {"the tensor": holder} if isinstance(holder, torch.Tensor) else holder
    check_plain(named)
    return named.values()


def _by_storage(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if not tensor.is_meta:
            groups[id(tensor.untyped_storage())][id(tensor)] = tensor
    return [list(group.values()) for group in groups.values()]


def _place(tensor: torch.Tensor) -> str:
    if tensor.device.type != "cpu":
        return str(tensor.device)
    return PINNED if torch.cuda.is_initialized() and tensor.is_pinned() else HOST


def _place_named(name: str | torch.device) -> str:
    return str(name) if name in (PINNED, HOST) else _place(torch.empty(0, device=name))


def _places_in(buffer: torch.Tensor, groups: list[list[torch.Tensor]]) -> Iterator[torch.Tensor]:
    if not buffer.is_contiguous() or buffer.storage_offset() * buffer.itemsize % 16:
        raise RefusalError("the buffer must be contiguous, and start on a multiple of 16 bytes")
    if any(group[0].untyped_storage() is buffer.untyped_storage() for group in groups):
        raise RefusalError("the tensors are in that buffer already")
    sizes = [group[0].untyped_storage().nbytes() for group in groups]
    rooms = [size + -size % ALIGNMENT for size in sizes[:-1]] + sizes[-1:]
    if sum(rooms) > buffer.nbytes:
        raise RefusalError(
            f"the tensors need {sum(rooms):,} bytes, and the buffer has {buffer.nbytes:,}"
        )
    parts = buffer.detach().view(-1).view(torch.uint8)[: sum(rooms)].split(rooms) if rooms else ()
    return (part[:size] for part, size in zip(parts, sizes, strict=True))


def _copy_storage(tensor: torch.Tensor, home: torch.Tensor) -> None:
    with torch.inference_mode():  # in which any buffer may be written
        source = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        home.copy_(source.set_(tensor.untyped_storage()))


def _viewed_in(home: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the tensor's storage, viewed as the tensor views its own."""
    return home.new_empty(0, dtype=tensor.dtype).set_(
        home.untyped_storage(),  # pyright: ignore[reportArgumentType, reportCallIssue]
        int(home.storage_offset()) // tensor.itemsize + tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
    )
