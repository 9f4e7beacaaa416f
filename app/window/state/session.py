"""One open document: its recipe, and everything worked out from it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ....core.errors import RefusalError, refusing_os_errors
from ....core.plan.recipe import AoaSource, Recipe
from ....core.plan.tool_jobs import Compare
from ....core.storage.staging import OutputExistsError, refuse_overwriting
from ....core.user_files import replace_file
from ...folders import example_folder
from .analysis import Analysis
from .devices import Devices
from .document import Document
from .forecasts import Forecasts
from .inputs import Files, Inputs
from .jobs import Job, Work, warm_up
from .merge_survey import MergeSurvey
from .mixes import Mixes
from .opening import Opener
from .outputs import suggest_output
from .preview import Preview, preview_of
from .queue import JobQueue
from .requests import Request, Requests
from .settings import load_settings
from .shelf import Shelf
from .slices import Focus
from .topics import Announce, Topic
from .undo import History
from .uses import Use, uses_of, with_changes
from .wording import Action, Message, parse_path, refusal_message

if TYPE_CHECKING:
    from ....core.tools import Comparison

# Planning holds the interpreter lock, so in a drag it waits for a pause.
_DRAG_PAUSE_SECONDS = 0.12


class Session:
    """Used on the interface's thread only. Every change of `recipe` passes through `commit`."""

    def __init__(self, requests: Requests, announce: Announce) -> None:
        self.requests = requests
        self._announce = announce
        self._files = Files()
        self._suggested_output: Path | None = None
        self._is_output_due = False
        self.recipe = Recipe()
        self.inputs = Inputs()
        self.preview = Preview(self.recipe)
        self.notices: tuple[Message, ...] = ()
        self.hover = self.selection = Focus()
        self.settings = load_settings()
        self.history = History()
        self.opener = Opener(self, self._files)
        self.mixes = Mixes(self)
        self.document = Document(self, announce)
        self.analysis = Analysis(requests, announce, lambda: self.is_running)
        self.forecasts = Forecasts(self, announce)
        self.devices = Devices(self, announce)
        self.merge_survey = MergeSurvey(self, announce)
        self.shelf = Shelf(requests, announce)
        self.queue = JobQueue(requests, announce, self._files, self._job_ended)

    # Editing

    @property
    def authored(self) -> Recipe:
        """The recipe without the output that the window suggested."""
        return self._unsuggested(self.recipe)

    def commit(self, recipe: Recipe) -> None:
        continues = self.history.record(self.authored, self._unsuggested(recipe))
        self._adopt(recipe, is_dragging=continues and recipe.loras != self.recipe.loras)

    def undo(self) -> None:
        if self.history.past:
            self._adopt(earlier := self.history.undo(self.authored))
            self.document.went_back_to(earlier)

    def redo(self) -> None:
        if self.history.future:
            self._adopt(self.history.redo(self.authored))

    def start_afresh(self) -> None:
        self.commit(Recipe(resources=self.recipe.resources))
        self.document.opened(None, is_saved=True)
        self.notify()

    def _adopt(self, recipe: Recipe, *, is_dragging: bool = False) -> None:
        if recipe.model != self.recipe.model:
            self.hover = self.selection = Focus()
        self.forecasts.follow_edit(self.recipe, recipe)
        self.requests.cancel("exact impact")
        self.merge_survey.follow_edit(recipe)
        self.recipe = self._with_output(recipe)
        self._announce(Topic.RECIPE)
        self.look_ahead(_DRAG_PAUSE_SECONDS if is_dragging else 0.0)

    def edit(self, **changes: Any) -> None:
        if changes.get("model", self.recipe.model) != self.recipe.model:
            changes = {"keep_wide": (), "layout": None, "components": Recipe().components} | changes
        if (recipe := replace(self.recipe, **changes)) != self.recipe:
            self.commit(recipe)

    def edit_lora(self, use: Use, **changes: Any) -> None:
        self.edit(loras=with_changes(self.recipe, use, **changes))

    def remove_lora(self, use: Use) -> None:
        self.edit(loras=tuple(e for each, e in uses_of(self.recipe).items() if each != use))

    def move_lora(self, use: Use, position: int) -> Use:
        """What it goes by afterwards, which changes as it passes another use of its file."""
        others = uses_of(self.recipe)
        if (entry := others.pop(use, None)) is None:
            return use
        loras, position = list(others.values()), max(0, min(position, len(others)))
        loras.insert(position, entry)
        self.edit(loras=tuple(loras))
        return list(uses_of(self.recipe))[position]

    def edit_program(self, **changes: Any) -> None:
        program = replace(self.recipe.aoa or AoaSource(""), **changes)
        self.edit(aoa=program if program.text or program.like or program.reverse else None)

    def edit_resources(self, **changes: Any) -> None:
        self.edit(resources=replace(self.recipe.resources, **changes))

    def edit_output(self, text: str) -> None:
        """A bare name goes beside the model."""
        name = parse_path(text)
        opened = self.recipe.model and self._files.known(self.recipe.model)
        folder = suggest_output(self.recipe, opened.checkpoint).parent if opened else Path.cwd()
        self.edit(output=folder / name if name else None)

    def _unsuggested(self, recipe: Recipe) -> Recipe:
        return replace(recipe, output=None) if recipe.output == self._suggested_output else recipe

    def _with_output(self, recipe: Recipe) -> Recipe:
        """Until a person chooses the output, its name follows the rest."""
        opened = recipe.model and self._files.known(recipe.model)
        is_following = recipe.output in (None, self._suggested_output)
        self._is_output_due = is_following and not opened
        if not (opened and is_following):
            return self._unsuggested(recipe)
        self._suggested_output = suggest_output(recipe, opened.checkpoint, self.queue.outputs)
        return replace(recipe, output=self._suggested_output)

    # Opening

    def open(self, paths: Iterable[Path], *, as_loras: bool = False) -> None:
        """Each file is recognised by its content, and goes where it belongs."""
        self.opener.open(paths, as_loras)

    def open_example(self) -> None:
        def work(request: Request) -> None:
            from ....core.example import make_example

            request.reply(self.open, make_example(example_folder()))

        self.requests.submit("example", work, self.complain)

    def export(self, path: Path, content: Callable[[], bytes]) -> None:
        """Write a side product, such as a table or a report, but never over a model or LoRA."""
        slices, output = self.preview.slices, self.recipe.output
        protected = [*(slices.plan.inputs if slices else ()), *([output] if output else ())]
        program = self.recipe.aoa.path if self.recipe.aoa else None

        def work(request: Request) -> None:
            with refusing_os_errors(path, "write it"):
                refuse_overwriting(path, [each for each in protected if each != program])
            replace_file(path, content())
            request.reply(self.notify, Message("good", f"Saved {path}"))

        self.requests.submit(f"export {path}", work, self.complain)

    # Notices and focus

    def complain(self, refusal: RefusalError) -> None:
        self.notify(*self.notices, refusal_message(refusal))

    def dismiss(self, notice: Message) -> None:
        self.notify(*(each for each in self.notices if each != notice))

    def take(self, action: Action) -> None:
        if action.run:
            action.run()
        else:
            self.edit(**action.edits)

    def notify(self, *notices: Message) -> None:
        """Show these in place of any others."""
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

    def look_ahead(self, after_seconds: float = 0.0) -> None:
        recipe = self.recipe

        def work(request: Request) -> None:
            if request.superseded.wait(after_seconds):
                return
            try:
                inputs = self._files.inputs(recipe)
            except RefusalError as refusal:
                request.reply(failed, refusal, self._files.inputs(replace(recipe, model=None)))
                return
            request.reply(self._set_inputs, inputs)
            if not request.superseded.is_set():
                request.reply(self._set_preview, preview_of(recipe, inputs))

        def failed(refusal: RefusalError, loras_alone: Inputs | None = None) -> None:
            if recipe.model != self.preview.recipe.model or not self.inputs.model:
                self._set_inputs(loras_alone or Inputs())
            self._set_preview(Preview(recipe, refusal=refusal))

        self.requests.submit("preview", work, failed)

    def look_again(self) -> None:
        """Catch up with files that have changed on disk. If none has, nothing is disturbed."""
        recipe, seen, shown = self.recipe, self.inputs, self.preview

        def work(request: Request) -> None:
            inputs = self._files.inputs(recipe)
            request.reply(compare, preview_of(recipe, inputs).refusal, inputs != seen)

        def compare(refusal: RefusalError | None, is_new: bool = False) -> None:
            if self.is_running or not (is_new or str(refusal) != str(shown.refusal)):
                return
            if is_new or not isinstance(refusal, OutputExistsError):
                for job in self.queue.batch:
                    job.made_from = None
            self.look_ahead()

        if shown.recipe == recipe and (recipe.model or recipe.loras):
            self.requests.submit("look again", work, compare)

    def _set_inputs(self, inputs: Inputs) -> None:
        if inputs != self.inputs or list(inputs.loras) != list(self.inputs.loras):
            self.forecasts.forget()
            self.inputs = inputs
            self._announce(Topic.INPUTS)
        # A recipe or a mix names its model before that is open, so the output could not follow.
        if inputs.model and self._is_output_due:
            self._adopt(self.authored)

    def _set_preview(self, preview: Preview) -> None:
        self.preview, self.hover = preview, Focus()
        if preview.slices and not preview.slices.still_links(self.selection):
            self.selection = preview.slices.around_sources(self.selection.sources, None)
        self.analysis.follow(self.inputs)
        self.devices.follow_plan()
        self._announce(Topic.PREVIEW)

    def warm_up(self) -> None:
        def work(_: Request) -> None:
            warm_up()
            # Libraries last as long as the process, and each full collection would walk them.
            gc.freeze()

        self.requests.submit("warm up", work, self.complain)

    # Jobs

    @property
    def job(self) -> Job | None:
        return self.queue.shown

    @property
    def is_running(self) -> bool:
        return self.queue.running is not None

    def start(self, *, force: bool = False) -> None:
        if self.recipe.output not in self.queue.outputs:
            self.enqueue([replace(self.recipe, force=force)])

    def enqueue(self, works: Iterable[Work]) -> None:
        self.forecasts.stop()
        self.queue.add(works, self.recipe)

    def _job_ended(self, job: Job) -> None:
        self.look_ahead()
        self.show_on_map(job)
        # Once the recipe has moved on, the output bar no longer speaks of these jobs.
        if self.queue.pending or self.queue.batch[-1].made_from == self.recipe:
            return
        failed = [each for each in self.queue.batch if isinstance(each.outcome, RefusalError)]
        if failed:
            names = ", ".join(
                each.output.name if each.output else "a comparison" for each in failed
            )
            notice = Message("error", f"Failed: {names}", "The Jobs tab says why.")
            self.notify(*self.notices, notice)

    def show_on_map(self, job: Job) -> None:
        if isinstance(job.recipe, Compare) and job.has_succeeded:
            self.analysis.show_difference(job.recipe, cast("Comparison", job.outcome))

    def cancel(self) -> None:
        """Stop the running job. The queue goes on."""
        if self.queue.running:
            self.queue.cancel(self.queue.running)

    def close(self) -> None:
        if self.requests.is_closed:
            return
        for job in self.queue.pending:
            job.cancel.set()
        self.requests.close()
        self.document.keep_copy(at_once=True)
        self.settings.save()
