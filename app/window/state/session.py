"""One open document: its recipe, and everything worked out from it."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from ....core.engine.report import Fidelity, Report
from ....core.errors import CancelledError, RefusalError, refusing_os_errors
from ....core.plan.casting import DTYPES
from ....core.plan.recipe import AoaSource, LoraEntry, Recipe
from ....core.storage.staging import refuse_overwriting
from .inputs import Files, Inputs, OpenLora, OpenModel
from .jobs import Job, run_job, warm_up
from .outputs import suggest_output
from .preview import Preview, preview_of, trial_plan
from .requests import Request, Requests
from .slices import Focus
from .wording import Action, Message, refusal_message

if TYPE_CHECKING:
    from ....core.engine.workers import Progress

_PROGRESS_SECONDS = 0.1

Arrival = tuple[Path, bool]
"""A file to open, and whether it was meant as a LoRA."""


class Topic(Enum):
    """The part of a session that changed."""

    RECIPE = auto()
    INPUTS = auto()
    PREVIEW = auto()
    NOTICES = auto()
    JOB = auto()
    PROGRESS = auto()
    HOVER = auto()
    SELECTION = auto()
    FORECASTS = auto()
    DEVICES = auto()


class Session:
    """Used on the interface's thread only. Every change of `recipe` passes through `commit`."""

    def __init__(self, requests: Requests, announce: Callable[[Topic], None]) -> None:
        self.requests = requests
        self._announce = announce
        self._files = Files()
        self._suggested_output: Path | None = None
        self.recipe = Recipe()
        self.inputs = Inputs()
        self.preview = Preview(self.recipe)
        self.arriving: tuple[Arrival, ...] = ()
        self.notices: tuple[Message, ...] = ()
        self.job: Job | None = None
        self.hover = self.selection = Focus()
        self.forecasts: dict[str, Fidelity | None] = {}
        self.devices: Sequence[tuple[str, str]] | None = None

    # Editing

    def commit(self, recipe: Recipe) -> None:
        if recipe.model != self.recipe.model:
            self.hover = self.selection = Focus()
        if _rounded_alike(recipe) != _rounded_alike(self.recipe):
            self.forecasts = {}
        self.requests.cancel("forecast")
        self.recipe = self._with_output(recipe)
        self._announce(Topic.RECIPE)
        self._look_ahead()

    def edit(self, **changes: Any) -> None:
        if changes.get("model", self.recipe.model) != self.recipe.model:
            changes = {"keep_wide": (), "layout": None} | changes
        if (recipe := replace(self.recipe, **changes)) != self.recipe:
            self.commit(recipe)

    def edit_lora(self, path: Path, **changes: Any) -> None:
        loras = (replace(e, **changes) if e.path == path else e for e in self.recipe.loras)
        self.edit(loras=tuple(loras))

    def remove_lora(self, path: Path) -> None:
        self.edit(loras=tuple(entry for entry in self.recipe.loras if entry.path != path))

    def edit_program(self, **changes: Any) -> None:
        program = replace(self.recipe.aoa or AoaSource(""), **changes)
        self.edit(aoa=program if program.text or program.like or program.reverse else None)

    def edit_resources(self, **changes: Any) -> None:
        self.edit(resources=replace(self.recipe.resources, **changes))

    def edit_output(self, text: str) -> None:
        """A path as a person types or pastes it. A bare name goes beside the model."""
        name = os.path.expanduser(text.strip().strip('"'))  # noqa: PTH111 (accepts unknown users)
        folder = self._suggested_output.parent if self._suggested_output else Path.cwd()
        self.edit(output=folder / name if name else None)

    def _with_output(self, recipe: Recipe) -> Recipe:
        """Until a person chooses the output, its name follows the rest."""
        opened = recipe.model and self._files.known(recipe.model)
        if not opened or recipe.output not in (None, self._suggested_output):
            return recipe
        taken = self.job.recipe.output if self.job and self.is_running else None
        self._suggested_output = suggest_output(recipe, opened.checkpoint, taken)
        return replace(recipe, output=self._suggested_output)

    # Opening

    def open(self, paths: Iterable[Path], *, as_loras: bool = False) -> None:
        """Each file is recognised by its content, and goes where it belongs."""
        arriving = self.arriving = (*self.arriving, *((p.absolute(), as_loras) for p in paths))
        if not arriving:
            return
        self._set_notices(())

        def work(request: Request) -> None:
            request.reply(self._place, [self._files.recognise(path) for path, _ in arriving])

        self.requests.submit("open", work, self._not_opened)

    def open_example(self) -> None:
        def work(request: Request) -> None:
            from ....core.example import make_example

            folder = platformdirs.user_data_path("tensorweld", appauthor=False) / "example"
            request.reply(self.open, make_example(folder))

        self.requests.submit("example", work, self.complain)

    def _place(self, opened: Sequence[OpenModel | OpenLora | AoaSource | RefusalError]) -> None:
        changes: dict[str, Any] = {}
        loras, notices = list(self.recipe.loras), []
        for (path, as_lora), found in zip(self.arriving, opened, strict=True):
            if isinstance(found, RefusalError):
                notices.append(refusal_message(found))
            elif isinstance(found, AoaSource):
                changes["aoa"] = found
            elif isinstance(found, OpenLora):
                if any(self._files.same(entry.path, found) for entry in loras):
                    text = f"{found.adapter.name} is already in the stack."
                    notices.append(Message("muted", text))
                else:
                    loras.append(LoraEntry(path))
            elif "model" in changes or (as_lora and self.recipe.model):
                why = "is a model, not a LoRA" if as_lora else "is a second model"
                offer = Action("Use as the model", {"model": path})
                notices.append(Message("warning", f"{path.name} {why}.", actions=(offer,)))
            else:
                changes["model"] = path
        self.arriving = ()
        self.edit(loras=tuple(loras), **changes)
        self._set_notices(notices)
        self._look_ahead()  # a file may have changed under the same name

    def _not_opened(self, refusal: RefusalError) -> None:
        self.arriving = ()
        self.complain(refusal)

    def export(self, path: Path, content: Callable[[], bytes]) -> None:
        """Write a side product, such as a table or a report, but never over a model or LoRA."""
        slices, output = self.preview.slices, self.recipe.output
        protected = [*(slices.plan.inputs if slices else ()), *([output] if output else ())]
        program = self.recipe.aoa.path if self.recipe.aoa else None

        def work(request: Request) -> None:
            with refusing_os_errors(path, "write it"):
                refuse_overwriting(path, [each for each in protected if each != program])
                path.write_bytes(content())
            request.reply(self._set_notices, [Message("good", f"Saved {path}")])

        self.requests.submit(f"export {path}", work, self.complain)

    # Notices and focus

    def complain(self, refusal: RefusalError) -> None:
        self._set_notices([*self.notices, refusal_message(refusal)])

    def dismiss(self, notice: Message) -> None:
        self._set_notices([each for each in self.notices if each != notice])

    def _set_notices(self, notices: Sequence[Message]) -> None:
        self.notices = tuple(
            notice for n, notice in enumerate(notices) if notice not in notices[:n]
        )
        self._announce(Topic.NOTICES)

    def point_at(self, focus: Focus) -> None:
        if focus != self.hover:
            self.hover = focus
            self._announce(Topic.HOVER)

    def select(self, focus: Focus) -> None:
        if focus != self.selection:
            self.selection = focus
            self._announce(Topic.SELECTION)

    # Looking ahead

    def _look_ahead(self) -> None:
        recipe = self.recipe

        def work(request: Request) -> None:
            inputs = self._files.inputs(recipe)
            request.reply(self._set_inputs, inputs)
            if not request.superseded.is_set():
                request.reply(self._set_preview, preview_of(recipe, inputs))

        self.requests.submit(
            "preview", work, lambda refusal: self._set_preview(Preview(recipe, refusal=refusal))
        )

    def _set_inputs(self, inputs: Inputs) -> None:
        if inputs != self.inputs:
            self.inputs, self.forecasts = inputs, {}
            self._announce(Topic.INPUTS)

    def _set_preview(self, preview: Preview) -> None:
        self.preview, self.hover = preview, Focus()
        if preview.slices and not all(
            n in preview.slices.plan.tensors for n in self.selection.outputs
        ):
            self.selection = preview.slices.around_sources(self.selection.sources, None)
        self._announce(Topic.PREVIEW)

    @property
    def can_forecast(self) -> bool:
        plan = self.preview.plan
        return bool(plan and plan.patches and plan.recipe == self.recipe and not self.is_running)

    def forecast(self, *, every_dtype: bool = False) -> None:
        """Predict what rounding does to the LoRAs, for the chosen type first."""
        recipe, inputs = self.recipe, self.inputs
        wanted = dict.fromkeys((recipe.dtype, *(DTYPES if every_dtype else ())))
        dtypes = [dtype for dtype in wanted if dtype not in self.forecasts]
        if not (dtypes and self.can_forecast):
            return

        def work(request: Request) -> None:
            from ....core.engine.forecast import forecast

            for dtype in dtypes:
                try:
                    trial = trial_plan(replace(recipe, dtype=dtype), inputs)
                    fidelity = forecast(trial, cancel=request.superseded)
                except RefusalError:
                    fidelity = None  # choosing that type shows the refusal
                request.reply(self._set_forecast, dtype, fidelity)

        self.requests.submit("forecast", work, self.complain)

    def _set_forecast(self, dtype: str, fidelity: Fidelity | None) -> None:
        self.forecasts[dtype] = fidelity
        self._announce(Topic.FORECASTS)

    def find_devices(self) -> None:
        def work(request: Request) -> None:
            from ....core.engine.devices import available_devices

            request.reply(self._set_devices, available_devices())

        if self.devices is None:
            self.requests.submit("devices", work, self.complain)

    def _set_devices(self, devices: Sequence[tuple[str, str]]) -> None:
        self.devices = devices
        self._announce(Topic.DEVICES)

    def warm_up(self) -> None:
        def work(_: Request) -> None:
            warm_up()
            # Libraries last as long as the process, and each full collection would walk them.
            gc.freeze()

        self.requests.submit("warm up", work, self.complain)

    # Jobs

    @property
    def is_running(self) -> bool:
        return self.job is not None and self.job.outcome is None

    def start(self, *, force: bool = False) -> None:
        if self.is_running:
            return
        self.requests.cancel("forecast")
        job = self.job = Job(replace(self.recipe, force=force))
        next_show = 0.0
        self._announce(Topic.JOB)

        def work(request: Request) -> None:
            outcome = run_job(job, self._files, lambda now: request.reply(advance, now))
            request.reply(finish, outcome)

        def advance(progress: Progress) -> None:
            nonlocal next_show
            job.record(progress)
            # Counting from the end of a redraw keeps a slow one from building a backlog.
            if time.monotonic() >= next_show:
                self._announce(Topic.PROGRESS)
                next_show = time.monotonic() + _PROGRESS_SECONDS

        def finish(outcome: Report | RefusalError | CancelledError) -> None:
            job.outcome = outcome
            self._announce(Topic.JOB)
            self._look_ahead()

        self.requests.submit("job", work, finish)

    def cancel(self) -> None:
        if self.job and self.is_running:
            self.job.cancel.set()
            self._announce(Topic.JOB)

    def close(self) -> None:
        self.cancel()
        self.requests.close()


def _rounded_alike(recipe: Recipe) -> Recipe:
    """The recipe without what leaves the forecasts as they are."""
    return replace(
        recipe, dtype="keep", output=None, max_shard_size=None, resources=Recipe().resources
    )
