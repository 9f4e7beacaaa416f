"""A plan's sources and outputs, linked so that pointing at one finds the others."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ....core.aoa import Slice, slices_of
from ....core.families import convert
from ....core.geometry import Piece
from ....core.plan.merging import MERGED
from ....core.plan.patches import Patch
from ....core.plan.plan import Plan

_LOSSES = ("Dropped", "Partly dropped")


@dataclass(frozen=True, slots=True)
class Focus:
    """What is hovered or selected. `origin` is the view that said so, and does not scroll to it."""

    sources: frozenset[str] = frozenset()
    outputs: frozenset[str] = frozenset()
    origin: object = None

    def holds(self, source: str | None, output: str | None) -> bool:
        return (source is None or source in self.sources) and (
            output is None or output in self.outputs
        )

    def meets(self, cluster: Cluster) -> bool:
        return not (
            self.sources.isdisjoint(cluster.sources) and self.outputs.isdisjoint(cluster.outputs)
        )


class Cluster(NamedTuple):
    """Tensors that exchange slices only with each other."""

    sources: tuple[str, ...]
    outputs: tuple[str, ...]


class SliceMap:
    """Made off the interface's thread. `rows` are the outputs' pieces, in the order of `clusters`,
    and `fates` what was dropped, added or passed. Their `ends` are each row's source and output.
    """

    def __init__(self, plan: Plan, order: Mapping[str, int]) -> None:
        self.plan = plan
        self.sources = plan.model.checkpoint.tensors
        self._sources_of = {name: mosaic.sources for name, mosaic in plan.tensors.items()}
        self._outputs_of: dict[str, list[str]] = {}
        for name, sources in self._sources_of.items():
            for source in sources:
                self._outputs_of.setdefault(source, []).append(name)
        self.clusters = self._clustered([*order, *(k for k in self.sources if k not in order)])
        self.rows: list[tuple[str, Piece]] = [
            (name, piece)
            for cluster in self.clusters
            for name in cluster.outputs
            for piece in plan.tensors[name].pieces
        ]
        self.ends = [(piece.source, name) for name, piece in self.rows]
        self.fates = self._fates()
        self.fate_ends = [(k, None) if fate in _LOSSES else (None, k) for fate, k in self.fates]
        self._outputs_by_line = self._traced_lines()
        self.program_inputs = self._program_inputs(order)
        self.patches: dict[str, list[Patch]] = {}
        for patch in (each for each in plan.patches if each.lora != MERGED):
            for source in patch.frame.sources:
                self.patches.setdefault(source, []).append(patch)

    def outputs_of(self, source: str) -> Collection[str]:
        return self._outputs_of.get(source, ())

    def slices(self, name: str, piece: Piece | None = None) -> list[Slice]:
        mosaic = self.plan.tensors[name]
        return slices_of(name, mosaic._replace(pieces=(piece,)) if piece else mosaic, self.sources)

    def stack_position(self, patch: Patch) -> int:
        """Among all of the recipe's LoRAs, on or off."""
        return [n for n, entry in enumerate(self.plan.recipe.loras) if entry.enabled][patch.lora]

    def around_sources(self, keys: Iterable[str], origin: object) -> Focus:
        sources = frozenset(keys)
        return Focus(sources, frozenset(n for k in sources for n in self.outputs_of(k)), origin)

    def around_outputs(self, names: Iterable[str], origin: object) -> Focus:
        outputs = frozenset(names)
        sources = frozenset(k for name in outputs for k in self._sources_of.get(name, ()))
        return Focus(sources, outputs, origin)

    def around_line(self, line: int, origin: object) -> Focus:
        return self.around_outputs(self._outputs_by_line.get(line, ()), origin)

    def still_links(self, focus: Focus) -> bool:
        """Whether a focus from an earlier mapping has outputs that come from its sources here."""
        if not focus.sources:
            return focus.outputs <= self._sources_of.keys()
        fed = self.around_sources(focus.sources, None).outputs
        return focus.outputs <= fed and bool(focus.outputs) == bool(fed)

    def lines_of(self, focus: Focus) -> set[int]:
        return {n for n, names in self._outputs_by_line.items() if names & focus.outputs}

    def first_cluster(self, focus: Focus) -> int | None:
        return next((n for n, cluster in enumerate(self.clusters) if focus.meets(cluster)), None)

    def _fates(self) -> list[tuple[str, str]]:
        remap = self.plan.remap
        fates = {
            "Dropped": self.plan.dropped,
            "Partly dropped": remap.partly_dropped if remap else (),
            "Added": remap.added if remap else (),
            "Passed through": remap.passed if remap else self._unchanged(),
        }
        return [(fate, key) for fate, keys in fates.items() for key in keys]

    def _program_inputs(self, order: Mapping[str, int]) -> list[str]:
        """The keys that a program starts from, which a change of layout has renamed."""
        layout = self.plan.recipe.layout
        return list(convert(self.plan.model, layout).tensors if layout else order)

    def _unchanged(self) -> tuple[str, ...]:
        return tuple(name for name, sources in self._sources_of.items() if sources == (name,))

    def _traced_lines(self) -> dict[int, set[str]]:
        by_line: dict[int, set[str]] = {}
        for name, lines in self.plan.remap.lines.items() if self.plan.remap else ():
            for line in lines:
                by_line.setdefault(line, set()).add(name)
        return by_line

    def _clustered(self, keys: list[str]) -> list[Cluster]:
        dropped = set(self.plan.dropped)
        placed: set[str] = set()
        clusters = []
        for key in keys:
            if key in placed or not (key in self._outputs_of or key in dropped):
                continue
            pending, outputs = [key], {}
            placed.add(key)
            for source in pending:
                for name in self.outputs_of(source):
                    if name not in outputs:
                        outputs[name] = None
                        fresh = [each for each in self._sources_of[name] if each not in placed]
                        placed.update(fresh)
                        pending += fresh
            # Sources follow the order in which the outputs use them, so that ribbons cross less.
            used = dict.fromkeys(each for name in outputs for each in self._sources_of[name])
            clusters.append(Cluster(tuple(used) or (key,), tuple(outputs)))
        clusters += [Cluster((), (name,)) for name, keys in self._sources_of.items() if not keys]
        return clusters
