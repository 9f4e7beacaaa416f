"""Reading the attributes that follow a statement's names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from ..dtypes import DType
from ..errors import RefusalError
from .errors import TokenError, nearest
from .lexer import ATTRIBUTES, FUSED_FLAGS, QUOTES
from .limits import MAX_AXES, MAX_PARTS
from .patterns import Pattern
from .syntax import Cast, Interval, LengthOf, Name, Options, Permute, Reshape, Size

CAST_TYPES = (DType.F32, DType.F16, DType.BF16)
_TYPE_NAMES = {name: dtype for dtype in CAST_TYPES for name in (dtype.torch_name, dtype.label)}
_REPEATABLE = ("permute", "reshape", "dtype")
_COUNTS = ("num_heads", "num_key_value_groups", "src_tp", "dst_tp")

Attribute = tuple[str, str, int]
"""A name, its value as written (empty for a flag) and the name's token."""


@lru_cache(maxsize=1024)
def read_options(attributes: tuple[Attribute, ...]) -> Options:
    options = Options()
    given: dict[str, str] = {}
    for name, spelled, token in attributes:
        if name in given and name not in _REPEATABLE:
            raise TokenError(f"{name} is given twice", token)
        if name not in ATTRIBUTES and name not in FUSED_FLAGS and not name.isupper():
            remedy = f"Did you mean {nearest(name, ATTRIBUTES)}?"
            raise TokenError(f"there is no attribute {name}", token, remedy)
        given[name] = (spelled[1:-1] if spelled and spelled[0] in QUOTES else spelled).strip()
        try:
            _set(options, name, given[name], token + 2)
        except RefusalError as error:
            place = token + 2 if spelled else token
            raise TokenError(f"{name}: {error.problem}", place, error.remedy) from None
    if "src_dtype" in given:
        _set_source_type(options, _dtype(given["src_dtype"]))
    _check_together(options, given)
    if options.fused and options.axis is None:
        options.axis = 1
    return options


def _set(options: Options, name: str, value: str, token: int) -> None:
    match name:
        case "axis" | "stack":
            options.axis, options.stack = integer(value, -MAX_AXES), name == "stack"
        case "sizes":
            options.sizes = tuple(_size(entry, token) for entry in _entries(value))
            if not options.sizes or options.sizes.count(None) > 1:
                raise RefusalError("expected one length for each part, with at most one *")
        case "ratio":
            options.ratio = tuple(integer(entry, 1) for entry in _entries(value) or [""])
        case "permute":
            options.steps += (Permute(_axes(value, -MAX_AXES)),)
        case "reshape":
            options.steps += (Reshape(_axes(value, -1)),)
        case "src_shape":
            options.src_shape = _axes(value, -1)
        case "shape":
            options.shape = _axes(value, 0)
        case "dtype" | "dst_dtype":
            options.steps += (Cast(_dtype(value), None),)
        case "src_dtype":
            _dtype(value)
        case "keep":
            if value.lower() not in ("true", "false"):
                raise RefusalError(f"expected true or false, not {value!r}")
            options.keep = value.lower() == "true"
        case _ if name in _COUNTS:
            setattr(options, name, integer(value, 1, MAX_PARTS))
        case _ if name in FUSED_FLAGS:
            if value or options.fused:
                raise RefusalError("a statement takes one fused flag, without a value")
            options.fused = name
        case _:
            options.bounds[name] = tuple(_interval(part.strip()) for part in value.split(","))


def _set_source_type(options: Options, source: DType) -> None:
    for index, step in enumerate(options.steps):
        if isinstance(step, Cast):
            checked = Cast(step.dtype, source)
            options.steps = (*options.steps[:index], checked, *options.steps[index + 1 :])
            return
    raise RefusalError("src_dtype needs dst_dtype")


def _check_together(options: Options, given: dict[str, str]) -> None:
    exclusive = [("sizes", "ratio"), ("stack", "axis"), ("stack", "sizes"), ("stack", "ratio")]
    for first, second in (*exclusive, ("stack", options.fused)):
        if first in given and second in given:
            raise RefusalError(f"{first} and {second} cannot be combined")
    heads, groups = options.num_heads, options.num_key_value_groups
    if options.fused.startswith("fused_qkv"):
        if not heads or not groups:
            raise RefusalError(f"{options.fused} needs num_heads and num_key_value_groups")
        if heads % groups:
            raise RefusalError(f"num_key_value_groups={groups} does not divide num_heads={heads}")
    elif not options.fused and (stray := [name for name in _COUNTS if name in given]):
        raise RefusalError(f"{stray[0]} belongs to a fused form, such as fused_qkv_old")
    if options.src_shape is not None and "reshape" not in given:
        raise RefusalError("src_shape is the shape before a reshape, and there is none")


def integer(text: str, least: int, most: int = 10**15) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise RefusalError(f"expected an integer, not {text[:40]!r}")
    if not least <= int(text) <= most:
        limit = f"at least {least}" if int(text) < least else f"at most {most:,}"
        raise RefusalError(f"{text} should be {limit}")
    return int(text)


def _entries(text: str) -> Sequence[str]:
    if text[:1] + text[-1:] not in ("[]", "()"):
        raise RefusalError(f'expected a quoted list such as "[2,1]", not {text[:40]!r}')
    inner = text[1:-1].strip().removesuffix(",")
    return [entry.strip() for entry in inner.split(",")] if inner else []


def _axes(text: str, least: int) -> tuple[int, ...]:
    entries = _entries(text)
    if len(entries) > MAX_AXES:
        raise RefusalError(f"a tensor may have {MAX_AXES} axes, not {len(entries)}")
    return tuple(integer(entry, least) for entry in entries)


def _size(entry: str, token: int) -> Size:
    if entry == "*":
        return None
    name, colon, axis = entry.rpartition(":")
    if not colon:
        return integer(entry, 0)
    name = name.strip().strip(QUOTES)
    pattern = Pattern(name)
    if pattern.is_list:
        raise RefusalError(f"{name} is a list, which has no length to take")
    return LengthOf(Name(name, token, pattern), integer(axis.strip(), -MAX_AXES))


def _dtype(text: str) -> DType:
    if text.lower() not in _TYPE_NAMES:
        raise RefusalError(f"expected float32, float16 or bfloat16, not {text[:40]!r}")
    return _TYPE_NAMES[text.lower()]


def _interval(text: str) -> Interval:
    def end(part: str) -> int:
        return -1 if part.strip() == "last" else integer(part.strip(), 0)

    start, colon, stop = text.partition(":")
    if not colon:
        return Interval(-1, None) if end(start) < 0 else Interval(end(start), end(start) + 1)
    return Interval(end(start or "0"), end(stop) if stop else None)
