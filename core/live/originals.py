"""Copies of the weights that fusing overwrites."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from contextlib import suppress

import torch

from .jobs import StateDict, wait_for_gpus
from .memory import new_tensor


class Originals:
    """A card copies a model in milliseconds, and the bus takes seconds. So where a card has room
    to spare, the copies start there, and go to the host while the program carries on.

    Each of `tensors` is whole at any moment, wherever it is.
    """

    def __init__(self, weights: StateDict, keep_on_device: bool) -> None:
        self._keep_on_device = keep_on_device
        self._mover: threading.Thread | None = None
        self.tensors: StateDict = {}
        wait_for_gpus()
        if keep_on_device:
            self.tensors = _copied_beside(weights)
        elif _have_room(weights):
            with suppress(torch.OutOfMemoryError):
                self.tensors = _copied_beside(weights)
        self.began_on_gpu = bool(self.tensors) and all(t.is_cuda for t in self.tensors.values())
        self.tensors = self.tensors or {key: _host_copy(t) for key, t in weights.items()}

    def leave_gpu(self) -> None:
        if self.began_on_gpu and not self._keep_on_device:
            self._mover = threading.Thread(target=_move_to_host, args=(weakref.ref(self),))
            self._mover.start()

    def wait(self) -> None:
        if self._mover:
            self._mover.join()


def _have_room(weights: StateDict) -> bool:
    """Whether all are on cards, and copies would leave each half of its free memory."""
    sizes: Counter[torch.device] = Counter()
    for tensor in weights.values():
        sizes[tensor.device] += tensor.nbytes
    return all(card.type == "cuda" and 2 * size <= _free(card) for card, size in sizes.items())


def _free(card: torch.device) -> int:
    cached = torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card)
    return torch.cuda.mem_get_info(card)[0] + cached


def _copied_beside(weights: StateDict) -> StateDict:
    return {k: t.detach().clone(memory_format=torch.contiguous_format) for k, t in weights.items()}


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = new_tensor(tuple(tensor.shape), tensor.dtype, torch.device("cpu"))
    if not tensor.is_cpu:  # all cores touch the pages, which the driver would do on one
        copy.view(-1).view(torch.uint8).zero_()
    return copy.copy_(tensor.detach())


def _move_to_host(owner: weakref.ref[Originals]) -> None:
    """It stops when nobody is left to want them. What the host has no room for stays."""
    keys = list(originals.tensors) if (originals := owner()) else []
    streams: dict[torch.device, torch.cuda.Stream] = {}
    for key in keys:
        del originals
        if not (originals := owner()) or not threading.main_thread().is_alive():
            return
        card = originals.tensors[key].device
        if card not in streams:
            streams[card] = torch.cuda.Stream(card)
        with torch.cuda.device(card), streams[card], suppress(MemoryError):
            originals.tensors[key] = _host_copy(originals.tensors[key])
