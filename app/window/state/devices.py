"""The devices that there are, and the one that the job would run on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .requests import Request
from .topics import Announce, Topic
from .wording import Message

if TYPE_CHECKING:
    from .session import Session


class Devices:
    """`listed` are names and titles, and None until they are asked for, as that imports torch."""

    def __init__(self, session: Session, announce: Announce) -> None:
        self._session, self._announce = session, announce
        self.listed: Sequence[tuple[str, str]] | None = None
        self.chosen: str | None = None

    def find(self) -> None:
        session = self._session

        def work(request: Request) -> None:
            from ....core.engine.devices import available_devices
            from ....core.engine.gpu_advice import gpu_advice

            request.reply(self._set_listed, available_devices())
            # Someone who lists the devices is looking for their card.
            if advice := gpu_advice():
                request.reply(session.notify, Message("warning", advice))

        if self.listed is None:
            session.requests.submit("devices", work, session.complain)

    def follow_plan(self) -> None:
        plan, requests = self._session.preview.plan, self._session.requests
        if plan is None:
            requests.cancel("device")
            self._set_chosen(None)
            return

        def work(request: Request) -> None:
            from ....core.engine.devices import choose_device

            request.reply(self._set_chosen, choose_device(plan).name)

        requests.submit("device", work, lambda _: self._set_chosen(None))

    def _set_listed(self, listed: Sequence[tuple[str, str]]) -> None:
        self.listed = listed
        self._announce(Topic.DEVICES)

    def _set_chosen(self, name: str | None) -> None:
        if name != self.chosen:
            self.chosen = name
            self._announce(Topic.DEVICES)
