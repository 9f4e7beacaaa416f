"""Prompts and workflows, whose LoRAs are looked up in the library and become the stack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from ....core.units import counted
from .requests import Request
from .wording import Action, Message

if TYPE_CHECKING:
    from ....core.library import Mix, Problem, Resolved
    from .session import Session

_MOST_NAMED = 6


class Mixes:
    def __init__(self, session: Session) -> None:
        self._session = session

    def paste(self, text: str) -> None:
        from ....core.library import parse_mixes

        self._session.notify()
        self.bring(partial(parse_mixes, text))

    def bring(self, read: Callable[[], Sequence[Mix]]) -> None:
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
        lines = [f"Not in the library: {', '.join(absent)}."] if absent else []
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
