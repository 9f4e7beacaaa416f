"""The formulas in family files: arithmetic and comparisons over a model's shapes."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Protocol

from ..geometry import Shape
from .patterns import within

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
    ast.Not: operator.not_,
}
_FUNCTIONS = ("has", "size", "axes", "count", "numbers", "under")
_SYNTAX = (
    *_OPERATORS,
    *(ast.Constant, ast.List, ast.Call, ast.Name, ast.Load, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.And, ast.Or),
)


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


class NoAnswerError(Exception):
    """The formula asks about a tensor or an axis that this model does not have."""


@lru_cache(maxsize=512)
def parse(formula: str) -> ast.expr:
    """Raises ValueError for anything but the few forms that `Shapes.value` computes."""
    try:
        tree = ast.parse(f"({formula})", mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"the formula {formula!r} has a mistake: {error.msg}") from error
    for node in ast.walk(tree):
        unknown_name = isinstance(node, ast.Name) and node.id not in _FUNCTIONS
        unknown_call = isinstance(node, ast.Call) and not isinstance(node.func, ast.Name)
        chained = isinstance(node, ast.Compare) and len(node.ops) > 1
        if unknown_name or unknown_call or chained or not isinstance(node, _SYNTAX):
            raise ValueError(
                f"the formula {formula!r} may use only arithmetic, single comparisons "
                f"and {', '.join(_FUNCTIONS)}"
            )
    return tree


class Shapes:
    """Answers formulas about the tensors whose names start with `prefix`."""

    def __init__(self, tensors: Mapping[str, Shaped], prefix: str = "") -> None:
        self._tensors = tensors
        self._prefix = prefix

    def has(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def size(self, name: str, axis: int) -> int:
        return self._tensors[self._prefix + name].shape[axis]

    def axes(self, name: str) -> int:
        return len(self._tensors[self._prefix + name].shape)

    def numbers(self, pattern: str) -> list[int]:
        """The values of `$N` for which the module exists."""
        matches = map(within((self._prefix + pattern,)).match, self._tensors)
        return sorted({int(match[1]) for match in matches if match})

    def count(self, pattern: str) -> int:
        return len(self.numbers(pattern))

    def under(self, pattern: str) -> bool:
        """Whether the prefix starts with this module."""
        return bool(within((pattern,)).match(self._prefix))

    def value(self, formula: str) -> Any:
        try:
            return self._value(parse(formula))
        except (LookupError, ArithmeticError, TypeError) as error:
            raise NoAnswerError(formula) from error

    def hold(self, formula: str) -> bool:
        try:
            return not formula or bool(self.value(formula))
        except NoAnswerError:
            return False

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.List(items):
                return [self._value(item) for item in items]
            case ast.Call(ast.Name(function), arguments):
                return getattr(self, function)(*map(self._value, arguments))
            case ast.BinOp(left, sign, right):
                operands = self._value(left), self._value(right)
                if not all(isinstance(each, int | float) for each in operands):
                    raise TypeError("only numbers, as text times a size would fill the memory")
                return _OPERATORS[type(sign)](*operands)
            case ast.Compare(left, [sign], [right]):
                return _OPERATORS[type(sign)](self._value(left), self._value(right))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._value(operand))
            case ast.BoolOp(word, operands):
                return (all if isinstance(word, ast.And) else any)(map(self._value, operands))
            case ast.IfExp(condition, then, otherwise):
                return self._value(then if self._value(condition) else otherwise)
            case _:
                raise TypeError("a function's name is not a value")
