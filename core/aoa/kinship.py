"""What a program's text alone says about its concats: which rejoin the parts of one split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..geometry import Shape
from .operations import full_order, fused_shares
from .syntax import Form, Name, Options, Permute, Reshape, Statement

_REMEMBERED = 64


class Share(NamedTuple):
    """A part of statement `split`, `weight` units long on `axis`, since permuted by `orders`."""

    split: int
    axis: int
    orders: tuple[Shape, ...]
    weight: int

    def current_axis(self, rank: int) -> int | None:
        axis = self.axis % rank
        for order in self.orders:
            if axis not in full_order(order, rank):
                return None
            axis = full_order(order, rank).index(axis)
        return axis


class _Shares:
    """The share that each name surely holds. One that a statement may overwrite is forgotten."""

    def __init__(self) -> None:
        self._keys: dict[str, Share] = {}
        self._patterns: dict[str, tuple[Name, Options, Share]] = {}

    def get(self, name: Name, options: Options) -> Share | None:
        if name.pattern is None:
            return self._keys.get(name.text)
        held = self._patterns.get(name.text)
        return held[2] if held and held[1].bounds in ({}, options.bounds) else None

    def assign(self, name: Name, options: Options, share: Share | None) -> None:
        if self._patterns:
            recent = list(self._patterns.items())[-_REMEMBERED:]
            self._patterns = {text: held for text, held in recent if _differ(name, held[0])}
        if name.pattern:
            keys, matches = list(self._keys.items())[-_REMEMBERED:], name.pattern.regex.fullmatch
            self._keys = {key: held for key, held in keys if not matches(key)}
            if share:
                self._patterns[name.text] = name, options, share
        elif share:
            self._keys[name.text] = share
        else:
            self._keys.pop(name.text, None)


def _differ(first: Name, second: Name) -> bool:
    """Whether no key can be both, going by the fixed text between placeholders."""
    one, other = (
        name.pattern.literals if name.pattern else [name.text] for name in (first, second)
    )
    if first.pattern and second.pattern:
        # Text that follows the same fixed text and digits is at the same place in both.
        fields = zip(first.pattern.slots, second.pattern.slots, strict=False)
        for index, pair in enumerate(fields):
            if one[index] != other[index] or any(field.startswith("**") for field in pair):
                break
            if not all(
                text[:1] and not text[0].isdigit() for text in (one[index + 1], other[index + 1])
            ):
                break
            if _diverge(one[index + 1], other[index + 1]):
                return True
    return _diverge(one[0], other[0]) or _diverge(one[-1][::-1], other[-1][::-1])


def _diverge(one: str, other: str) -> bool:
    return not (one.startswith(other) or other.startswith(one))


def rejoined_shares(statements: Sequence[Statement]) -> dict[int, list[Share]]:
    """The inputs of each concat, by its index, where all are parts of the same split."""
    shares = _Shares()
    rejoined = {}
    for index, statement in enumerate(statements):
        options = statement.options
        inputs = [
            _permuted(shares.get(name, options), [()] * name.transposed) for name in statement.left
        ]
        outputs: list[Share | None] = [None] * len(statement.right)
        if statement.form is Form.MOVE:
            outputs = inputs
        elif statement.form is Form.SPLIT and (weights := _weights(statement)):
            outputs = [Share(index, options.axis or 0, (), weight) for weight in weights]
        elif statement.form is Form.JOIN and not options.stack:
            known = [share for share in inputs if share]
            if len(known) == len(inputs) > 1 and len({share[:3] for share in known}) == 1:
                rejoined[index] = known
                if not known[0].orders and known[0].axis == options.axis:
                    outputs = [known[0]._replace(weight=sum(share.weight for share in known))]
        orders = [step.order for step in options.steps if isinstance(step, Permute)]
        reshaped = any(isinstance(step, Reshape) for step in options.steps)
        for name, share in zip(statement.right, outputs, strict=False):
            shares.assign(name, options, None if reshaped else _permuted(share, orders))
    return rejoined


def rejoined_ratio(shares: list[Share], axis: int, rank: int) -> list[int]:
    """Parts of one split differ on its axis alone."""
    along = shares[0].current_axis(rank) == axis
    return [share.weight if along else 1 for share in shares]


def _weights(statement: Statement) -> Sequence[int]:
    options = statement.options
    if options.stack or any(name.pattern and name.pattern.is_list for name in statement.right):
        return ()
    if options.sizes:
        plain = [size for size in options.sizes if isinstance(size, int) and size]
        return plain if len(plain) == len(options.sizes) else ()
    return options.ratio or (fused_shares(options) if options.fused else [1] * len(statement.right))


def _permuted(share: Share | None, orders: Sequence[Shape]) -> Share | None:
    if share is None or not orders:
        return share
    return share._replace(orders=(*share.orders, *orders)) if len(share.orders) < 16 else None
