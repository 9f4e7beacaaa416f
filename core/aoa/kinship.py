"""What a program's text alone says about its concats: which rejoin the parts of one split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..geometry import Shape
from .operations import full_order, fused_shares
from .syntax import Form, Permute, Reshape, Statement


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


def rejoined_shares(statements: Sequence[Statement]) -> dict[int, list[Share]]:
    """The inputs of each concat, by its index, where all are parts of the same split."""
    shares: dict[str, Share | None] = {}
    rejoined = {}
    for index, statement in enumerate(statements):
        options = statement.options
        inputs = [
            _permuted(shares.get(name.text), [()] * name.transposed) for name in statement.left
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
            shares[name.text] = None if reshaped else _permuted(share, orders)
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
