"""Opening a recipe, finding its inputs and noticing those that have changed."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, count
from os.path import realpath
from pathlib import Path
from typing import Generic, Literal, TypeVar

from ..errors import RefusalError, naming_file
from ..plan.embedded import RECIPE, embedded_document, is_bare_name
from ..plan.planner import check_options
from ..plan.recipe import Recipe
from ..plan.tool_documents import Job, input_paths, only_enabled, to_job, with_inputs
from ..storage import Checkpoint, open_checkpoint
from ..storage.folders import PIPELINE
from . import files

_Job = TypeVar("_Job", bound=Job)
_Input = tuple[str, str | None]
"""A path and a fingerprint, as a recipe writes them."""


@dataclass(frozen=True, slots=True)
class InputProblem:
    """`path` stands for the input in the recipe. If it is "missing", nothing is there."""

    state: Literal["missing", "changed"]
    path: Path
    fingerprint: str | None

    def __str__(self) -> str:
        if self.state == "missing":
            return f"{self.path.name} was not found."
        return f"{self.path} is not the file that the recipe was made with."


@dataclass(frozen=True, slots=True)
class Reopened(Generic[_Job]):
    """The recipe of a fused file has no output, and `made_with` names the program that ran it."""

    recipe: _Job
    problems: tuple[InputProblem, ...]
    made_with: str | None = None

    def with_input(self, problem: InputProblem, path: Path) -> Reopened[_Job]:
        """With the file that the person chose. It remains a problem if it is a different one."""
        recipe = with_inputs(self.recipe, lambda old: path if old == problem.path else old)
        remaining = _problem(path, problem.fingerprint, files.fingerprint_at)
        problems = (remaining if each == problem else each for each in self.problems)
        return replace(self, recipe=recipe, problems=tuple(filter(None, problems)))

    def check(self, *, allow_changed: bool = False) -> None:
        """Refuses if an input that the job would read is missing or has changed."""
        needed = input_paths(only_enabled(self.recipe))
        remedies = {
            "missing": "Put it beside the recipe, or name its folder with --search.",
            "changed": "Use --allow-changed to go on with it.",
        }
        problems = [
            each
            for each in self.problems
            if each.path in needed and not (allow_changed and each.state == "changed")
        ]
        if problems:
            remedy = " ".join(dict.fromkeys(remedies[each.state] for each in problems))
            raise RefusalError("\n".join(map(str, problems)), remedy=remedy)


def open_recipe(path: Path, library: Iterable[Path] = ()) -> Reopened[Recipe]:
    """As `open_job`, for a job that writes a model."""
    opened = open_job(path, library)
    if not isinstance(opened.recipe, Recipe):
        remedy = "Repeat it with `tensorweld run`."
        raise RefusalError("this recipe is a tool's, and makes no model", file=path, remedy=remedy)
    return Reopened(opened.recipe, opened.problems, opened.made_with)


def open_job(path: Path, library: Iterable[Path] = ()) -> Reopened[Job]:
    """Open a TOML recipe, or the recipe inside an output: a file or a folder.

    An input that is not at a recipe file's path is looked for by name beside `path`, in the current
    folder and among the `library`'s files, which are listed only if need be. The first with the
    recorded fingerprint wins, or else the first of that name.
    """
    with naming_file(path):
        if path.suffix.lower() == files.SUFFIX:
            document, home, own = files.read_file(path), path.parent, set()
        else:
            checkpoint = open_checkpoint(path)
            if (document := embedded_document(checkpoint)) is None:
                raise RefusalError(
                    "it holds no recipe", remedy="Only files that Tensorweld wrote have one."
                )
            whole = _whole_output(checkpoint, path)
            home, own = whole.parent, {realpath(path), realpath(whole)}
        finder = _Finder((home, Path.cwd()), library, own)

        def stated_at(text: str) -> Path:
            return home / text if own else files.located(text, home)

        inputs = [(each.path, each.fingerprint) for each in document.inputs]
        places = finder.place_all({each: stated_at(each[0]) for each in inputs})
        problems = dict.fromkeys(
            _problem(place, fingerprint, finder.fingerprint_at)
            for (_, fingerprint), place in places.items()
        )

        def located(text: str, fingerprint: str | None) -> Path:
            return places.get((text, fingerprint)) or stated_at(text)

        recipe = to_job(document, located)
        if isinstance(recipe, Recipe):
            check_options(recipe)
    return Reopened(recipe, tuple(filter(None, problems)), document.made_with)


def output_after(path: Path) -> Path | None:
    """Where repeating a fused model writes, unless told: beside it. None for a recipe file."""
    if path.suffix.lower() == files.SUFFIX:
        return None
    whole = _whole_output(open_checkpoint(path), path)
    if whole.is_dir():
        return whole.with_name(f"{whole.name}-again")
    return whole.with_stem(f"{whole.stem}-again")


def _whole_output(checkpoint: Checkpoint, path: Path) -> Path:
    """The file or folder that the job wrote, of which `path` may be a part."""
    whole = Path(os.path.abspath(checkpoint.path or path))  # noqa: PTH100 (links are not followed)
    is_part = whole.is_file() and (checkpoint.side_files or len(checkpoint.files) > 1)
    whole = whole.parent if is_part else whole
    return whole.parent if _came_with_pipeline(whole) else whole


def _came_with_pipeline(part: Path) -> bool:
    """A part that another job wrote into a pipeline has a recipe that the other parts lack."""
    if part.is_dir() and (part.parent / PIPELINE).is_file():
        with suppress(RefusalError):
            sets = open_checkpoint(part.parent).sets
            recipes = {each.folder: each.metadata.get(RECIPE) for each in sets}
            if own := recipes.pop(part.name, None):
                return not recipes or own in recipes.values()
    return False


def _problem(
    path: Path, fingerprint: str | None, fingerprint_at: Callable[[Path], str | None]
) -> InputProblem | None:
    if not _exists(path):
        return InputProblem("missing", path, fingerprint)
    if fingerprint and fingerprint_at(path) != fingerprint:
        return InputProblem("changed", path, fingerprint)
    return None


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long)


class _Finder:
    """`own` is the fused file itself, which may have been given its model's name."""

    def __init__(self, folders: Sequence[Path], library: Iterable[Path], own: set[str]) -> None:
        self._folders, self._library, self._own = folders, library, own
        self.fingerprint_at = cache(files.fingerprint_at)

    def place_all(self, stated: Mapping[_Input, Path]) -> dict[_Input, Path]:
        """Inputs that were different files get different paths, as a path stands for its input."""
        places: dict[_Input, Path] = {}
        unfound = []
        for each, path in stated.items():
            # A person may have edited a recipe file's path, and a namesake is not what they meant.
            if not self._own and (_exists(path) or not (each[1] or is_bare_name(each[0]))):
                places[each] = path
            elif found := next(self._namesakes(path, each[1]), None):
                places[each] = found
            else:
                unfound.append(each)
        taken = self._own | set(map(realpath, places.values()))
        for each in unfound:
            path = stated[each]
            nowhere = (path.parent / f"missing-{number}" / path.name for number in count(1))
            choices = chain(self._namesakes(path, None), [path], nowhere)
            places[each] = next(choice for choice in choices if realpath(choice) not in taken)
            taken.add(realpath(places[each]))
        return {each: places[each] for each in stated}

    def _namesakes(self, stated: Path, fingerprint: str | None) -> Iterator[Path]:
        nearby = (folder / stated.name for folder in self._folders)
        for path in chain([stated], nearby, self._in_library(stated.name)):
            is_there = _exists(path) and realpath(path) not in self._own
            if is_there and (fingerprint is None or self.fingerprint_at(path) == fingerprint):
                yield path

    def _in_library(self, name: str) -> Iterator[Path]:
        yield from self._by_name[name.casefold()]
        # The library lists a pipeline and not its parts, and a lone file and not its folder.
        for path in chain.from_iterable(list(self._by_name.values())):
            if path.parent.name == name:
                yield path.parent
            yield path / name

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in self._library:
            found[path.name.casefold()].append(path)
        return found
