"""Recipes as TOML files, with paths that count from the file's folder."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from ..errors import RefusalError
from ..plan.document import Aoa, Document, read_document
from ..plan.fingerprints import fingerprint
from ..plan.mapping import MAX_PROGRAM_BYTES, read_program
from ..plan.recipe import AoaSource, Recipe
from ..plan.tool_documents import Job, input_paths, job_document
from ..storage import open_checkpoint
from ..user_files import home_folder, read_toml, replace_file

SUFFIX = ".toml"
_MAX_BYTES = MAX_PROGRAM_BYTES + (1 << 20)
_INLINE = ("component_strengths", "like", "shard_axes")


def save_recipe(recipe: Job, path: Path) -> None:
    """Any state can be saved, finished or not. An earlier file of that name is replaced."""
    if path.suffix.lower() != SUFFIX:
        raise RefusalError(f"a recipe's name ends in {SUFFIX}", file=path)
    try:
        content = recipe_text(recipe, path.parent).encode()
    except UnicodeEncodeError:
        raise RefusalError("a file's name is not Unicode text, so no recipe can hold it") from None
    replace_file(path, content)


def recipe_text(recipe: Job, folder: Path) -> str:
    """The TOML for a recipe file in this folder."""
    import tomlkit

    fingerprints = {path: fingerprint_at(path) for path in input_paths(recipe)}
    document = job_document(recipe, lambda path: _relative(path, folder), fingerprints)
    program = recipe.aoa if isinstance(recipe, Recipe) else None
    if (aoa := document.aoa) and program and (source := _unchanged_file(program)):
        linked = Aoa(_relative(source, folder), reverse=aoa.reverse, like=aoa.like)
        document = structs.replace(document, aoa=linked)
    tables: dict[str, Any] = msgspec.to_builtins(document)
    # Strength is what people come to edit, so it is there even when it is 1.
    if "lora" in tables and document.job in ("fuse", "lora-merge"):
        tables["lora"] = [{"path": "", "strength": 1.0} | lora for lora in tables["lora"]]
    for table in (*tables.get("lora", ()), tables.get("aoa", {}), tables.get("output", {})):
        for key in table.keys() & _INLINE:
            table[key] = _inline(table[key])
    # Readers turn CRLF in a multi-line string into LF, and drop a first line that is empty.
    if aoa and (text := tables["aoa"].get("text")) and "\r" not in text and text[0] != "\n":
        tables["aoa"]["text"] = tomlkit.string(text, multiline=True)
    return tomlkit.dumps(tables)


def read_file(path: Path) -> Document:
    return read_document(read_toml(path, _MAX_BYTES))


def fingerprint_at(path: Path) -> str | None:
    with suppress(RefusalError):
        return fingerprint(open_checkpoint(path))
    return None


def located(text: str, folder: Path) -> Path:
    """The inverse of `_relative`, which also takes what people type."""
    if not text.strip() or any(letter < " " for letter in text):
        raise RefusalError(f"{text!r} is not a path", remedy="Write it with / between its folders.")
    path = Path(text.replace("\\", "/"))
    path = path.expanduser() if path.parts[:1] == ("~",) else path
    return Path(os.path.normpath(folder.resolve() / path))


def _relative(path: Path, folder: Path) -> str:
    # Past a link, ".." leads out of the real folder and not the one that was named.
    path = path.resolve() if ".." in path.parts else path.absolute()
    home = home_folder()
    is_at_home = folder.resolve().is_relative_to(home.resolve())
    # A folder in the home folder may be a link to another disk.
    is_at_home = is_at_home or (
        path.is_relative_to(folder.absolute()) and folder.absolute().is_relative_to(home)
    )
    if path.is_relative_to(home) and not is_at_home:
        return Path("~", path.relative_to(home)).as_posix()  # any other way there names the user
    if path.is_relative_to(folder.absolute()):
        text = path.relative_to(folder.absolute()).as_posix()
    elif path.drive != folder.resolve().drive:
        text = path.as_posix()
    else:
        text = Path(os.path.relpath(path, folder.resolve())).as_posix()
    return f"./{text}" if text.startswith("~") else text


def _unchanged_file(aoa: AoaSource) -> Path | None:
    with suppress(RefusalError):
        if aoa.path and read_program(aoa.path).text == aoa.text:
            return aoa.path
    return None


def _inline(value: Any) -> Any:
    import tomlkit

    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    table = tomlkit.inline_table()
    table.update(value)
    return table
