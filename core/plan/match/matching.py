"""Fitting each layer to its place, and the verdict on the whole adapter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...adapters import COMPONENT_TITLES, Adapter, Layer, kinds
from ...adapters.kinds import MisfitError, UnusableError
from ...errors import RefusalError
from ...families import Model
from ...units import counted
from ..recipe import LoraEntry
from . import faults
from .cautions import warnings_for
from .family import judge_family
from .faults import Group, Unplaced
from .placement import Placement
from .places import Place, components_for, find_places, role_of
from .twins import without_other_twin
from .vocabulary import (
    Vocabulary,
    find_vocabulary,
    resize_for_saved_tokens,
    shared_once,
    table_with_hidden_head,
    with_head,
)


@dataclass(frozen=True, eq=False)
class Match:
    """`family_title` is the family that the adapter looks made for, and `wrong_family` says so if
    that rules the model out."""

    adapter: Adapter
    placements: tuple[Placement, ...]
    unplaced: tuple[Unplaced, ...]
    warnings: tuple[str, ...]
    family_title: str | None
    wrong_family: str | None
    vocabulary: Vocabulary | None

    @property
    def layer_count(self) -> int:
        return len(self.adapter.layers)

    @property
    def placed_count(self) -> int:
        return self.layer_count - len(self.unplaced)

    @cached_property
    def touched(self) -> frozenset[str]:
        return frozenset(piece.source for each in self.placements for piece in each.frame.pieces)

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        return faults.grouped(self.unplaced)

    def refusal(self, entry: LoraEntry) -> RefusalError | None:
        file = self.adapter.checkpoint.path or entry.path
        if obstacle := self.adapter.obstacle:
            return RefusalError(obstacle[0], file=file, remedy=obstacle[1])
        if self.wrong_family:
            return RefusalError(
                self.wrong_family, file=file, remedy="Use the model it was made for."
            )
        if not self.placements:
            return RefusalError(
                "\n".join(
                    ["none of its layers can be fused into this model", *map(str, self.groups)]
                ),
                file=file,
                remedy="Check that this is the model it was made for.",
            )
        blocking = [group for group in self.groups if not (group.absent and entry.skip_absent)]
        if entry.skip_unmatched or not blocking:
            return None
        count = sum(group.count for group in blocking)
        heading = f"{count:,} of its {counted(self.layer_count, 'layer')} cannot be fused"
        flag = "--skip-absent" if all(group.absent for group in blocking) else "--skip-unmatched"
        return RefusalError(
            "\n".join([heading, *map(str, blocking)]),
            file=file,
            remedy=f"Leave them out ({flag}) to fuse the rest.",
        )


def match_adapter(model: Model, adapter: Adapter) -> Match:
    vocabulary = find_vocabulary(model, adapter)
    meant = without_other_twin(with_head(model, adapter, vocabulary), adapter)
    places = find_places(meant, adapter.layers)
    if vocabulary:
        resize_for_saved_tokens(model, vocabulary, [each[0] for each in places.values() if each])
    fitted: dict[str, list[Placement]] = {}
    unplaced: list[Unplaced] = []
    table = None if vocabulary and vocabulary.tied else table_with_hidden_head(model)
    for layer in adapter.layers:
        outcome = _fit(model, layer, places[layer.name])
        if isinstance(outcome, Unplaced):
            unplaced.append(outcome)
        elif table and any(each.key == table and not each.change.shared for each in outcome):
            unplaced.append(Unplaced(layer.name, faults.TIED, f"{table} is also the model's head"))
        else:
            fitted[layer.name] = outcome
    for twice in list(_duplicates(fitted)):
        if fitted.pop(twice.name, None):
            unplaced.append(twice)
    placements = [each for layer in fitted.values() for each in layer]
    if vocabulary and vocabulary.tied:
        placements = shared_once(vocabulary, placements)
    verdict = judge_family(model, adapter, unplaced)
    placed = [places[name][0].layer for name in fitted]
    return Match(
        adapter,
        tuple(placements),
        verdict.unplaced,
        tuple(warnings_for(model, adapter, placed, placements)),
        verdict.title,
        verdict.objection,
        vocabulary,
    )


def _fit(model: Model, layer: Layer, places: Sequence[Place]) -> list[Placement] | Unplaced:
    if not places:
        return _homeless(model, layer)
    place = places[0]
    if len(places) > 1:
        keys = (" + ".join(each.view.sources) for each in places)
        return Unplaced(layer.name, faults.TWO_PLACES, " or ".join(keys))
    view = place.stored
    if (
        not place.resized
        and view.dtype.is_weight
        and (plain := kinds.fit_plain(place.layer, place))
    ):
        return [Placement(layer.name, place.component.role, plain, view, view)]
    try:
        changes = kinds.fit(place.layer, place)
        views = [place.view_of(change.parameter) for change in changes]
    except UnusableError as error:
        return Unplaced(layer.name, faults.UNUSABLE, str(error))
    except MisfitError as error:
        return Unplaced(layer.name, faults.WRONG_SHAPE, f"{error} ({place.name})")
    for view in views:
        if not view.dtype.is_weight:
            return Unplaced(layer.name, faults.NOT_A_WEIGHT, f"{place.name} is {view.dtype.label}")
    return [
        Placement.of(layer.name, place.component.role, change, view, place.is_resized(view))
        for change, view in zip(changes, views, strict=True)
    ]


def _homeless(model: Model, layer: Layer) -> Unplaced:
    role = role_of(layer)
    components = components_for(model, role, layer.address.folder)
    if role and not components:
        return Unplaced(layer.name, faults.absent(COMPONENT_TITLES[role]))
    for component in components:
        if part := component.optional_group(layer.address.module):
            return Unplaced(layer.name, faults.absent(part))
    try:
        kinds.kinds_of(layer)
    except UnusableError as error:
        return Unplaced(layer.name, faults.UNUSABLE, str(error))
    if "parameter" in layer.tensors:
        return Unplaced(
            layer.name, faults.UNUSABLE, "it is no tensor of the model or of a known kind"
        )
    return Unplaced(layer.name, faults.NO_PLACE)


def _duplicates(fitted: Mapping[str, list[Placement]]) -> Iterator[Unplaced]:
    frames = [each.frame.pieces for placements in fitted.values() for each in placements]
    if len({pieces and pieces[0][:2] for pieces in frames}) == len(frames):
        return  # no two even start at the same element
    owners: dict[object, str] = {}
    for name, placements in fitted.items():
        for placement in placements:
            if (owner := owners.setdefault(placement.spot, name)) != name:
                yield Unplaced(owner, faults.TWICE, f"also as {name}")
                yield Unplaced(name, faults.TWICE, f"also as {owner}")
