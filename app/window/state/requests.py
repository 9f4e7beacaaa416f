"""Slow work, asked for on the interface's thread and done off it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ParamSpec

from ....core.errors import CancelledError, RefusalError

Post = Callable[[Callable[[], None]], None]
"""Runs a function on the interface's thread. Any thread may call it."""

_Arguments = ParamSpec("_Arguments")
_LOOK_SECONDS = 0.1


@dataclass(frozen=True, eq=False)
class Request:
    """`superseded` is set when its answers are no longer wanted."""

    work: Callable[[Request], object]
    failed: Callable[[RefusalError], object]
    post: Post
    superseded: threading.Event = field(default_factory=threading.Event)

    def reply(
        self,
        receiver: Callable[_Arguments, object],
        *arguments: _Arguments.args,
        **named: _Arguments.kwargs,
    ) -> None:
        """Call `receiver` on the interface's thread, unless a newer request comes first."""

        def deliver() -> None:
            if not self.superseded.is_set():
                receiver(*arguments, **named)

        self.post(deliver)

    def wait_while(self, is_busy: Callable[[], bool]) -> None:
        """Lets a job have the disk to itself."""
        while is_busy() and not self.superseded.wait(_LOOK_SECONDS):
            pass

    def run(self) -> None:
        try:
            self.work(self)
        except CancelledError:
            pass
        except RefusalError as refusal:
            self.reply(self.failed, refusal)
        except Exception as error:
            logging.getLogger("tensorweld").exception("A background request failed")
            problem = f"something went wrong inside Tensorweld ({type(error).__name__}: {error})"
            self.reply(self.failed, RefusalError(problem, remedy="Please report it."))


class Requests:
    """Each topic runs one request at a time, and a newer one supersedes those before it."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._changed = threading.Condition()
        self._newest: dict[str, Request] = {}
        self._waiting: dict[str, Request] = {}
        self._busy: set[str] = set()
        self.submitted = 0
        self.is_closed = False

    def submit(
        self,
        topic: str,
        work: Callable[[Request], object],
        failed: Callable[[RefusalError], object],
    ) -> None:
        if self.is_closed:
            return
        with self._changed:
            self.cancel(topic)
            self.submitted += 1
            self._newest[topic] = self._waiting[topic] = Request(work, failed, self._post)
            if topic not in self._busy:
                self._busy.add(topic)
                threading.Thread(target=self._serve, args=(topic,), name=topic).start()

    def cancel(self, topic: str) -> None:
        with self._changed:
            self._waiting.pop(topic, None)
            if request := self._newest.pop(topic, None):
                request.superseded.set()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether all work has ended. Its replies may still be on their way."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._busy, seconds)

    def close(self) -> None:
        """Work that has yet to begin still runs, as it may be saving a file."""
        self.is_closed = True
        for request in self._newest.values():
            request.superseded.set()
        self.wait()

    def _serve(self, topic: str) -> None:
        while True:
            with self._changed:
                request = self._waiting.pop(topic, None)
                if request is None:
                    self._busy.remove(topic)
                    self._changed.notify_all()
                    return
            request.run()
