"""What rounding to each type is predicted to do to the LoRAs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ....core.engine.report import Fidelity
from ....core.errors import RefusalError
from ....core.plan.casting import DTYPES
from ....core.plan.recipe import Recipe, Resources
from .preview import trial_plan
from .requests import Request
from .topics import Announce, Topic

if TYPE_CHECKING:
    from .session import Session

_TOPIC = "forecast"


class Forecasts:
    """`by_dtype` has None for a type that the model cannot be written in."""

    def __init__(self, session: Session, announce: Announce) -> None:
        self._session, self._announce = session, announce
        self.by_dtype: dict[str, Fidelity | None] = {}

    @property
    def is_possible(self) -> bool:
        session, plan = self._session, self._session.preview.plan
        is_current = plan and plan.patches and plan.recipe == session.recipe
        return bool(is_current and not session.is_running)

    def make(self, *, every_dtype: bool = False) -> None:
        """For the chosen type first."""
        session = self._session
        recipe, inputs = session.recipe, session.inputs
        wanted = dict.fromkeys((recipe.dtype, *(DTYPES if every_dtype else ())))
        dtypes = [dtype for dtype in wanted if dtype not in self.by_dtype]

        def work(request: Request) -> None:
            from ....core.engine.forecast import forecast

            for dtype in dtypes:
                try:
                    trial = trial_plan(replace(recipe, dtype=dtype), inputs)
                    fidelity = forecast(trial, cancel=request.superseded)
                except RefusalError:
                    fidelity = None  # choosing that type shows the refusal
                request.reply(self._keep, dtype, fidelity)

        if dtypes and self.is_possible:
            session.requests.submit(_TOPIC, work, session.complain)

    def stop(self) -> None:
        self._session.requests.cancel(_TOPIC)

    def forget(self) -> None:
        self.stop()
        self.by_dtype = {}

    def follow_edit(self, before: Recipe, after: Recipe) -> None:
        if _rounded_alike(before) == _rounded_alike(after):
            self.stop()
        else:
            self.forget()

    def _keep(self, dtype: str, fidelity: Fidelity | None) -> None:
        self.by_dtype[dtype] = fidelity
        self._announce(Topic.FORECASTS)


def _rounded_alike(recipe: Recipe) -> Recipe:
    """The recipe without what leaves the forecasts as they are."""
    return replace(recipe, dtype="keep", output=None, max_shard_size=None, resources=Resources())
