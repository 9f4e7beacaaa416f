"""Running a family's AOA programs."""

from __future__ import annotations

from collections.abc import Mapping

from .. import aoa
from ..geometry import Mosaic
from .family import Family

Tensors = Mapping[str, Mosaic]


def from_native(family: Family, layout: str, tensors: Tensors, file: str | None) -> Tensors:
    return aoa.evaluate(aoa.parse(family.program(layout)), tensors).tensors


def to_native(family: Family, layout: str, tensors: Tensors, file: str | None) -> Tensors:
    return aoa.evaluate(aoa.parse(family.program(layout)), tensors, reverse=True).tensors
