"""Carrying out a plan: every job that writes files comes through here."""

from __future__ import annotations

import os
import shutil
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ..errors import RefusalError, refusing_os_errors
from ..plan.plan import OutputFile, Plan
from ..storage.direct import PAGE
from ..storage.tensors import check_unchanged
from ..storage.writing import FileWriter, preallocate
from .devices import Device, check_resources, choose_device, cpu_device
from .lane import DeviceFullError, Lane
from .ledger import DISK
from .report import Report, describe, make_report
from .rounding import Tally
from .team import Team
from .tiles import FileCopy, Tile, Tiler
from .updates import PatchIndex
from .workers import Monitor, Progress, Ring, Task, run_tasks


def execute(
    plan: Plan,
    *,
    progress: Callable[[Progress], object] | None = None,
    cancel: threading.Event | None = None,
    team: Team | None = None,
) -> Report:
    """Write the plan's output. If this raises, the output path is as it was."""
    team = team or Team()
    destination = plan.destination
    total = sum(file.size - len(file.header) for file in plan.files)
    monitor = Monitor(total // team.size, progress, cancel)
    device = choose_device(plan)
    with ExitStack() as stage:

        def begin() -> object:
            if team.rank == 0:
                stage.enter_context(destination.staging())
                with refusing_os_errors(destination.path, "write it"):
                    _create_files(plan, destination.staged)
            return device.sizes, [zlib.crc32(file.header) for file in plan.files]

        def write() -> dict[str, Tally]:
            nonlocal device
            try:
                _write_share(plan, device, monitor, team, total)
            except DeviceFullError:
                if team.size > 1:
                    raise RefusalError(f"{device.name} is out of memory") from None
                monitor.notes.append(f"{device.name} is out of memory, so the CPU did the work.")
                monitor.done, monitor.tallies = 0, {}
                device = cpu_device(plan)
                _write_share(plan, device, monitor, team, total)
            _check_inputs(plan)
            return monitor.tallies

        def finish() -> None:
            if team.rank == 0:
                # Headers go last: until then no tool would open a file that a kill left behind.
                with refusing_os_errors(destination.path, "write it"):
                    for file in plan.files:
                        FileWriter(destination.staged / file.name).finish(file.header)
                monitor.check_in()
                stage.close()

        views = team.together(begin)
        if any(view != views[0] for view in views):
            raise RefusalError("the ranks were given different jobs, budgets or kinds of device")
        for rank, tallies in enumerate(team.together(write)):
            for key, tally in tallies.items() if rank != team.rank else ():
                monitor.add(key, tally)
        team.together(finish)
    return make_report(plan, monitor, device.name)


def rehearse(plan: Plan) -> Report:
    """Refuse whatever `execute` would refuse before it starts, and write nothing."""
    check_resources(plan.recipe.resources)
    plan.destination.check()
    return describe(plan)


def _create_files(plan: Plan, root: Path) -> None:
    for name in (*(file.name for file in plan.files), *plan.side_files):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for file in plan.files:
        preallocate(root / file.name, file.size)
    for name, content in plan.side_files.items():
        with (root / name).open("xb") as stream:
            if isinstance(content, bytes):
                stream.write(content)
            else:
                with content.open("rb") as source:
                    shutil.copyfileobj(source, stream)
            stream.flush()
            os.fsync(stream.fileno())


def _write_share(plan: Plan, device: Device, monitor: Monitor, team: Team, total: int) -> None:
    """Write this rank's stretch of the output's data."""
    patches = PatchIndex(plan.model.checkpoint.tensors, plan.patches)
    tiler = Tiler(patches, device.sizes, plan.recipe.rounding, plan.recipe.seed)
    destination, factors = plan.destination, plan.factor_bytes
    writers = [FileWriter(destination.staged / file.name) for file in plan.files]

    def tasks() -> Iterator[Task]:
        done = 0
        for file, writer in zip(plan.files, writers, strict=True):
            position = len(file.header)
            for batch in _batches(file, tiler, factors):
                size = sum(tile.size for tile in batch)
                if done * team.size // total == team.rank:
                    yield Task(size, partial(_write_batch, writer, position, size, batch))
                position, done = position + size, done + size

    ring = Ring(device, monitor.ledger)
    with refusing_os_errors(destination.path, "write it"), closing(ring):
        run_tasks(tasks(), ring, monitor)
        for writer in writers:
            writer.finish()


def _batches(file: OutputFile, tiler: Tiler, factors: Counter[str]) -> Iterator[list[Tile]]:
    """Neighbouring tiles, gathered so that small tensors share their reads and writes.

    A batch holds its tensors' factors until it is written, so they count towards its size.
    """
    limit = tiler.sizes.tile
    batch: list[Tile] = []
    size = 0
    for key, mosaic in file.tensors.items():
        for tile in tiler.tiles(key, mosaic):
            cost = tile.size
            if not isinstance(tile, FileCopy):
                cost += sum(factors[source] for source in mosaic.sources)
            if batch and size + cost > limit:
                yield batch
                batch, size = [], 0
            size += cost
            if batch and isinstance(tile, FileCopy) and (joined := tile.after(batch[-1])):
                batch[-1] = joined
            else:
                batch.append(tile)
    if batch:
        yield batch


def _write_batch(
    writer: FileWriter, position: int, size: int, tiles: Sequence[Tile], lane: Lane
) -> list[tuple[str, Tally]]:
    buffer = lane.buffer("out", size + 2 * PAGE)
    start, tallies = position % PAGE, []
    for tile in tiles:
        if tally := tile.fill(lane, buffer[start : start + tile.size]):
            tallies.append((tile.key, tally))
        start += tile.size
    writer.write(position, size, buffer)
    lane.ledger.move(lane.host_place, DISK, size)
    return tallies


def _check_inputs(plan: Plan) -> None:
    for checkpoint in (plan.model.checkpoint, *(m.adapter.checkpoint for _, m in plan.stack)):
        check_unchanged(checkpoint.files)
