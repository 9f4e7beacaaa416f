"""Running a model that is larger than the GPU, a block at a time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import torch

from ..dtypes import dtype_label
from ..engine.in_memory import TensorFiller
from ..engine.ledger import HOST, PINNED, Ledger, MemoryUse
from ..engine.workers import Monitor
from ..errors import RefusalError
from ..families import Model, open_model
from ..geometry import Mosaic
from ..plan.casting import FLOAT_TYPES, matches
from ..plan.plan import Plan
from ..plan.planner import LoraSource, plan_recipe
from ..storage import Checkpoint
from ..storage.plain import check_plain
from .jobs import (
    Layouts,
    LiveOptions,
    StateDict,
    fill,
    open_job,
    output_layouts,
    wait_for_gpus,
)
from .memory import ALIGNMENT, allocate, check_place, pinned_bytes

Index = int | tuple[str, int]


def stream_blocks(
    model: str | PathLike[str] | Mapping[str, torch.Tensor],
    blocks: str | Sequence[str],
    loras: Iterable[LoraSource] = (),
    device: str | torch.device = "cuda",
    *,
    dtype: str | torch.dtype | None = None,
    sensitive_dtype: str | torch.dtype | None = None,
    order: Sequence[Index] | None = None,
    pin: bool = False,
    **options: Unpack[LiveOptions],
) -> BlockStream:
    """Iterate over `(index, tensors)`, as often as you like. docs/library.md has examples.

    With several block lists an index is `(list, number)`. `pin` keeps each fused block in pinned
    memory, where otherwise it is read and fused again on every pass.
    """
    check_place(device)
    recipe, stack = open_job(loras, options, dtype)
    if isinstance(model, Mapping):
        check_plain(model)
        opened = Model.of(Checkpoint.from_state_dict(model))
    else:
        opened = open_model(Path(model).absolute())
    plan = plan_recipe(recipe, opened, stack)
    if sensitive_dtype is not None:
        plan = _with_sensitive_type(plan, dtype_label(sensitive_dtype))
    return BlockStream(plan, blocks, allocate(0, device).device, order, pin, options)


@dataclass(frozen=True, slots=True)
class _Block:
    """Its tensors' keys by block-relative name, and where each lies in a buffer of `size` bytes."""

    keys: Mapping[str, str]
    spans: Mapping[str, slice]
    size: int


class BlockStream:
    """A block's tensors are valid until the loop moves on; the next block loads meanwhile."""

    def __init__(
        self,
        plan: Plan,
        lists: str | Sequence[str],
        device: torch.device,
        order: Sequence[Index] | None,
        pin: bool,
        options: LiveOptions,
    ) -> None:
        self._plan, self._pin, self._options = plan, pin, options
        self._layouts = output_layouts(plan)
        self._blocks = _find_blocks(self._layouts, lists)
        self._order = list(self._blocks if order is None else order)
        if unknown := [index for index in self._order if index not in self._blocks]:
            raise RefusalError(f"the model has no block {unknown[0]!r}")
        self._device = device
        self._ledger = Ledger()
        size = max(block.size for block in self._blocks.values())
        self._buffers = [self._allocate(size, self._device) for _ in range(2)]
        self._kept: dict[Index, torch.Tensor] = {}
        self._current: tuple[Index, torch.Tensor] | None = None

    def __len__(self) -> int:
        return len(self._order)

    @property
    def memory(self) -> MemoryUse:
        return self._ledger.use()

    def rest(self) -> StateDict:
        """The tensors outside the blocks, fused, on the device, under their full names."""
        inside = {key for block in self._blocks.values() for key in block.keys.values()}
        targets = {
            key: torch.empty(shape, dtype=dtype, device=self._device)
            for key, (shape, dtype) in self._layouts.items()
            if key not in inside
        }
        fill(self._plan, targets, self._options)
        return targets

    def write_back(self) -> None:
        """Keep the changes made to the current block's tensors for later passes."""
        if self._current is None:
            raise RefusalError("write_back() belongs inside the loop over the blocks")
        index, buffer = self._current
        self._keep(index, buffer)

    def __iter__(self) -> Iterator[tuple[Index, StateDict]]:
        if self._current is not None:
            raise RefusalError("the stream's two buffers are in use by another loop")
        on_cuda = self._device.type == "cuda"
        side = torch.cuda.Stream(self._device) if on_cuda else None
        total = sum(self._blocks[index].size for index in self._order)
        options = self._options
        monitor = Monitor(total, options.get("progress"), options.get("cancel"), self._ledger)
        wait_for_gpus()
        with (
            closing(TensorFiller(self._plan, self._ledger)) as filler,
            ThreadPoolExecutor(1) as loader,
        ):

            def load(position: int) -> Any:
                # The caller's kernels may still be reading the buffer that this block replaces.
                in_use = torch.cuda.current_stream(self._device).record_event() if on_cuda else None
                return loader.submit(self._load, position, filler, in_use, side)

            try:
                loading = None
                for position, index in enumerate(self._order):
                    (loading or load(position)).result()
                    monitor.done += self._blocks[index].size
                    monitor.check_in()
                    # A block that follows itself may yet be written back.
                    following = self._order[position + 1 : position + 2]
                    loading = load(position + 1) if following not in ([], [index]) else None
                    self._current = index, self._buffers[position % 2]
                    yield index, self._views(*self._current)
            finally:
                self._current = None

    def _load(self, position: int, filler: TensorFiller, in_use: Any, stream: Any) -> None:
        index, buffer = self._order[position], self._buffers[position % 2]
        block = self._blocks[index]
        if in_use is not None:
            in_use.synchronize()
        with torch.inference_mode(), stream or nullcontext():
            if index in self._kept:
                buffer[: block.size].copy_(self._kept[index])
                self._ledger.move(self._host, str(self._device), block.size)
                return
            targets = {block.keys[name]: view for name, view in self._views(index, buffer).items()}
            filler.fill(
                targets,
                Monitor(block.size, cancel=self._options.get("cancel"), ledger=self._ledger),
            )
            if self._pin:
                self._keep(index, buffer)

    def _keep(self, index: Index, buffer: torch.Tensor) -> None:
        size = self._blocks[index].size
        if index not in self._kept:
            self._kept[index] = self._allocate(size, self._host)
        with torch.inference_mode():
            self._kept[index].copy_(buffer[:size])
        self._ledger.move(str(self._device), self._host, size)

    @property
    def _host(self) -> str:
        return PINNED if self._device.type == "cuda" else HOST

    def _allocate(self, size: int, place: str | torch.device) -> torch.Tensor:
        name = HOST if str(place) == "cpu" else str(place)
        buffer = pinned_bytes(size) if place == PINNED else allocate(size, place)
        return self._ledger.hold(name, buffer, size)

    def _views(self, index: Index, buffer: torch.Tensor) -> StateDict:
        block, views = self._blocks[index], {}
        for name, key in block.keys.items():
            shape, dtype = self._layouts[key]
            views[name] = buffer[block.spans[name]].view(dtype).view(shape)
        return views


def _with_sensitive_type(plan: Plan, label: str) -> Plan:
    if label not in FLOAT_TYPES:
        raise RefusalError(
            f"there is no dtype {label!r}", remedy=f"Choose from {', '.join(FLOAT_TYPES)}."
        )
    tensors, encodings = dict(plan.tensors), dict(plan.encodings)
    for key, source in plan.model.checkpoint.tensors.items():
        chosen = any(matches(key, pattern) for pattern in plan.recipe.keep_wide)
        if source.dtype.is_weight and (chosen or plan.model.is_sensitive(key, source.shape)):
            whole = Mosaic.whole(key, source.shape, source.dtype)
            tensors[key] = whole.cast(FLOAT_TYPES[label])
            encodings.pop(key, None)
    return replace(plan, tensors=tensors, encodings=encodings)


def _find_blocks(layouts: Layouts, lists: str | Sequence[str]) -> dict[Index, _Block]:
    if not lists:
        raise RefusalError("no block list was named", remedy='Give its name, such as "blocks".')
    blocks: dict[Index, _Block] = {}
    for name in [lists] if isinstance(lists, str) else lists:
        pattern = re.compile(rf"((?:.*?\.)??){re.escape(name)}\.(\d+)\.(.+)")
        by_prefix: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for found in filter(None, map(pattern.fullmatch, layouts)):
            by_prefix[found[1]][int(found[2])][found[3]] = found[0]
        prefixes = [""] if "" in by_prefix else sorted(by_prefix)
        if len(prefixes) != 1:
            remedy = f"Name one of {', '.join(p + name for p in prefixes[:5])}." if prefixes else ""
            count = "several block lists" if prefixes else "no block list"
            raise RefusalError(f"the model has {count} called {name!r}", remedy=remedy)
        for number, keys in sorted(by_prefix[prefixes[0]].items()):
            blocks[number if isinstance(lists, str) else (name, number)] = _packed(keys, layouts)
    return blocks


def _packed(keys: Mapping[str, str], layouts: Layouts) -> _Block:
    spans, end = {}, 0
    for name, key in keys.items():
        shape, dtype = layouts[key]
        start = end + -end % ALIGNMENT
        end = start + torch.Size(shape).numel() * dtype.itemsize
        spans[name] = slice(start, end)
    return _Block(keys, spans, end)
