"""Files, recipes and mixes on their way into the session."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....core.errors import RefusalError
from ....core.plan.recipe import AoaSource, LoraEntry, Recipe
from ....core.units import counted
from .inputs import Files, OpenLora, OpenModel
from .model_edits import with_model
from .requests import Request
from .wording import Action, Message, refusal_message, strength_text

if TYPE_CHECKING:
    from ....core.library import Mix, Problem, Resolved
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
                return partial(self._bring, partial(read_mixes, path))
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
        session.look_ahead()  # a file may have changed under the same name
        for found in filter(callable, opened):
            found()

    def _merge_in(self, path: Path) -> None:
        self._session.edit(merge=with_model(self._session.recipe.merge, path))

    def _not_opened(self, refusal: RefusalError) -> None:
        self.arriving = ()
        self._session.complain(refusal)

    # Recipes

    def _provenance(self, path: Path, model: OpenModel) -> list[Message]:
        if (job := model.made_by) is None or job.model is None:
            return []
        loras = [f"{Path(each.path).stem} at {strength_text(each.strength)}" for each in job.lora]
        loras[:0] = (each.path for each in job.merge.model) if job.merge else ()
        text = f"{path.name} was made from {job.model.path}" + f" with {_listed(loras)}" * bool(
            loras
        )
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
            output = getattr(opened.recipe, "output", None)
            queue = Action("Queue it", {}, run=partial(session.enqueue, [opened.recipe]))
            text = f"{path.name} is a tool's job" + f", which writes {output}" * bool(output)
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

    # Mixes

    def paste(self, text: str) -> None:
        from ....core.library import parse_mixes

        self._session.notify()
        self._bring(partial(parse_mixes, text))

    def _bring(self, read: Callable[[], Sequence[Mix]]) -> None:
        session = self._session
        model = session.inputs.model

        def work(request: Request) -> None:
            from ....core.library import Library, resolve, saved_folders

            mixes = read()
            # The library's own list may be behind the folders, and a scan reads only what is new.
            known = Library(saved_folders()).scan(cancel=request.superseded)
            found = [(mix, resolve(mix, known, model and model.model)) for mix in mixes]
            request.reply(self._place_mix, found, 0)

        session.requests.submit("mix", work, session.complain)

    def _place_mix(self, mixes: Sequence[tuple[Mix, Resolved]], chosen: int) -> None:
        session, (listed, mix) = self._session, mixes[chosen]
        loras, notices = mix.loras, list[Message]()
        session.edit(loras=loras, model=mix.model or session.recipe.model)
        if len(mixes) > 1:
            others = tuple(
                Action(f"Use mix {n + 1}", {}, run=partial(self._place_mix, mixes, n))
                for n in range(min(len(mixes), _MOST_NAMED))
                if n != chosen
            )
            text = f"The workflow has {len(mixes)} mixes. This is mix {chosen + 1}."
            notices.append(Message("muted", text, actions=others))
        if mix.notes:
            notices.append(Message("warning", "\n".join(mix.notes[:_MOST_NAMED])))
        problems = self._unfound(listed, mix.problems)
        done = Message("good", f"Brought in {counted(len(loras), 'LoRA')}.")
        session.notify(*(problems or [done]), *notices)

    def _unfound(self, mix: Mix, problems: Sequence[Problem]) -> list[Message]:
        if not problems:
            return []
        absent = [each.name for each in problems if not each.candidates]
        lines = [f"Not in the library: {', '.join(absent)}."] * bool(absent)
        lines += [str(each) for each in problems if each.candidates]
        actions = tuple(
            Action(f"Find {each.name[-30:]}…", {}, ask=partial(self._found, mix, problems, each))
            for each in problems[:3]
        )
        remedy = "Add their folder to the library and bring the mix in again, or find each file."
        return [Message("warning", "\n".join(lines), remedy, actions)]

    def _found(self, mix: Mix, problems: Sequence[Problem], problem: Problem, path: Path) -> None:
        session = self._session
        if problem.lora is None:
            session.edit(model=path)
        else:
            # It takes its place in the mix, as order matters to kinds such as DoRA.
            earlier = takewhile(lambda each: each is not problem.lora, mix.loras)
            place = sum(all(each is not other.lora for other in problems) for each in earlier)
            loras = session.recipe.loras
            session.edit(loras=(*loras[:place], problem.entry_for(path), *loras[place:]))
        session.notify(*self._unfound(mix, [each for each in problems if each is not problem]))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more
