"""Running a stream of work on several lanes, with progress and cancelling."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

from ..errors import CancelledError
from .devices import Device
from .lane import DeviceFullError, Lane
from .ledger import Ledger, MemoryUse
from .rounding import Tally

_REPORT_EVERY = 0.05


@dataclass(frozen=True, slots=True)
class Progress:
    """Bytes of output made so far, out of `total`."""

    done: int
    total: int
    seconds: float
    memory: MemoryUse

    @property
    def fraction(self) -> float:
        return self.done / self.total if self.total else 1.0

    @property
    def bytes_per_second(self) -> float:
        return self.done / self.seconds if self.seconds else 0.0

    @property
    def seconds_left(self) -> float | None:
        return self.seconds * (self.total - self.done) / self.done if self.done else None


class Task(NamedTuple):
    """`work` makes `size` bytes and gives its tensors' tallies. It may safely be run again."""

    size: int
    work: Callable[[Lane], list[tuple[str, Tally]]]


@dataclass
class Monitor:
    """A job's link to its caller, and its findings. `progress` runs on the caller's thread."""

    total: int
    progress: Callable[[Progress], object] | None = None
    cancel: threading.Event | None = None
    ledger: Ledger = field(default_factory=Ledger)
    started: float = field(default_factory=time.perf_counter)
    done: int = 0
    tallies: dict[str, Tally] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def check_in(self) -> None:
        if self.progress:
            self.progress(Progress(self.done, self.total, self.seconds, self.ledger.use()))
        if self.cancel and self.cancel.is_set():
            raise CancelledError

    def add(self, key: str, tally: Tally) -> None:
        self.tallies[key] = self.tallies[key].plus(tally) if key in self.tallies else tally


class Ring:
    """A device's lanes, which keep their buffers from one run of tasks to the next."""

    def __init__(self, device: Device, ledger: Ledger) -> None:
        self.device, self._ledger = device, ledger
        self._idle: list[Lane] = []

    @contextmanager
    def borrow(self) -> Iterator[Lane]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = self.device.lane(self._ledger)
        try:
            with lane.running():
                yield lane
        except BaseException:
            lane.close()
            raise
        self._idle.append(lane)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def run_tasks(tasks: Iterator[Task], ring: Ring, monitor: Monitor) -> None:
    """Raises `DeviceFullError` if not even one lane fits on the device."""
    lock, stop = threading.Lock(), threading.Event()
    given_back: list[Task] = []

    def work() -> bool:
        """Whether the lane lasted to the end."""
        task = None
        try:
            with ring.borrow() as lane:
                while not stop.is_set():
                    with lock:
                        task = given_back.pop() if given_back else next(tasks, None)
                    if task is None:
                        break
                    tallies = task.work(lane)
                    with lock:
                        monitor.done += task.size
                        for key, tally in tallies:
                            monitor.add(key, tally)
                    task = None
        except DeviceFullError:
            given_back.extend([task] if task else [])
            return False
        return True

    device = ring.device
    lanes = device.lanes
    monitor.check_in()
    # Lanes are the parallelism, and BLAS's own would make results depend on the cores.
    with _blas().limit(limits=1), ThreadPoolExecutor(lanes, "tensorweld") as pool:
        try:
            while True:
                pending = futures = {pool.submit(work) for _ in range(lanes)}
                while pending:
                    finished, pending = wait(pending, _REPORT_EVERY, FIRST_EXCEPTION)
                    for future in finished:
                        future.result()
                    monitor.check_in()
                lasted = sum(future.result() for future in futures)
                if lasted and not given_back:
                    break
                if lanes == 1:
                    raise DeviceFullError
                lanes = 1
        finally:
            stop.set()
    if lasted < device.lanes:
        monitor.notes.append(f"{device.name} was short of memory, so fewer tiles were in flight.")
