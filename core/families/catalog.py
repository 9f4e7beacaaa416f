"""The built-in family files, and the user's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from ..errors import RefusalError
from ..user_files import config_folder, read_toml
from . import formulas, programs
from .family import NATIVE, Config, Family
from .patterns import spelled_out

BUILT_IN = Path(__file__).parents[2] / "resources" / "families"
MAX_FILE_SIZE = 1 << 20
MAX_NAMES = 10_000
_REMEDY = "Correct this family file, or remove it."
# These say what a family is, so a family that extends another states its own.
_NOT_INHERITED = ("priority", "variants", "config", "gguf_architecture", "encoders")


def user_folder() -> Path:
    return config_folder() / "families"


def all_families() -> tuple[Family, ...]:
    """Those of higher priority first. The files are read once."""
    return _load(user_folder())


def family_named(name: str) -> Family:
    for family in all_families():
        if family.name == name:
            return family
    known = ", ".join(sorted(family.name for family in all_families()))
    raise RefusalError(f"there is no family called {name}", remedy=f"The families are: {known}.")


@lru_cache(maxsize=1)
def _load(own_folder: Path) -> tuple[Family, ...]:
    own = _files_in(own_folder)
    # The user's families come first, so they win where the priority is the same.
    paths = own | {name: path for name, path in _files_in(BUILT_IN).items() if name not in own}
    tables = {name: _read(name, path) for name, path in paths.items()}
    families = []
    for name, path in paths.items():
        try:
            family = msgspec.convert(_inherited(name, tables), Family)
            if name in own:
                check(family)
        except (msgspec.ValidationError, ValueError, RecursionError) as error:
            raise RefusalError(str(error), file=path, remedy=_REMEDY) from error
        families.append(family)
    return tuple(sorted(families, key=lambda family: -family.priority))


def _files_in(folder: Path) -> dict[str, Path]:
    paths = sorted(folder.glob("[!.]*.[tT][oO][mM][lL]"))
    return {path.stem.lower(): path for path in paths}


def _read(name: str, path: Path) -> dict[str, Any]:
    table = read_toml(path, MAX_FILE_SIZE)
    if isinstance(role := table.get("role"), str):
        table["role"] = role.lower()
    return table | {"name": name, "file": str(path)}


def _inherited(name: str, tables: Mapping[str, dict[str, Any]], *heirs: str) -> dict[str, Any]:
    table = dict(tables[name])
    if (parent := table.pop("extends", None)) is None:
        return table
    if not isinstance(parent, str) or parent not in tables or parent in (name, *heirs):
        raise ValueError(f"it extends {parent!r}, which is not another family")
    base = _inherited(parent, tables, name, *heirs)
    merged = {key: value for key, value in base.items() if key not in _NOT_INHERITED} | table
    for key in ("layouts", "adapters"):
        merged[key] = _overlaid(base.get(key, {}), table.get(key, {}), 2 if key == "layouts" else 1)
    return merged


def _overlaid(base: Any, top: Any, depth: int) -> Any:
    if not (depth and isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: _overlaid(base.get(key), value, depth - 1) for key, value in top.items()}


def check(family: Family) -> None:
    """Finds a file's faults now, and not in the middle of a job."""
    for name, layout in family.layouts.items():
        chain = [name]
        while layout.after:
            if layout.after in chain or layout.after not in family.layouts:
                raise ValueError(f"its layout {name} cannot come after {layout.after}")
            chain.append(layout.after)
            layout = family.layouts[layout.after]
    if NATIVE not in family.layouts or family.program(NATIVE):
        raise ValueError("it needs a [layouts.native] table, without a program")
    if not any(layout.marks for layout in family.layouts.values()):
        raise ValueError("none of its layouts has marks, so no model would be recognised")
    conditions = [each.when for each in (*family.layouts.values(), *family.variants)]
    config = family.config or Config()
    for formula in (*filter(None, (*conditions, config.when)), *config.derived.values()):
        formulas.parse(formula)
    for name in family.layouts:
        programs.parsed(family, name)
    if next(islice(spelled_out(family.patterns()), MAX_NAMES, None), None) is not None:
        raise ValueError(f"its patterns stand for more than {MAX_NAMES:,} names")
