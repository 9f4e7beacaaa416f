"""Learning where a LoRA's layers belong by running its family's programs on made-up shapes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache

from .. import aoa
from ..dtypes import DType
from ..errors import RefusalError
from ..families import Family, programs
from ..families.patterns import spelled_out, underscored
from ..geometry import Mosaic, Shape
from ..storage import Checkpoint

Shapes = dict[str, Shape]

_NUMBER = re.compile(r"(?<=[._])\d+(?=[._]|$)")
_AFTER_BLOCK = re.compile(r"(?:\$\w+|^\*\*)(\.[\w.]+\.)(?:\*\*|weight)$")
_PROBE_NUMBER = "7"
_PROBE_ROWS = 55_440
"""Every ratio of a split divides so many rows."""
_NOWHERE = Checkpoint(None, {})


def as_mosaics(shapes: Shapes) -> dict[str, Mosaic]:
    return {name: Mosaic.whole(name, shape, DType.F32) for name, shape in shapes.items()}


def dotted_name(family: Family, flat: str) -> str:
    outline = _outlines(family).get(_NUMBER.sub("0", flat))
    if outline is None:
        return flat
    numbers = iter(_NUMBER.findall(flat))
    return _NUMBER.sub(lambda _: next(numbers), _native_spelling(family, outline))


@lru_cache(maxsize=64)
def _outlines(family: Family) -> dict[str, str]:
    patterns = spelled_out(family.adapters.modules)
    names = (_NUMBER.sub("0", each.replace("$N", "0")) for each in patterns)
    return {underscored(name): name for name in names}


@lru_cache(maxsize=1024)
def _native_spelling(family: Family, module: str) -> str:
    """Two layouts may differ only in their dots, as in img_attn.qkv and img_attn_qkv."""
    probe = {f"{module}.weight": (_PROBE_ROWS, _PROBE_ROWS)}
    for layout in family.layouts:
        for name in _run(family, layout, probe, reverse=True) or ():
            if name not in probe and underscored(name) == underscored(f"{module}.weight"):
                return name.removesuffix(".weight")
    return module


def is_listed(family: Family, name: str) -> bool:
    return _NUMBER.sub("0", underscored(name.rpartition(".")[0])) in _outlines(family)


def _count_listed(family: Family, names: Iterable[str]) -> int:
    return sum(is_listed(family, name) for name in names)


def in_native_layout(family: Family, shapes: Shapes) -> Shapes:
    """A layout is the LoRA's if undoing it renames more than applying it does."""
    best, most = shapes, 0
    for layout in filter(family.program, family.layouts):
        filled = dict(_siblings(family, layout, shapes)) | shapes
        undone, applied = (_run(family, layout, filled, reverse=way) for way in (True, False))
        is_stuck = undone is None and applied and applied.keys() >= filled.keys()
        if is_stuck or any(
            part in name for name in undone or () for part in _parts(family, layout)
        ):
            raise RefusalError(f"it has only part of a layer that {family.title} joins")
        if undone is None:
            continue
        if family.role == "language":
            # Their programs' patterns are wide, and make nonsense of names in another layout.
            new, known = undone.keys() - filled.keys(), _count_listed(family, filled)
            if not _count_listed(family, new) or _count_listed(family, undone) < known:
                continue
            if applied and _count_listed(family, applied) < known:
                applied = None
        renamed = len(shapes.keys() - undone.keys())
        if renamed > max(most, len(shapes.keys() - (applied or shapes).keys())):
            best, most = undone, renamed
    return best


@lru_cache(maxsize=64)
def _parts(family: Family, layout: str) -> list[str]:
    """How the names end that the layout cuts from a block's weight. A join misses a lone k or v."""
    cuts = (each for each in programs.parsed(family, layout).statements if len(each.right) > 1)
    endings = (_AFTER_BLOCK.search(name.text) for each in cuts for name in each.right)
    return [ending[1] for ending in endings if ending]


def _run(family: Family, layout: str, shapes: Shapes, *, reverse: bool = False) -> Shapes | None:
    with suppress(programs.MisfitError):
        shapes = always_there(family, layout, reverse=reverse) | shapes
        result = programs.run(family, layout, as_mosaics(shapes), _NOWHERE, reverse=reverse)
        return {name: mosaic.shape for name, mosaic in result.items()}
    return None


def always_there(family: Family, layout: str, *, reverse: bool = False) -> Shapes:
    """Stand-ins for the tensors that the layout's program names outright, and so cannot lack."""
    plain = [each for each in programs.parsed(family, layout).statements if not each.is_pattern]
    return {name.text: (1,) for each in plain for name in (each.right if reverse else each.left)}


def check_depth(family: Family, layout: str, shapes: Shapes) -> None:
    """A program may treat the last block apart, and a LoRA's last need not be the model's."""
    program = programs.parsed(family, layout)
    lines = {
        each.line
        for each in program.statements
        if any(span.start < 0 for spans in each.options.bounds.values() for span in spans)
    }
    if lines and not lines <= set(aoa.evaluate(program, as_mosaics(shapes)).idle_lines):
        raise RefusalError(f"{family.title}'s last block is unlike the others")


def _siblings(family: Family, layout: str, shapes: Shapes) -> Iterator[tuple[str, Shape]]:
    """The other parts of each fused weight that the LoRA has a part of."""
    for name, shape in shapes.items():
        module, _, parameter = name.rpartition(".")
        if (number := _NUMBER.search(module)) and shape:
            outline = _NUMBER.sub(_PROBE_NUMBER, module, count=1)
            for sibling, ratio in _splits(family, layout).get(outline, {}).items():
                own = _NUMBER.sub(number[0], sibling, count=1)
                yield f"{own}.{parameter}", (int(shape[0] * ratio), *shape[1:])


@lru_cache(maxsize=64)
def _splits(family: Family, layout: str) -> dict[str, dict[str, Fraction]]:
    """For each part that the layout cuts from a weight, how tall all parts are beside it."""
    splits = {}
    for pattern in (each for each in spelled_out(family.adapters.modules) if "$N" in each):
        probe = {f"{pattern.replace('$N', _PROBE_NUMBER)}.weight": (_PROBE_ROWS, _PROBE_ROWS)}
        parts = (_run(family, layout, probe) or {}).items()
        rows = {name.removesuffix(".weight"): shape[0] for name, shape in parts if shape != (1,)}
        if len(rows) > 1:
            splits |= {a: {b: Fraction(rows[b], rows[a]) for b in rows} for a in rows}
    return splits
