"""Files and recipes on their way into the session."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....core.errors import RefusalError
from ....core.plan.recipe import AoaSource, LoraEntry, Recipe
from .inputs import Files, OpenLora, OpenModel
from .model_edits import with_model
from .requests import Request
from .wording import Action, Message, refusal_message, strength_text

if TYPE_CHECKING:
    from ....core.recipes import InputProblem, Reopened
    from .session import Session

Arrival = tuple[Path, bool]
"""A file to open, and whether it was meant as a LoRA."""
Found = OpenModel | OpenLora | AoaSource | RefusalError | Callable[[], object]
"""What a file turned out to be, or else what to do about it."""

_MOST_NAMED = 6


class Opener:
    def __init__(self, session: Session, files: Files) -> None:
        self._session, self._files = session, files
        self.arriving: tuple[Arrival, ...] = ()

    def open(self, paths: Iterable[Path], as_loras: bool) -> None:
        arriving = self.arriving = (*self.arriving, *((p.absolute(), as_loras) for p in paths))
        if not arriving:
            return
        self._session.notify()

        def work(request: Request) -> None:
            request.reply(self._place, [self._recognise(path) for path, _ in arriving])

        self._session.requests.submit("open", work, self._not_opened)

    def _recognise(self, path: Path) -> Found:
        suffix = path.suffix.lower()
        if suffix == ".toml":
            return partial(self.reopen, path)
        found = self._files.recognise(path)
        if isinstance(found, RefusalError) and not path.name.lower().endswith("index.json"):
            from ....core.library import MIX_SUFFIXES, read_mixes

            if suffix in MIX_SUFFIXES:
                return partial(self._session.mixes.bring, partial(read_mixes, path))
        return found

    def _place(self, opened: Sequence[Found]) -> None:
        session, changes = self._session, dict[str, Any]()
        loras, notices = list(session.recipe.loras), []
        for (path, as_lora), found in zip(self.arriving, opened, strict=True):
            if isinstance(found, RefusalError):
                notices.append(refusal_message(found))
                continue
            session.settings.remember([path])
            if isinstance(found, AoaSource):
                changes["aoa"] = found
            elif isinstance(found, OpenLora):
                if any(self._files.same(entry.path, found) for entry in loras):
                    text = f"{found.adapter.name} is already in the stack."
                    notices.append(Message("muted", text))
                else:
                    loras.append(LoraEntry(path))
            elif not isinstance(found, OpenModel):
                continue
            elif "model" in changes or (as_lora and session.recipe.model):
                why = "is a model, not a LoRA" if as_lora else "is a second model"
                offers = (
                    Action("Use as the model", {"model": path}),
                    Action("Merge it in", {}, run=partial(self._merge_in, path)),
                )
                notices.append(Message("warning", f"{path.name} {why}.", actions=offers))
            else:
                changes["model"] = path
                notices += self._provenance(path, found)
        self.arriving = ()
        session.edit(loras=tuple(loras), **changes)
        session.notify(*notices)
        session.look_again()  # a file may have changed under the same name
        for found in filter(callable, opened):
            found()

    def _merge_in(self, path: Path) -> None:
        self._session.edit(merge=with_model(self._session.recipe.merge, path))

    def _not_opened(self, refusal: RefusalError) -> None:
        self.arriving = ()
        self._session.complain(refusal)

    def _provenance(self, path: Path, model: OpenModel) -> list[Message]:
        if (job := model.made_by) is None or job.model is None:
            return []
        loras = [f"{Path(each.path).stem} at {strength_text(each.strength)}" for each in job.lora]
        models = [each.path for each in job.merge.model] if job.merge else []
        text = f"{path.name} was made from {job.model.path}"
        if models or loras:
            text += f" with {_listed(models + loras)}"
        reopen = Action("Reopen its recipe", {}, run=partial(self.reopen, path))
        return [Message("muted", f"{text}.", actions=(reopen,))]

    def reopen(self, path: Path, *, is_recovered: bool = False) -> None:
        """Replace the document with a recipe file's, or with the one inside a fused model."""
        session = self._session

        def work(request: Request) -> None:
            from ....core.library import Library, saved_folders
            from ....core.recipes import open_job

            opened = open_job(path, Library(saved_folders()).paths())
            if isinstance(opened.recipe, Recipe):
                request.reply(place, opened)
                return
            if opened.problems:
                raise RefusalError(" ".join(map(str, opened.problems)), file=path)
            queue = Action("Queue it", {}, run=partial(session.enqueue, [opened.recipe]))
            text = f"{path.name} is a tool's job"
            if output := getattr(opened.recipe, "output", None):
                text += f", which writes {output}"
            request.reply(session.notify, Message("muted", f"{text}.", actions=(queue,)))

        def place(opened: Reopened) -> None:
            session.commit(opened.recipe)
            is_file = path.suffix.lower() == ".toml" and not is_recovered
            session.document.opened(path if is_file else None, is_saved=not is_recovered)
            session.notify(*self._input_problems(opened))

        session.requests.submit("reopen", work, session.complain)

    def _input_problems(self, opened: Reopened) -> list[Message]:
        return [
            Message(
                "error" if problem.state == "missing" else "warning",
                str(problem),
                actions=(Action("Find it…", {}, ask=partial(self._swap, opened, problem)),),
            )
            for problem in opened.problems
        ]

    def _swap(self, opened: Reopened, problem: InputProblem, path: Path) -> None:
        session = self._session
        opened = replace(opened, recipe=session.recipe)

        def work(request: Request) -> None:
            request.reply(place, opened.with_input(problem, path))

        def place(swapped: Reopened) -> None:
            session.commit(swapped.recipe)
            session.notify(*self._input_problems(swapped))

        session.requests.submit("reopen", work, session.complain)


def _listed(names: Sequence[str]) -> str:
    text, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
    return f"{text} and {more} more" if more > 0 else text
