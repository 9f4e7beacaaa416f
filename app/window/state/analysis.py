"""What the stack does to the model, measured in the background and kept up with the sliders."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ....core.errors import RefusalError
from ....core.plan.recipe import LoraEntry, Recipe
from .inputs import Inputs, OpenLora
from .requests import Request, Requests
from .topics import Announce, Topic
from .uses import Use, path_of, uses_of

if TYPE_CHECKING:
    from ....core.analysis import Section, Spectrum, Survey
    from ....core.plan.tool_jobs import Compare
    from ....core.tools import Comparison


@dataclass(frozen=True, eq=False)
class Difference:
    """A comparison, with its tensors arranged as the impact map's are."""

    comparison: Comparison
    keys: Sequence[str]
    sections: Sequence[Section]


class Analysis:
    """`survey` is of the LoRAs at `uses`, and `share` of it is measured."""

    def __init__(self, requests: Requests, announce: Announce, is_busy: Callable[[], bool]) -> None:
        self._requests, self._announce, self._is_busy = requests, announce, is_busy
        self._inputs = Inputs()
        self._wanted: tuple[Use, ...] = ()
        self.survey: Survey | None = None
        self.uses: tuple[Use, ...] = ()
        self.share = 0.0
        self.refusal: RefusalError | None = None
        self._faults: dict[Use, RefusalError] = {}
        self.spectra: dict[OpenLora, Spectrum | None] = {}
        self.difference: Difference | None = None

    def follow(self, inputs: Inputs) -> None:
        """Measure again if the files or their order have changed."""
        uses = tuple(inputs.loras)
        if (inputs, uses) == (self._inputs, self._wanted):
            return
        if inputs.target is not self._inputs.target or not uses:
            self._show(None, (), 0.0)
        self._inputs, self._wanted, self.refusal, self._faults = inputs, uses, None, {}
        self.spectra = {k: v for k, v in self.spectra.items() if k in inputs.loras.values()}
        self._measure()

    def refusal_for(self, recipe: Recipe, only: Use | None = None) -> RefusalError | None:
        """What stops the figures of the stack, or of one LoRA."""
        counted = [only] if only else [use for use, e in uses_of(recipe).items() if e.enabled]
        return self.refusal or next(filter(None, map(self._faults.get, counted)), None)

    def _measure(self) -> None:
        inputs, uses = self._inputs, self._wanted
        self._requests.cancel("survey")
        if not ((model := inputs.target) and uses):
            return
        matches = [
            each.match if isinstance(each, OpenLora) and use not in self._faults else None
            for use, each in inputs.loras.items()
        ]

        def work(request: Request) -> None:
            from ....core.analysis import Survey

            def advance(share: float) -> None:
                request.reply(self._show, survey, uses, share)
                request.wait_while(self._is_busy)

            survey = Survey(model, matches)
            advance(0.0)
            survey.measure(advance, request.superseded)
            request.reply(self._show, survey, uses, 1.0)

        self._requests.submit("survey", work, self._set_aside)

    def _set_aside(self, refusal: RefusalError) -> None:
        """Measure the others without the LoRA at fault, if it is one."""
        faults = {
            use: refusal
            for use, each in self._inputs.loras.items()
            if isinstance(each, OpenLora) and use not in self._faults
            if refusal.file in (each.checkpoint.path, *(f.path for f in each.checkpoint.files))
        }
        if faults:
            self._faults |= faults
            self._measure()
        else:
            self._failed(refusal)

    def entries(self, recipe: Recipe) -> list[LoraEntry]:
        """In the survey's order, which lags an edit of the stack for a moment."""
        own = uses_of(recipe)
        return [own.get(use) or LoraEntry(path_of(use), enabled=False) for use in self.uses]

    def settle(self, recipe: Recipe, only: Use | None) -> None:
        """Make exact the figures that strengths alone cannot give, as when DoRA follows a LoRA."""
        survey, entries = self.survey, self.entries(recipe)
        if only in self.uses:
            entries = [replace(e, enabled=self.uses[n] == only) for n, e in enumerate(entries)]

        def work(request: Request) -> None:
            if survey and survey.impact(entries).approximate.any():
                survey.measure_exactly(entries, cancel=request.superseded)
            # A request that this one superseded may have done the work, and its reply is lost.
            request.reply(self._announce, Topic.SURVEY)

        # A refusal is of the recipe, and the output bar has it already.
        self._requests.submit("exact impact", work, lambda _: None)

    def find_spectra(self) -> None:
        model, loras = self._inputs.target, self._inputs.loras.values()
        wanted = [each for each in loras if isinstance(each, OpenLora) and each not in self.spectra]

        def work(request: Request) -> None:
            from ....core.analysis import spectrum_of

            for lora in wanted:
                assert model and lora.match
                try:
                    spectrum = spectrum_of(model, lora.match, request.superseded)
                except RefusalError:
                    spectrum = None  # its card says why
                request.reply(self._set_spectrum, lora, spectrum)

        if model and wanted:
            self._requests.submit("spectra", work, self._failed)

    def show_difference(self, job: Compare, comparison: Comparison) -> None:
        def work(request: Request) -> None:
            # Through the package: another thread may be importing it, which could deadlock.
            from ....core.analysis import sections
            from ....core.families import open_model

            keys = comparison.changed or tuple(comparison.tensors)
            found = Difference(comparison, keys, sections.arrange(open_model(job.first), keys))
            request.reply(self._set_difference, found)

        self._requests.submit("difference", work, self._failed)

    def _show(self, survey: Survey | None, uses: tuple[Use, ...], share: float) -> None:
        self.survey, self.uses, self.share = survey, uses, share
        self._announce(Topic.SURVEY)

    def _set_spectrum(self, lora: OpenLora, spectrum: Spectrum | None) -> None:
        self.spectra[lora] = spectrum
        self._announce(Topic.SPECTRA)

    def _set_difference(self, difference: Difference) -> None:
        self.difference = difference
        self._announce(Topic.COMPARISON)

    def _failed(self, refusal: RefusalError) -> None:
        self.refusal = refusal
        self._announce(Topic.SURVEY)


def at_unit_strength(entry: LoraEntry) -> LoraEntry:
    return replace(LoraEntry(entry.path), enabled=entry.enabled)
