"""Finding what a statement's placeholders stand for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from math import prod

from ..errors import RefusalError
from .arithmetic import Expression, unbounded
from .errors import TokenError
from .limits import MAX_COMBINATIONS, MAX_COMPARISONS, MAX_NAMES, Budget
from .namespace import NameIndex, Value
from .patterns import PADDLE_FIELDS, STAR, Binding, Pattern, spelling
from .syntax import Interval, LengthOf, Name, Statement

Bounds = Mapping[str, tuple[Interval, ...]]
Lists = dict[tuple[str, ...], list[str]]
"""The numbers that `*` stands for, by the text of the name's other fields."""


def follows_paddle(statement: Statement) -> bool:
    """Whether it holds only Paddle's macros, which match source keys and run one by one."""
    return not (statement.options.bounds or statement.options.stack) and all(
        PADDLE_FIELDS.issuperset(name.pattern.fields)
        for name in statement.left + statement.right
        if name.pattern
    )


class Expander:
    def __init__(self, values: Mapping[str, Value], destinations: Collection[str] | None) -> None:
        comparisons = Budget(MAX_COMPARISONS, "comparisons of names with patterns")
        self.index = NameIndex(values, comparisons)
        self.names = Budget(MAX_NAMES + 16 * len(values), "names")
        self._destinations = None if destinations is None else NameIndex(destinations, comparisons)
        self._values = values
        self._source_names = frozenset(values)
        self._combinations = Budget(MAX_COMBINATIONS, "combinations of indices")

    def bindings(
        self,
        statement: Statement,
        reads: Sequence[Name],
        writes: Sequence[Name],
        *,
        sources_first: bool,
        unique: bool,
    ) -> list[Binding]:
        """One binding for each time the statement runs. `reads` is empty for `_ -> name`."""
        bounds = statement.options.bounds
        lengths = [size.name for size in statement.options.sizes if isinstance(size, LengthOf)]
        names = [name for name in (*reads, *writes, *lengths) if name.pattern]
        patterns = [name.pattern for name in names if name.pattern]
        variables = dict.fromkeys(each for pattern in patterns for each in pattern.variables)
        if stray := bounds.keys() - variables:
            raise RefusalError(f"{min(stray)} is bounded, but no name holds ${min(stray)}")
        leaders = [name.pattern for name in reads or writes if name.pattern]
        leader = max(leaders, key=lambda pattern: len(pattern.variables), default=None)
        if not reads and bounds.keys() == variables.keys():
            leader = None
        found: list[Binding] = [{}]
        if leader and leader.variables:
            if leader.is_list and sources_first:
                return []  # Paddle fills placeholders first, taking * for a character of the key.
            found = self._matches(leader, bounds, sources_first, unique, is_read=bool(reads))
        for variable in variables:
            if not leader or variable not in leader.variables:
                found = self._repeated(found, variable, bounds, names)
        self.names.spend(len(found) * max(len(reads), len(writes)))
        for field, expression in {k: v for p in patterns for k, v in p.expressions.items()}.items():
            for binding in found:
                binding[field] = _index(expression, binding)
        return found

    def _matches(
        self, pattern: Pattern, bounds: Bounds, sources_first: bool, unique: bool, *, is_read: bool
    ) -> list[Binding]:
        index = self.index if is_read or self._destinations is None else self._destinations
        matches = _matching(pattern, index)
        if pattern.expressions:
            matches = list(self._solved(pattern, matches, bounds, unique))
        for variable in bounds.keys() & pattern.variables:
            last = max((int(binding[variable]) for _, binding in matches), default=0)
            allowed = _ranges(bounds[variable], last)
            matches = [
                match for match in matches if any(int(match[1][variable]) in r for r in allowed)
            ]
        if not is_read:
            found = [binding for _, binding in matches]
        elif pattern.is_list:
            found = [
                each
                for group in _grouped(pattern, matches).values()
                for each in self._eligible(group, sources_first)[:1]
            ]
        else:
            found = self._eligible(matches, sources_first)
        if sources_first:
            found.sort(key=lambda binding: [int(binding[each]) for each in pattern.variables])
        return found

    def _eligible(self, matches: list[tuple[str, Binding]], sources_first: bool) -> list[Binding]:
        if sources_first and (found := [b for name, b in matches if name in self._source_names]):
            return found
        values = self._values
        live = [binding for name, binding in matches if not values[name].read]
        return [binding for _, binding in matches] if sources_first and not live else live

    def _solved(
        self, pattern: Pattern, matches: list[tuple[str, Binding]], bounds: Bounds, unique: bool
    ) -> Iterator[tuple[str, Binding]]:
        """The matches, with values for the placeholders that appear only inside arithmetic."""
        hidden = [variable for variable in pattern.variables if variable not in pattern.fields]
        choices = {each: ranges for each in hidden if (ranges := _finite(bounds.get(each)))}
        numeric = [field for field in pattern.fields if field[0] != "*"]
        count = prod(sum(map(len, ranges)) for ranges in choices.values())
        solutions: dict[tuple[str, ...], list[Binding]] = {}
        for name, binding in matches:
            key = tuple(binding[field] for field in numeric)
            if key not in solutions:
                self._combinations.spend(count)
                known = dict(zip(numeric, key, strict=True))
                guesses = (
                    known | dict(zip(choices, digits, strict=True))
                    for digits in product(*map(_digits, choices.values()))
                )
                solutions[key] = [guess for guess in guesses if _complete(guess, pattern)]
                if unique and len(solutions[key]) > 1:
                    raise RefusalError(
                        f"{name} fits several values of {' and '.join(hidden)}",
                        remedy="Narrow their bounds.",
                    )
            self._combinations.spend(len(solutions[key][1:]))
            yield from ((name, binding | solution) for solution in solutions[key])

    def _repeated(
        self, found: list[Binding], variable: str, bounds: Bounds, names: list[Name]
    ) -> list[Binding]:
        """Each binding once for every value of a placeholder that no match supplies."""
        ranges = _finite(bounds.get(variable))
        if not ranges:
            holder = next(n for n in names if n.pattern and variable in n.pattern.variables)
            raise TokenError(
                f"{spelling(variable)} has no value: the name that is matched does not hold it",
                holder.token,
                "Use the same placeholders on both sides.",
            )
        self._combinations.spend(len(found) * sum(map(len, ranges)))
        return [binding | {variable: digits} for binding in found for digits in _digits(ranges)]

    def existing_lists(self, pattern: Pattern, *, sources_first: bool) -> Lists:
        groups = _grouped(pattern, _matching(pattern, self.index))
        return {
            key: _numbers(self._eligible(group, sources_first)) for key, group in groups.items()
        }

    def destination_lists(self, pattern: Pattern) -> Lists:
        if self._destinations is None:
            return {}
        groups = _grouped(pattern, _matching(pattern, self._destinations))
        return {key: _numbers([binding for _, binding in group]) for key, group in groups.items()}


def list_key(pattern: Pattern, binding: Binding) -> tuple[str, ...]:
    return tuple([binding[field] for field in pattern.fields if field != STAR])


def _matching(pattern: Pattern, index: NameIndex) -> list[tuple[str, Binding]]:
    names = index.candidates(pattern)
    if not names:
        return []
    fields = pattern.fields
    matches = filter(None, map(pattern.regex.fullmatch, names))
    return [(match.string, dict(zip(fields, match.groups()))) for match in matches]  # noqa: B905


def _grouped(
    pattern: Pattern, matches: list[tuple[str, Binding]]
) -> dict[tuple[str, ...], list[tuple[str, Binding]]]:
    groups: dict[tuple[str, ...], list[tuple[str, Binding]]] = {}
    for match in matches:
        groups.setdefault(list_key(pattern, match[1]), []).append(match)
    return groups


def _numbers(bindings: list[Binding]) -> list[str]:
    return sorted((binding[STAR] for binding in bindings), key=int)


def _complete(guess: Binding, pattern: Pattern) -> bool:
    """Solve for the placeholders still unknown, and tell whether all the arithmetic holds."""
    for field, expression in pattern.expressions.items():
        unknown = [variable for variable in expression.variables if variable not in guess]
        if len(unknown) > 1:
            raise unbounded(unknown[-1], expression)
        if unknown:
            index = expression.solve(unknown[0], guess, int(guess[field]))
            if index is None:
                return False
            guess[unknown[0]] = str(index)
        if str(expression(guess)) != guess[field]:
            return False
    return True


def _index(expression: Expression, binding: Binding) -> str:
    value = expression(binding)
    if not 0 <= value < 10**18:
        where = " and ".join(f"{each} is {binding[each]}" for each in expression.variables)
        raise RefusalError(f"${{{expression.text}}} is {value}, which is no index, where {where}")
    return str(value)


def _ranges(intervals: Sequence[Interval], last: int) -> list[range]:
    return [
        range(
            last if start < 0 else start, last + 1 if stop is None else last if stop < 0 else stop
        )
        for start, stop in intervals
    ]


def _finite(intervals: Sequence[Interval] | None) -> list[range] | None:
    """The ranges of a bound that does not depend on the last index."""
    if intervals and all(
        start >= 0 and stop is not None and stop >= 0 for start, stop in intervals
    ):
        return _ranges(intervals, 0)
    return None


def _digits(ranges: list[range]) -> list[str]:
    return [str(index) for index in sorted(set().union(*ranges))]
