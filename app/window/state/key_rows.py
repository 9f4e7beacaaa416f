"""What each row of the key tree says."""

from __future__ import annotations

from typing import NamedTuple

from ....core.plan.recipe import Recipe
from ....core.storage.tensors import storage_label
from ....core.units import counted, format_size
from .inputs import Inputs, OpenLora
from .keys import Node
from .outputs import is_kept_wide
from .slices import SliceMap
from .wording import shape_text


class KeyRow(NamedTuple):
    """`cells` are name, shape, type, size and LoRAs. `loras` are positions in the stack."""

    cells: tuple[str, ...]
    loras: tuple[int, ...]
    is_kept_wide: bool


class KeyRows:
    def __init__(self, recipe: Recipe, inputs: Inputs, slices: SliceMap | None) -> None:
        assert inputs.model
        self._recipe, self._slices, self._index = recipe, slices, inputs.model.keys
        self._rows: dict[Node, KeyRow] = {}
        self._matches = {
            position: lora.match
            for position, entry in enumerate(recipe.loras)
            if entry.enabled
            if isinstance(lora := inputs.loras.get(entry.path), OpenLora) and lora.match
        }

    def describe(self, node: Node) -> KeyRow:
        if node not in self._rows:
            self._rows[node] = self._describe(node)
        return self._rows[node]

    def _describe(self, node: Node) -> KeyRow:
        loras = tuple(n for n, m in self._matches.items() if not m.touched.isdisjoint(node.keys))
        is_wide = all(is_kept_wide(key, self._recipe, self._slices) for key in node.keys)
        shape, dtype = counted(len(node.keys), "tensor"), ""
        if node.is_tensor:
            tensor = self._index.tensors[node.path]
            shape, dtype = shape_text(tensor.shape), storage_label(tensor)
        if is_wide:
            dtype = f"{dtype}, kept wide" if dtype else "kept wide"
        names = ", ".join(self._matches[position].adapter.name for position in loras)
        size = format_size(self._index.size_of(node))
        return KeyRow((node.title, shape, dtype, size, names), loras, is_wide)
