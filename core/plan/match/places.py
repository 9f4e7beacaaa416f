"""Finding the tensors that a layer's name could mean, in any layout of any component."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...adapters import Layer, kinds
from ...adapters.kinds import MisfitError
from ...families import Component, Model
from ...geometry import Mosaic, Shape

_USUAL_PREFIXES = (
    *("model.diffusion_model.", "diffusion_model.", "transformer.", "unet.", "model."),
    *("_orig_mod.", "module."),  # torch.compile and DistributedDataParallel
)
_ENDINGS = (".weight", "", ".scale", "_weight", ".modulation")
_FLAT_ENDINGS = ("_weight", "", "_scale", "_modulation")
_STAND_INS = {"clip_l": ("clip_h",), "text": ("language",), "denoiser": ("other",)}
_CLIP_L_WIDTH = 768


class Naming:
    """One layout of one component, searchable by module name."""

    def __init__(self, component: Component, layout: str) -> None:
        self.component = component
        self.layout = layout
        self.view: Mapping[str, Mosaic] = component.view(layout)
        # A family accounts for its own prefix. Other models may hide their names behind one.
        self._prefixes = ("",) if component.family else ("", *_USUAL_PREFIXES)

    def find(self, module: str, flat: bool) -> list[str]:
        """The real names of the module's main parameter."""
        if flat:
            index = self._flat_names
            for ending in _FLAT_ENDINGS:
                if names := index.get(module + ending):
                    return names
            return []
        for prefix in self._prefixes:
            for ending in _ENDINGS:
                if (name := prefix + module + ending) in self.view:
                    return [name]
        return []

    @cached_property
    def _flat_names(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for prefix in self._prefixes:
            for name in self.view:
                if name.startswith(prefix):
                    index.setdefault(name[len(prefix) :].replace(".", "_"), []).append(name)
        return index


@dataclass(slots=True)
class Place:
    """Where a layer lands: the `Site` that kinds fit themselves to.

    `resized` stands in for the tensors whose number of tokens the adapter changes.
    """

    layer: Layer
    naming: Naming
    name: str
    stored: Mosaic
    resized: Mapping[str, Mosaic] | None = None

    @property
    def view(self) -> Mosaic:
        return self._resized(self.stored) if self.resized else self.stored

    def _resized(self, view: Mosaic) -> Mosaic:
        if self.resized and view.is_run:
            return self.resized.get(view.pieces[0].source, view)
        return view

    def is_resized(self, view: Mosaic) -> bool:
        return self.resized is not None and view in self.resized.values()

    @property
    def component(self) -> Component:
        return self.naming.component

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def transposed(self) -> bool:
        shape, _, pieces = self.stored
        if len(shape) == 3 and self.layer.is_parameter:
            # A square matrix does not show its orientation, but an expert's two together do.
            module = self.name.rpartition(".")[0]
            up, down = (
                self.naming.view.get(f"{module}.{each}_proj") for each in ("gate_up", "down")
            )
            return bool(up and down and up.shape[1:2] == down.shape[2:])
        if len(shape) != 2 or not pieces:
            return False
        component = self.naming.component
        if component.family is None and self.layer.says_transposed:
            return True
        return component.is_transposed(pieces[0].source)

    @property
    def may_widen(self) -> bool:
        return self.view.is_run and self.component.may_widen(self.view.pieces[0].source)

    @property
    def parts(self) -> Sequence[int]:
        return self.component.parts(self.name, self.naming.layout) or ()

    def view_of(self, parameter: str) -> Mosaic:
        if parameter == "weight" or self.name.endswith(f".{parameter}"):
            return self.view
        stem = self.name.removesuffix("weight").removesuffix("scale")
        if (name := stem + parameter) not in self.naming.view:
            raise MisfitError(f"it changes a {parameter}, and this layer has none")
        return self._resized(self.naming.view[name])

    def shape_of(self, parameter: str) -> Shape:
        return self.view_of(parameter).shape


def role_of(layer: Layer) -> str | None:
    role = layer.address.role
    # HunyuanVideo's second text encoder is CLIP-L, where everyone else's is CLIP-G.
    if role == "clip_g" and _CLIP_L_WIDTH in kinds.size(layer)[:2]:
        return "clip_l"
    return role


def components_for(model: Model, role: str | None, folder: str | None) -> list[Component]:
    """Those that a layer with this address may belong to."""
    every = model.components
    if role is None:
        return [each for each in every if not each.is_text_encoder] or list(every)
    exact = [each for each in every if each.role == role]
    found = exact or [each for each in every if each.role in _STAND_INS.get(role, ())]
    filed = [each for each in every if folder and each.prefix.startswith(f"{folder}.")]
    return [each for each in found if each in filed] or found or filed


def find_places(model: Model, layers: Sequence[Layer]) -> dict[str, list[Place]]:
    """Each layer's different places, by its name. One is what it needs."""
    by_address: dict[tuple[str | None, str | None], list[Layer]] = {}
    for layer in layers:
        by_address.setdefault((role_of(layer), layer.address.folder), []).append(layer)
    places: dict[str, list[Place]] = {layer.name: [] for layer in layers}
    unknown = [each for each in model.components if each.family is None]
    for (role, folder), group in by_address.items():
        for component in components_for(model, role, folder):
            _search(component, group, places)
        # The prefix may be part of the module's own name, and a file's loose keys have no role.
        if lost := [layer for layer in group if not places[layer.name]]:
            for component in model.components if role in (None, "denoiser") else unknown:
                whole = component.family is not None and role is not None
                _search(component, lost, places, whole_names=whole)
    return places


def _search(
    component: Component,
    layers: Sequence[Layer],
    places: dict[str, list[Place]],
    whole_names: bool = False,
) -> None:
    """Layouts may use one name for different tensors. The one that knows most names decides."""
    searches: list[tuple[int, Naming, list[tuple[Layer, list[str]]]]] = []
    for layout in component.layouts:
        naming = Naming(component, layout)
        found = [
            (meant, names)
            for layer in layers
            for meant in (layer, *layer.parameters)
            if (names := _find(naming, meant, whole_names))
        ]
        votes = len({layer.name for layer, _ in found})
        searches.append((votes, naming, found))
        if votes == len(layers):
            break
    most: dict[str, int] = {}
    for votes, naming, found in sorted(searches, key=lambda search: -search[0]):
        for layer, names in found:
            if most.setdefault(layer.name, votes) > votes:
                continue
            known = places[layer.name]
            for each in names:
                view = naming.view[each]
                if not known or all(place.stored != view for place in known):
                    known.append(Place(layer, naming, each, view))
    for name in most:
        known = places[name]
        if len(known) > 1 and known[0].layer.is_parameter:
            sides = sorted(kinds.size(known[0].layer)[:2])
            known[:] = [each for each in known if sorted(each.shape[-2:]) == sides] or known[:1]


def _find(naming: Naming, layer: Layer, whole_names: bool) -> list[str]:
    address = layer.address
    if not whole_names and (names := naming.find(address.module, address.flat)):
        return names
    prefix = naming.component.prefix
    if address.flat:
        whole, prefix = address.module, prefix.replace(".", "_")
    else:
        whole = address.prefix + address.module
    rest = whole.removeprefix(prefix)
    return [] if rest == address.module else naming.find(rest, address.flat)
