"""A model's keys as a tree that is built only as far as it is opened."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ....core.storage import Stored
from ....core.storage.tensors import storage_label, storage_size

_NUMBER = re.compile(r"\d+")
_BRANCH = re.compile(r"(?:[^.]*\.)*?\d+\.|[^.]*\.")
_LISTED_FLAT = 32
_SMALLEST_BRANCH = 3


@dataclass(eq=False)
class Node:
    """A tensor, whose `path` is its key, or a branch, whose `path` starts all of its `keys`."""

    path: str
    keys: Sequence[str] = field(repr=False)
    parent: Node | None = field(default=None, repr=False)
    row: int = 0
    is_tensor: bool = False

    @property
    def title(self) -> str:
        name = self.path[len(self.parent.path) :] if self.parent else self.path
        return name if self.is_tensor else name[:-1]

    @cached_property
    def entries(self) -> Sequence[str | tuple[str, list[str]]]:
        """Keys, and branches with their keys."""
        if len(self.keys) <= _LISTED_FLAT:
            return self.keys
        branches: dict[str, list[str]] = {}
        start = len(self.path)
        for key in self.keys:
            found = _BRANCH.match(key, start)
            branches.setdefault(key[: found.end()] if found else key, []).append(key)
        return [
            entry
            for path, keys in branches.items()
            for entry in ([(path, keys)] if len(keys) >= _SMALLEST_BRANCH else keys)
        ]

    @cached_property
    def _children(self) -> dict[int, Node]:
        return {}

    def child(self, row: int) -> Node:
        if row not in self._children:
            entry = self.entries[row]
            is_tensor = isinstance(entry, str)
            path, keys = (entry, [entry]) if isinstance(entry, str) else entry
            self._children[row] = Node(path, keys, self, row, is_tensor)
        return self._children[row]

    def child_holding(self, key: str) -> Node | None:
        for row, entry in enumerate(self.entries):
            if entry == key or (not isinstance(entry, str) and key in entry[1]):
                return self.child(row)
        return None


class KeyIndex:
    """Keys are in natural order, so that block 10 follows block 9."""

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self.tensors = tensors
        self.keys = sorted(tensors, key=lambda key: _NUMBER.sub(lambda n: n[0].zfill(12), key))
        self.order = {key: position for position, key in enumerate(self.keys)}
        self._lowered = [key.lower() for key in self.keys]
        self._sizes = {key: storage_size(tensor) for key, tensor in tensors.items()}
        by_type: Counter[str] = Counter()
        for key, tensor in tensors.items():
            by_type[storage_label(tensor)] += self._sizes[key]
        self.size = by_type.total()
        self.dtypes = [label for label, _ in by_type.most_common()]
        self.root = Node("", self.keys)
        self.root.entries  # noqa: B018 (worked out here, off the interface's thread)

    def size_of(self, node: Node) -> int:
        return sum(map(self._sizes.__getitem__, node.keys))

    def filtered(self, text: str) -> Node:
        """The tree, or a flat list of the keys that contain every word of `text`."""
        words = text.lower().split()
        if not words:
            return self.root
        found: Sequence[int] = range(len(self.keys))
        for word in words:
            found = [position for position in found if word in self._lowered[position]]
        flat = Node("", [self.keys[position] for position in found])
        vars(flat)["entries"] = flat.keys
        return flat
