"""How much a merge changes each weight, measured in the background while it is looked at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import nan
from time import monotonic
from typing import TYPE_CHECKING

from ....core.errors import RefusalError
from ....core.plan.recipe import Recipe
from .inputs import Inputs
from .preview import trial_plan
from .requests import Request
from .topics import Announce, Topic

if TYPE_CHECKING:
    from ....core.analysis import Section
    from .session import Session

_TOPIC = "merge survey"
_REPORT_SECONDS = 0.2


@dataclass(frozen=True, eq=False)
class MergeImpact:
    """`ratios` are ‖ΔW‖ ÷ ‖W‖ for as many of `keys` as are measured so far."""

    keys: Sequence[str]
    sections: Sequence[Section]
    ratios: Sequence[float] = ()
    is_sampled: bool = False


class MergeSurvey:
    """`found` is None until there is something to show."""

    def __init__(self, session: Session, announce: Announce) -> None:
        self._session, self._announce = session, announce
        self._subject: tuple[Recipe, object] | None = None
        self.found: MergeImpact | RefusalError | None = None

    def follow_edit(self, recipe: Recipe) -> None:
        if self._subject and self._subject[0] != _merge_alone(recipe):
            self._session.requests.cancel(_TOPIC)
            self._subject = self.found = None

    def measure(self) -> None:
        session = self._session
        recipe, inputs = _merge_alone(session.recipe), session.inputs
        is_open = inputs.model and session.preview.recipe.model == recipe.model
        subject = recipe, (inputs.model, inputs.target, inputs.merged)
        if recipe.merge and is_open and self._subject != subject:
            self._subject = subject
            session.requests.submit(
                _TOPIC, lambda request: self._work(request, recipe, inputs), self._show
            )

    def _work(self, request: Request, recipe: Recipe, inputs: Inputs) -> None:
        from ....core.analysis import sections, view_tensor

        plan = trial_plan(recipe, inputs)
        tensors, patches = plan.model.checkpoint.tensors, {p.name: p for p in plan.patches}
        keys = [key for key in patches if len(tensors[key].shape) > 1] or list(patches)
        impact = MergeImpact(keys, sections.arrange(plan.model, keys))
        ratios, is_sampled, due = list[float](), False, 0.0
        for key in keys:
            if monotonic() > due:
                request.reply(self._show, replace(impact, ratios=tuple(ratios)))
                due = monotonic() + _REPORT_SECONDS
            request.wait_while(lambda: self._session.is_running)
            one = replace(plan, patches=(patches[key],))
            view = view_tensor(one, key, size=(1, 1), cancel=request.superseded)
            before, update = view.statistics["before"].rms, view.statistics["update"].rms
            ratios.append(update / before if before else nan)
            is_sampled |= not view.is_complete
        request.reply(self._show, replace(impact, ratios=ratios, is_sampled=is_sampled))

    def _show(self, found: MergeImpact | RefusalError) -> None:
        self.found = found
        self._announce(Topic.SURVEY)


def _merge_alone(recipe: Recipe) -> Recipe:
    components = replace(recipe.components, dtypes={})
    return Recipe(
        recipe.model,
        merge=recipe.merge,
        components=components,
        seed=recipe.seed,
        rounding="nearest",
    )
