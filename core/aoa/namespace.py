"""The values that names hold while a program runs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import Protocol

from ..dtypes import DType
from ..geometry import Mosaic, Shape
from .errors import TokenError, nearest
from .limits import Budget
from .patterns import Pattern
from .syntax import Name

PARAMETER = ""
SLICED_STATE = (".w_0", ".moment1_0", ".moment2_0")
ACCUMULATORS = (".beta1_pow_acc_0", ".beta2_pow_acc_0")


class TensorLike(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class Value:
    """A parameter and its optimizer state, by suffix. With neither, it is a name from `_ -> b`.

    `position` is that of the source key it descends from, through each statement's first input.
    """

    __slots__ = ("kept", "line", "parents", "position", "read", "tensors")

    def __init__(
        self,
        tensors: dict[str, Mosaic],
        position: int,
        line: int = 0,
        parents: Iterable[Value] = (),
    ) -> None:
        self.tensors = tensors
        self.position = position
        self.line = line
        self.parents = parents
        self.read = self.kept = False


class NameIndex:
    """Finds names by their prefix, so that a line about one layer does not scan the model."""

    def __init__(self, names: Iterable[str], budget: Budget) -> None:
        self._sorted: list[str] = []
        self._recent = list(names)
        self._scanned = 0
        self._budget = budget
        self.add = self._recent.append

    def candidates(self, pattern: Pattern) -> list[str]:
        """Names that have the pattern's fixed text, a few of which may not match it."""
        self._scanned += len(self._recent)
        if self._scanned > 2 * len(self._sorted):
            self._sorted += self._recent
            self._sorted.sort()
            self._recent.clear()
            self._scanned = 0
        prefix, landmark = pattern.prefix, pattern.landmark
        start = bisect_left(self._sorted, prefix)
        names = self._sorted[start : bisect_left(self._sorted, prefix + "\U0010ffff", start)]
        names += self._recent
        self._budget.spend(len(names))
        return [name for name in names if landmark in name and name.startswith(prefix)]


def split_suffix(key: str, suffixes: tuple[str, ...]) -> tuple[str, str]:
    """A key's parameter name and its optimizer suffix."""
    if key.endswith(suffixes) and (dot := key.rindex(".")):
        return key[:dot], key[dot:]
    return key, PARAMETER


def source_values(sources: Mapping[str, TensorLike], suffixes: tuple[str, ...]) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for position, (key, tensor) in enumerate(sources.items()):
        if not isinstance(tensor, Mosaic):
            tensor = Mosaic.whole(key, tuple(tensor.shape), tensor.dtype)
        name, suffix = split_suffix(key, suffixes) if key.endswith(suffixes) else (key, PARAMETER)
        if name in values:
            values[name].tensors[suffix] = tensor
        else:
            values[name] = Value({suffix: tensor}, position)
    return values


def missing(key: str, name: Name, values: Mapping[str, Value]) -> TokenError:
    closest = nearest(key, values)
    remedy = f"The nearest key is {closest}." if closest else ""
    return TokenError(f"there is no tensor named {key}", name.token, remedy)
