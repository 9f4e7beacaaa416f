"""Integer expressions over placeholders, as in `${3*I+J+1}`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping

from ..errors import RefusalError

_MAX_LENGTH = 200
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
Numbers = Mapping[str, str]
"""The digits that each placeholder stands for."""


class Expression:
    def __init__(self, text: str) -> None:
        self.text = text
        self.variables: list[str] = []
        try:
            if len(text) > _MAX_LENGTH:
                raise SyntaxError
            self._compute = self._compile(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError):
            raise RefusalError(
                f"cannot read the arithmetic ${{{text[:_MAX_LENGTH]}}}",
                remedy="Use upper-case placeholders, integers, brackets and + - * // %.",
            ) from None

    def _compile(self, node: ast.expr) -> Callable[[Numbers], int]:
        match node:
            case ast.Constant(int(value)):
                return lambda _: value
            case ast.Name(name) if name.isupper():
                if name not in self.variables:
                    self.variables.append(name)
                return lambda numbers: int(numbers[name])
            case ast.UnaryOp(ast.USub(), operand):
                negated = self._compile(operand)
                return lambda numbers: -negated(numbers)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                apply = _OPERATORS[type(sign)]
                first, second = self._compile(left), self._compile(right)
                return lambda numbers: apply(first(numbers), second(numbers))
        raise SyntaxError

    def __call__(self, numbers: Numbers) -> int:
        try:
            return self._compute(numbers)
        except ZeroDivisionError:
            raise RefusalError(f"${{{self.text}}} divides by zero") from None

    def solve(self, variable: str, known: Numbers, value: int) -> int | None:
        """The index at which a linear expression has this value, if there is one."""
        if "//" not in self.text and "%" not in self.text:
            base, one, two = (self({**known, variable: guess}) for guess in "012")
            if one - base == two - one != 0:
                index, remainder = divmod(value - base, one - base)
                return None if remainder or index < 0 else index
        raise unbounded(variable, self)


def unbounded(variable: str, expression: Expression) -> RefusalError:
    return RefusalError(
        f"${{{expression.text}}} does not tell what {variable} is",
        remedy=f'Bound it, as in {variable}="0:4".',
    )
