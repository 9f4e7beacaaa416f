"""What an output says about how it was made, and the person's edits to its metadata."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path, PureWindowsPath

import msgspec
from msgspec import structs

from ..adapters.peft_config import own_config
from ..errors import RefusalError
from ..storage import Checkpoint, WeightSet
from ..storage.codecs.scaled import LAYER_METADATA
from ..storage.folders import LIBRARY_STEMS
from ..user_files import home_folder
from .document import Document, read_document
from .fingerprints import fingerprint
from .recipe import Recipe, Resources
from .tool_documents import Job, job_document, only_enabled

RECIPE, HISTORY = "tensorweld.recipe", "tensorweld.history"
"""The job that wrote the file, and a list of the other jobs that fused LoRAs into it."""

_RESERVED = ("tensorweld.", "DCP_", "split.", "comfy.gguf.", "tokenizer.", LAYER_METADATA)
_STRUCTURAL = ("general.architecture", "general.alignment", "general.file_type", "general.type")
_USUAL_FILE = re.compile(rf"({'|'.join(LIBRARY_STEMS)})\.\w+(\.index\.json)?")
_UNUSABLE = re.compile(r"[/\\\x00-\x1f\ud800-\udfff]")


def is_editable(key: str) -> bool:
    """Whether a person may set this entry. Loaders need the others to read the tensors right."""
    return bool(key) and not key.startswith(_RESERVED) and key not in _STRUCTURAL


def is_bare_name(name: str) -> bool:
    """Whether it stays in the folder that it is joined to, on every system."""
    is_plain = not _UNUSABLE.search(name) and not PureWindowsPath(name).drive
    return is_plain and bool(name.strip(". "))


def with_recipe(
    sets: Sequence[WeightSet], recipe: Recipe, inputs: Mapping[Path, Checkpoint]
) -> list[WeightSet]:
    """The sets with the recipe's metadata edits made, and the recipe itself recorded.

    Removing `RECIPE` or `HISTORY` is how a person keeps either out of the file.
    """
    for key, text in recipe.metadata.items():
        if not is_editable(key) and not (key in (RECIPE, HISTORY) and text is None):
            raise RefusalError(
                f"the metadata entry {key!r} is not one that can be edited",
                remedy="It follows from the job. Leave it out of the edits.",
            )
    record = record_of(recipe, inputs) if recipe.model else None
    edits = dict(sorted(recipe.metadata.items()))
    edited = []
    for weights in sets:
        entries: dict[str, str | None] = dict(weights.metadata)
        if record:
            history = _history_after(entries.get(HISTORY), entries.get(RECIPE))
            entries |= {RECIPE: record, HISTORY: history}
        kept = {key: text for key, text in (entries | edits).items() if text is not None}
        edited.append(replace(weights, metadata=kept))
    return edited


def record_of(job: Job, inputs: Mapping[Path, Checkpoint]) -> str:
    """Nothing in it depends on where files lie, on the time or on the budgets."""
    essence = replace(only_enabled(job), output=None, resources=Resources())
    if isinstance(job, Recipe) and job.aoa:
        name = _UNUSABLE.sub("_", Path(job.aoa.name).name)
        essence = replace(essence, aoa=replace(job.aoa, name=name))
    fingerprints = {path: fingerprint(checkpoint) for path, checkpoint in inputs.items()}
    document = job_document(essence, lambda path: _name(path, inputs.get(path)), fingerprints)
    try:
        return msgspec.json.encode(structs.replace(document, made_with=_program())).decode()
    except UnicodeEncodeError as error:
        problem = f"{error.object[:60]!r} is not Unicode text, so no output can hold it"
        raise RefusalError(problem, remedy="Type it in a terminal that uses UTF-8.") from None


def _name(path: Path, checkpoint: Checkpoint | None) -> str:
    """A library's own file name, such as model.safetensors, says less than its folder's."""
    path = (checkpoint and checkpoint.path) or path
    is_usual = _USUAL_FILE.fullmatch(path.name)
    if checkpoint and is_usual and (checkpoint.side_files or own_config(checkpoint)):
        path = path.parent
    # The home folder's name is the user's.
    if checkpoint and checkpoint.files and path.resolve() == home_folder().resolve():
        path = checkpoint.files[0].path
    name = _UNUSABLE.sub("_", path.name if path.name.strip(".") else path.resolve().name)
    return name if is_bare_name(name) else f"_{name.replace(':', '_')}"


@cache
def _program() -> str:
    from importlib.metadata import version

    return f"tensorweld {version('tensorweld')}"


@lru_cache(maxsize=4)
def _history_after(history: str | None, recipe: str | None) -> str | None:
    """Jobs are carried as they are, so that those of a newer version survive."""
    jobs = _jobs(history, recipe)
    left_out = ("aoa", "metadata")  # one is long, and the other may have been edited away since
    fusions = [
        {key: value for key, value in job.items() if key not in left_out}
        for job in jobs
        if job.get("lora")
    ]
    return msgspec.json.encode(fusions).decode() if fusions else None


def _jobs(history: str | None, recipe: str | None) -> list[dict[str, object]]:
    jobs: list[dict[str, object]] = []
    for text in (history or "[]", f"[{recipe or ''}]"):
        with suppress(msgspec.DecodeError, RecursionError):
            jobs += msgspec.json.decode(text, type=list[dict[str, object]])
    return jobs


def past_jobs(checkpoint: Checkpoint) -> list[Document]:
    """Every recorded job that this version can read, the latest last."""
    documents = []
    for job in _jobs(checkpoint.metadata.get(HISTORY), checkpoint.metadata.get(RECIPE)):
        with suppress(RefusalError):
            documents.append(read_document(job))
    return documents


def embedded_document(checkpoint: Checkpoint) -> Document | None:
    """The job that wrote it. Refused if it names anything but bare file names."""
    if RECIPE not in checkpoint.metadata:
        return None
    try:
        document = read_document(msgspec.json.decode(checkpoint.metadata[RECIPE]))
    except (msgspec.DecodeError, RecursionError):
        raise RefusalError("its recipe is damaged", file=checkpoint.path) from None
    names = [each.path for each in document.inputs if not is_bare_name(each.path)]
    names += [each.path for each in (document.output, document.aoa) if each and each.path]
    if names:
        raise RefusalError(
            f"its recipe names the path {names[0][:200]!r}, and may name only its inputs' files",
            file=checkpoint.path,
            remedy="Tensorweld did not write that recipe. The model can still be used.",
        )
    return structs.replace(document, resources=None)
