"""The recipe's file, and a copy of unsaved work for the next run."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ....core.errors import RefusalError
from ....core.plan.recipe import Recipe
from ....core.recipes import save_recipe
from ...folders import state_folder
from .jobs import Work
from .requests import Request
from .topics import Announce, Topic
from .wording import Message

if TYPE_CHECKING:
    from .session import Session


class Document:
    """`recoverable` is what was last left unsaved, set aside so that this run keeps it."""

    def __init__(self, session: Session, announce: Announce) -> None:
        self._session, self._announce = session, announce
        self._saved = Recipe()
        self.path: Path | None = None
        self._before_opening: Recipe | None = None
        self._copy = state_folder() / "unsaved.toml"
        aside = self._copy.with_stem("last-session")
        with suppress(OSError):
            self._copy.replace(aside)
        self.recoverable = aside if os.path.exists(aside) else None  # noqa: PTH110 (never raises)

    @property
    def is_unsaved(self) -> bool:
        return self._session.authored not in (self._saved, Recipe())

    def opened(self, path: Path | None, *, is_saved: bool) -> None:
        self.path, self._saved = path, self._session.authored if is_saved else Recipe()
        past = self._session.history.past
        self._before_opening = past[-1] if path and past else None
        self._announce(Topic.DOCUMENT)

    def went_back_to(self, recipe: Recipe) -> None:
        """Work from before a file was opened must not be saved over that file."""
        if recipe is self._before_opening:
            self.opened(None, is_saved=False)

    def recover(self) -> None:
        if self.recoverable:
            self._session.opener.reopen(self.recoverable, is_recovered=True)

    def save(self, path: Path) -> None:
        authored = self._session.authored

        def saved() -> None:
            self.path, self._saved = path, authored
            self._announce(Topic.DOCUMENT)

        self.save_job(self._session.recipe, path, saved)

    def save_job(self, job: Work, path: Path, saved: Callable[[], object] = lambda: None) -> None:
        session = self._session

        def work(request: Request) -> None:
            save_recipe(job, path)
            request.reply(saved)
            request.reply(session.settings.remember, [path])
            request.reply(session.notify, Message("good", f"Saved {path}"))

        session.requests.submit(f"save {path}", work, session.complain)

    def keep_copy(self, *, at_once: bool = False) -> None:
        recipe = self._session.authored if self.is_unsaved else None

        def work(_: object = None) -> None:
            with suppress(RefusalError, OSError):
                if recipe:
                    save_recipe(recipe, self._copy)
                else:
                    self._copy.unlink(missing_ok=True)

        if at_once:
            work()
        else:
            self._session.requests.submit("keep a copy", work, self._session.complain)
