"""A LoRA at a lower rank, under its own names and with its own scales."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import prod, sqrt
from typing import Any, Unpack

import numpy as np

from ..adapters import Adapter, Layer, kinds, open_adapter
from ..adapters.dialects import PEFT_PREFIX
from ..adapters.kinds.lora import EMBEDDING, LORA, LowRank
from ..adapters.peft_config import PeftConfigs
from ..adapters.update import Factors
from ..engine.devices import Device
from ..engine.lane import Lane
from ..engine.low_rank import Goal, Spectrum
from ..engine.updates import Applied, PatchedTensors
from ..engine.workers import Monitor
from ..errors import RefusalError
from ..geometry import Mosaic
from ..plan.casting import FLOAT_TYPES
from ..plan.patches import Patch
from ..plan.tool_jobs import Resize
from ..storage import Stored, storage_size
from ..storage.checkpoint import ADAPTER_CONFIG
from .exporting import factor_room
from .lanes import Running, cpu_lanes, map_on_lanes
from .lora_files import LoraFile, Made, Step, is_folder, usual_type, write_lora
from .peft_settings import Settings, rank_settings
from .reports import CurvePoint, ToolReport
from .spill import Spill

CURVE_SHARES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)
_USE_MERGE = "`tensorweld lora merge --rank` makes a plain LoRA of it."


def resize(job: Resize, *, dry_run: bool = False, **running: Unpack[Running]) -> ToolReport:
    goal = Goal(job.rank, job.share)
    goal.check(is_needed=True)
    adapter = open_adapter(job.lora)
    pairs, checkpoint = _pairs(adapter), adapter.checkpoint
    configs = {name: each.fields for name, each in PeftConfigs(checkpoint).by_folder.items()}
    steps = [_step(layer, pair, goal) for layer, pair in pairs]
    if rest := _other_tensors(adapter, pairs):
        values = sum(prod(each.shape) for each in rest.values())
        steps.append(Step("rest", (), None, values, values, lambda *_: Made(rest), is_layer=False))
    if is_folder(job) and "" not in configs:
        remedy = "End the output's name in .safetensors."
        raise RefusalError("only a peft adapter is a folder", file=job.output, remedy=remedy)
    lora = LoraFile(
        job=job,
        dialect=adapter.dialect if "" not in configs else "peft",
        steps=steps,
        device=_device(job, pairs),
        inputs={job.lora: checkpoint},
        usual_type=usual_type(checkpoint),
        settings=partial(_settings, configs, [layer for layer, _ in pairs]),
        metadata=checkpoint.metadata,
        side_files={n: path for n, path in checkpoint.side_files.items() if n != ADAPTER_CONFIG},
    )
    return write_lora(lora, dry_run, running)


def resize_curve(job: Resize, **running: Unpack[Running]) -> list[CurvePoint]:
    """Size and error at every rank up to the LoRA's own, and then at each of `CURVE_SHARES`."""
    adapter = open_adapter(job.lora)
    pairs, checkpoint = _pairs(adapter), adapter.checkpoint
    works = [
        (4 * pair.rank * sum(_matrix(pair)), lambda lane, pair=pair: _spectrum(pair, lane).squares)
        for _, pair in pairs
    ]
    monitor = Monitor(sum(size for size, _ in works), **running)
    spectra = map_on_lanes(works, _device(job, pairs), monitor)
    fixed = sum(map(storage_size, _other_tensors(adapter, pairs).values()))
    dtype = FLOAT_TYPES.get(job.dtype) or usual_type(checkpoint)
    # What is lost from each rank on, summed from the small end so that nothing cancels.
    tails = [
        np.append(np.cumsum(squares[::-1])[::-1], 0) * pair.scale**2
        for squares, (_, pair) in zip(spectra, pairs, strict=True)
    ]
    total = sum(tail[0] for tail in tails) or 1.0

    def point(goal: Goal) -> CurvePoint:
        ranks = [goal.rank_for(squares, squares.sum()) for squares in spectra]
        values = sum(rank * sum(_matrix(p)) for rank, (_, p) in zip(ranks, pairs, strict=True))
        lost = sum(tail[rank] for tail, rank in zip(tails, ranks, strict=True))
        return CurvePoint(*goal, fixed + dtype.nbytes(values), sqrt(lost / total))

    goals = [Goal(rank) for rank in range(1, max(map(len, spectra)) + 1)]
    return [point(goal) for goal in (*goals, *(Goal(None, share) for share in CURVE_SHARES))]


def _pairs(adapter: Adapter) -> list[tuple[Layer, LowRank]]:
    """The layers that have factors, each with its product."""
    path, pairs = adapter.checkpoint.path, []
    if adapter.obstacle:
        raise RefusalError(adapter.obstacle[0], file=path, remedy=adapter.obstacle[1])
    for layer in adapter.layers:
        try:
            found = kinds.kinds_of(layer)
        except kinds.UnusableError as error:
            raise RefusalError(f"{layer.name} cannot be read: {error}", file=path) from None
        rank, tensors = kinds.size(layer).rank, layer.tensors
        if LORA in found or EMBEDDING in found:
            up = tensors.get("lora_up") or tensors["lora_embedding_B"]
            down = tensors.get("lora_down") or tensors["lora_embedding_A"]
            mid = tensors.get("lora_mid")
            is_chained = (
                mid.shape[:2] == (rank, down.shape[0]) if mid else down.shape[:1] == (rank,)
            )
            if layer.parameters or not is_chained or up.matrix_shape[1] != rank:
                problem = f"the factors of {layer.name} are not one plain pair"
                raise RefusalError(problem, file=path, remedy=_USE_MERGE)
            pairs.append((layer, LowRank(up, down, layer.scale(rank), mid)))
        elif rank:
            problem = f"{layer.name} is {kinds.titles(layer)[0]}, which has no rank to cut"
            raise RefusalError(problem, file=path, remedy=_USE_MERGE)
    if not pairs:
        raise RefusalError("it has no low-rank layers", file=path, remedy=_USE_MERGE)
    return pairs


def _matrix(pair: LowRank) -> tuple[int, int]:
    return pair.up.shape[0], pair.down.shape[1] * prod((pair.mid or pair.down).shape[2:])


def _other_tensors(adapter: Adapter, pairs: list[tuple[Layer, LowRank]]) -> dict[str, Stored]:
    """Those that resizing leaves as they are."""
    replaced = {each.key for _, pair in pairs for each in (pair.up, pair.down, pair.mid) if each}
    replaced.update(f"{layer.name}.alpha" for layer, _ in pairs)
    return {key: each for key, each in adapter.checkpoint.tensors.items() if key not in replaced}


def _device(job: Resize, pairs: list[tuple[Layer, LowRank]]) -> Device:
    return cpu_lanes(job.resources, max(factor_room(each.rank, _matrix(each)) for _, each in pairs))


def _spectrum(pair: LowRank, lane: Lane) -> Spectrum:
    patch = Patch(pair, Mosaic(_matrix(pair), pair.up.stored.dtype, ()), 1.0, 0, "", "")
    factors = Applied(patch, PatchedTensors({}, {})).update(lane)
    assert isinstance(factors, Factors)
    return Spectrum(factors.up, factors.down)


def _step(layer: Layer, pair: LowRank, goal: Goal) -> Step:
    def make(lane: Lane, spill: Spill) -> Made:
        spectrum, (height, width) = _spectrum(pair, lane), _matrix(pair)
        squares = spectrum.squares * pair.scale**2
        if rank := goal.rank_for(spectrum.squares, spectrum.squares.sum()):
            up, down = spectrum.factors(lane, rank)
        else:  # a DoRA's magnitudes still need their layer
            rank, up, down = 1, lane.zeros((height, 1)), lane.zeros((1, width))
        kernel = (pair.mid or pair.down).shape[2:]
        tensors: dict[str, Any] = {
            pair.up.key: spill.put(lane, up.reshape(height, rank, *pair.up.shape[2:])),
            pair.down.key: spill.put(lane, down.reshape(rank, -1, *kernel)),
        }
        if "alpha" in layer.numbers:
            tensors[f"{layer.name}.alpha"] = spill.number(pair.scale * rank)
        return Made(tensors, rank, float(squares.sum()), float(squares[rank:].sum()))

    most, sides = min(pair.rank, goal.rank or pair.rank), sum(_matrix(pair))
    return Step(layer.name, (), most, most * sides, 4 * pair.rank * sides, make)


def _settings(
    configs: Mapping[str, Settings], layers: list[Layer], ranks: Mapping[str, int]
) -> dict[str, Settings]:
    modules: dict[str, dict[str, tuple[int, float]]] = {}
    for layer in (each for each in layers if each.config):
        folder = layer.address.folder or "?"
        folder = folder if folder in configs else ""
        name = layer.address.module if folder else layer.name.removeprefix(PEFT_PREFIX)
        rank, scale = ranks[layer.name], layer.scale(kinds.size(layer).rank)
        modules.setdefault(folder, {})[name] = rank, scale * rank
    return {
        folder: {**fields, **(rank_settings(modules[folder]) if folder in modules else {})}
        for folder, fields in configs.items()
    }
