"""A parsed program."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from ..dtypes import DType
from ..errors import RefusalError
from ..geometry import Shape
from .errors import AoaError, TokenError
from .lexer import span
from .patterns import Pattern

NOTHING = ""
"""The text of the name `_`."""


class Name(NamedTuple):
    """A key, or a pattern as it was written. `token` is its index among the line's words."""

    text: str
    token: int
    pattern: Pattern | None = None
    transposed: bool = False


class Permute(NamedTuple):
    order: tuple[int, ...]


class Reshape(NamedTuple):
    shape: Shape


class Cast(NamedTuple):
    dtype: DType
    source: DType | None


class LengthOf(NamedTuple):
    name: Name
    axis: int


class Interval(NamedTuple):
    """Indices from `start` up to `stop`. A negative end counts back from past the last index."""

    start: int
    stop: int | None


Step = Permute | Reshape | Cast
Size = int | LengthOf | None
"""An entry of `sizes`; None is `*`, the rest."""


@dataclass(slots=True)
class Options:
    """A statement's attributes. Statements that spell them alike share one, so it is read-only."""

    axis: int | None = None
    stack: bool = False
    sizes: tuple[Size, ...] = ()
    ratio: tuple[int, ...] = ()
    steps: tuple[Step, ...] = ()
    src_shape: Shape | None = None
    shape: Shape | None = None
    keep: bool = False
    fused: str = ""
    num_heads: int = 0
    num_key_value_groups: int = 0
    src_tp: int = 0
    dst_tp: int = 0
    bounds: dict[str, tuple[Interval, ...]] = field(default_factory=dict)


class Form(IntEnum):
    MOVE = auto()
    SPLIT = auto()
    JOIN = auto()
    REMOVE = auto()
    ADD = auto()


class Statement(NamedTuple):
    """`first` and `last` are its ends among the words of `text`, the whole line."""

    form: Form
    left: tuple[Name, ...]
    right: tuple[Name, ...]
    options: Options
    is_pattern: bool
    line: int
    text: str
    first: int
    last: int

    def locate(self, error: RefusalError) -> AoaError:
        return located(error, self.line, self.text, self.first, self.last)


@dataclass(frozen=True, slots=True)
class Program:
    text: str
    name: str
    statements: tuple[Statement, ...] = field(compare=False, repr=False)


def located(error: RefusalError, line: int, text: str, first: int, last: int) -> AoaError:
    """The error at its own token, or else at the words from `first` to `last`."""
    if isinstance(error, TokenError):
        first = last = error.token
    column, length = span(text, first, last)
    return AoaError(error.problem, line=line, column=column, length=length, remedy=error.remedy)
