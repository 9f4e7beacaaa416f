"""The licences of Tensorweld and of what it is built on, from the installed packages."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path

from .identity import NAME, RESOURCES

BUNDLED = RESOURCES / "licences"
"""A bundle adds here the texts for what is no Python package, such as Qt and Python itself."""
_LICENCE_FILE = re.compile(r"([^/]*\.dist-info/.*)?(licen[cs]e|copying|notice)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Component:
    title: str
    licence: str
    files: tuple[Path, ...]

    def text(self) -> str:
        texts = (path.read_text("utf-8", "replace") for path in self.files)
        return "\n\n".join([f"{self.title}\n{self.licence}".strip(), *texts])


def components() -> list[Component]:
    """Tensorweld first."""
    ours, *others = map(_component, installed_requirements())
    others += [Component(path.stem, "", (path,)) for path in BUNDLED.glob("*.txt")]
    return [ours, *sorted(others, key=lambda each: each.title.lower())]


def installed_requirements() -> Iterator[Distribution]:
    """Tensorweld, and whatever it needs directly or indirectly that is installed."""
    names = [NAME]
    for name in names:
        with suppress(PackageNotFoundError):
            found = distribution(name)
            yield found
            for requirement in found.requires or ():
                needed = re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")
                if needed not in names and not re.search(r"\bextra\s*==", requirement):
                    names.append(needed)


def _component(package: Distribution) -> Component:
    about = package.metadata
    classified = (c for c in about.get_all("Classifier", []) if c.startswith("License ::"))
    names = [
        *about.get_all("License-Expression", []),
        *(each.rpartition(":: ")[2] for each in classified),
        *about.get_all("License", []),
    ]
    paths = (
        Path(str(file.locate()))
        for file in package.files or ()
        if _LICENCE_FILE.match(file.as_posix())
    )
    files = tuple(path for path in paths if path.is_file())
    return Component(f"{package.name} {package.version}", names[0] if names else "", files)
