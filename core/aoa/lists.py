"""Spreading a name that holds `*` into its keys."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..errors import RefusalError
from ..geometry import Shape
from . import operations as ops
from .errors import TokenError
from .expansion import Expander, Lists, list_key
from .limits import MAX_PARTS
from .patterns import STAR, Binding, Pattern
from .records import Records
from .syntax import Name, Permute
from .transform import Call, sliced_tensor

Numbers = Callable[[Name, Pattern], Sequence[str]]
Spread = tuple[list[str], list[Name]]
"""Keys, and the name that each came from."""


class Lister:
    """The lists of one statement. Names are searched once for all of its bindings."""

    def __init__(self, expander: Expander, records: Records, *, sources_first: bool) -> None:
        self._expander = expander
        self._records = records
        self._sources_first = sources_first
        self._found: dict[Pattern, Lists] = {}

    def existing(self, names: Sequence[Name], binding: Binding, *, required: bool) -> Spread:
        """With nothing to list, a required name stays as it is, to be reported as missing."""
        absent = (STAR,) if required else ()
        return self._spread(names, binding, lambda _, each: self._existing(each, binding) or absent)

    def destinations(self, names: Sequence[Name], binding: Binding) -> Spread:
        return self._spread(names, binding, lambda _, each: self._destinations(each, binding))

    def parts(self, call: Call, whole: str, *, reverse: bool) -> Spread:
        """The keys that `whole` is split into."""
        names = call.statement.left if reverse else call.statement.right

        def numbers(name: Name, pattern: Pattern) -> Sequence[str]:
            if reverse and (ends := self._records.recall(call.index, _topic(names, name), whole)):
                return _unfolded(ends)
            if listed := self._destinations(pattern, call.binding):
                return listed
            if len(names) == 1 and (count := _part_count(call, whole, reverse)):
                return _unfolded((0, count))
            raise TokenError(
                f"nothing tells which numbers * stands for in {name.text}",
                name.token,
                "List the names, use a range such as part[0:8], or give --like.",
            )

        return self._spread(names, call.binding, numbers)

    def note(self, call: Call) -> None:
        """Record what a concat listed, for its reverse."""
        names = call.statement.left
        for name in names:
            if name.pattern and name.pattern.is_list:
                ends = _folded(self._existing(name.pattern, call.binding))
                self._records.note(call.index, _topic(names, name), call.right[0], ends)

    def _spread(self, names: Sequence[Name], binding: Binding, numbers: Numbers) -> Spread:
        keys, owners = [], []
        for name in names:
            pattern = name.pattern
            if pattern is None:
                own = [name.text]
            elif pattern.is_list:
                own = [pattern.fill(binding | {STAR: each}) for each in numbers(name, pattern)]
                self._expander.names.spend(len(own))
            else:
                own = [pattern.fill(binding)]
            keys += own
            owners += [name] * len(own)
        return keys, owners

    def _existing(self, pattern: Pattern, binding: Binding) -> Sequence[str]:
        if pattern not in self._found:
            self._found[pattern] = self._expander.existing_lists(
                pattern, sources_first=self._sources_first
            )
        return self._found[pattern].get(list_key(pattern, binding), ())

    def _destinations(self, pattern: Pattern, binding: Binding) -> Sequence[str]:
        if pattern not in self._found:
            self._found[pattern] = self._expander.destination_lists(pattern)
        return self._found[pattern].get(list_key(pattern, binding), ())


def _part_count(call: Call, whole: str, reverse: bool) -> int:
    options = call.statement.options
    tensor = sliced_tensor(call.inputs[0])
    if not options.stack or tensor is None:
        return len(options.sizes or options.ratio)
    if reverse:
        for step in reversed(options.steps):
            if isinstance(step, Permute):
                tensor = ops.permute(whole, tensor, step.order, inverse=True)
    elif call.statement.left[0].transposed:
        tensor = ops.transpose(tensor)
    return tensor.shape[ops.checked_axis(options.axis or 0, whole, tensor)]


def _topic(names: Sequence[Name], name: Name) -> str:
    return f"numbers {names.index(name)}"


def _folded(numbers: Sequence[str]) -> Shape:
    """Ascending numbers as the start and stop of each unbroken run."""
    ends: list[int] = []
    for number in map(int, numbers):
        if ends and ends[-1] == number:
            ends[-1] += 1
        else:
            ends += (number, number + 1)
    return tuple(ends)


def _unfolded(ends: Shape) -> list[str]:
    runs = list(zip(ends[::2], ends[1::2], strict=False))
    if not 0 < (count := sum(max(0, stop - start) for start, stop in runs)) <= MAX_PARTS:
        raise RefusalError(f"* may stand for 1 to {MAX_PARTS:,} names, not {count:,}")
    return [str(number) for start, stop in runs for number in range(start, stop)]
