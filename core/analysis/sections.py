"""Arranging tensors as grids of block × layer."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..families import Component, Model
from ..plan.blocks import Site, blocks_of

# One block of a U-Net holds up to ten transformers, which read better as rows than as columns.
_INNER_BLOCK = re.compile(r"\d+\.transformer_blocks\.(\d+)\.")


@dataclass(frozen=True, eq=False)
class Section:
    """One component's blocks, or the layers outside them as a single row.

    `cells[row, column]` is an index into the keys that were arranged, or -1 where there is none.
    `bands` gives each row's selector for block weights.
    """

    title: str
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    cells: np.ndarray
    bands: tuple[str, ...]


def arrange(model: Model, keys: Sequence[str]) -> tuple[Section, ...]:
    """Every key gets a cell of its own. Blocks without one stay as empty rows of the main model."""
    blocks = blocks_of(model)
    shared = Counter((blocks.sites[key].component, blocks.sites[key].name) for key in keys)
    grids: dict[tuple[Component, bool], dict[tuple[str, str], int]] = defaultdict(dict)
    bands: dict[tuple[Component, str], str] = {}
    for index, key in enumerate(keys):
        site = blocks.sites[key]
        row, column = _place(site)
        if shared[site.component, site.name] > 1:
            column += f" · {key.removesuffix('.weight').rpartition('.')[2]}"
        grid = grids[site.component, site.block is None]
        grid[row, key if (row, column) in grid else column] = index
        bands[site.component, row] = site.band if site.block else site.band.partition(".")[0]

    rank = {name: at for at, name in enumerate(blocks.names)}
    sections = []
    for component, outside in sorted(grids, key=lambda g: (model.components.index(g[0]), g[1])):
        grid = grids[component, outside]
        own = {row: bands[component, row] for row, _ in grid}
        if component is model.components[0] and not outside:
            used = set(own.values())
            own |= {name: name for name in blocks.names if name not in used}
        rows = _positions(sorted(own, key=lambda row: (rank.get(own[row], 0), _natural(row))))
        places = sorted(grid, key=lambda place: (rows[place[0]], _natural(place[1])))
        columns = _positions([column for _, column in places])
        cells = np.full((len(rows), len(columns)), -1)
        for (row, column), index in grid.items():
            cells[rows[row], columns[column]] = index
        title = f"{component.title}, outside its blocks" if outside else component.title
        sections.append(
            Section(title, (*rows,), (*columns,), cells, (*map(own.__getitem__, rows),))
        )
    return tuple(sections)


def _place(site: Site) -> tuple[str, str]:
    layer = site.name.removesuffix(".weight")
    if site.block is None:
        return "outside", layer
    layer = layer.removeprefix(f"{site.block}.")
    if inner := _INNER_BLOCK.match(layer):
        return f"{site.block} · {inner[1]}", layer[inner.end() :]
    return site.block, layer


def _positions(names: Sequence[str]) -> dict[str, int]:
    return {name: at for at, name in enumerate(dict.fromkeys(names))}


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
