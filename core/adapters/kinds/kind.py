"""How a kind says which tensors it has, and fits them to a place in a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ...geometry import Box, Shape, whole_box
from ..layer import Layer, as_matrix
from ..update import Operation


class MisfitError(Exception):
    """The layer's tensors do not suit the weight. The message gives the numbers."""


class UnusableError(Exception):
    """The layer cannot be applied to any model."""


class Site(Protocol):
    """A model's weight as a layer names it."""

    @property
    def shape(self) -> Shape: ...

    @property
    def transposed(self) -> bool:
        """Whether it is stored as [in, out]."""
        ...

    @property
    def may_widen(self) -> bool: ...

    @property
    def parts(self) -> Sequence[int]:
        """The row counts of the projections that it fuses."""
        ...

    def shape_of(self, parameter: str) -> Shape:
        """The shape of the module's "weight", "bias" or "modulation". A misfit if it has none."""
        ...


class Direct:
    """An operation that is not a product of two factors, and does not depend on the weight."""

    rank = None
    reads_weight = False


class OnWeight:
    """An operation that depends on the weight as earlier patches left it."""

    rank = None
    reads_weight = True


class Change(NamedTuple):
    """An operation on `box` of one of a module's parameters, or on all of it.

    The box may reach past the tensor's end, which makes the tensor grow. The operation sees it in
    `shape`, or transposed if `turned`. A `shared` change also reaches a head tied to the tensor.
    One that `saves_rows` brings its own values for them, as it must for a new token.
    """

    operation: Operation
    parameter: str = "weight"
    box: Box | None = None
    shape: Shape | None = None
    turned: bool = False
    shared: bool = False
    saves_rows: bool = False


class Size(NamedTuple):
    """What a layer's tensors tell about its weight. Zero where they do not."""

    outputs: int = 0
    inputs: int = 0
    rank: int = 0


class Kind(NamedTuple):
    """Each of `forms` is a complete set of slots. `remark` says how ComfyUI differs."""

    title: str
    forms: tuple[frozenset[str], ...]
    fit: Callable[[Layer, Site], list[Change]]
    size: Callable[[Layer], Size] = lambda _: Size()
    remark: Callable[[Layer], str | None] = lambda _: None


def forms(*choices: str) -> tuple[frozenset[str], ...]:
    """Every way to take one alternative from each choice, as in "a b | c". One may be empty."""
    sets = [frozenset[str]()]
    for choice in choices:
        sets = [taken.union(option.split()) for taken in sets for option in choice.split("|")]
    return tuple(filter(None, sets))


def logical_shape(site: Site) -> Shape:
    """The weight's shape as [out, in, kernel…]."""
    return site.shape[::-1] if site.transposed else site.shape


def wrong_shape(made_for: Shape, shape: Shape) -> MisfitError:
    return MisfitError(f"it is made for a weight of {list(made_for)}, and this is {list(shape)}")


def disagreeing(layer: Layer) -> UnusableError:
    shapes = ", ".join(f"{slot} {list(tensor.shape)}" for slot, tensor in layer.tensors.items())
    return UnusableError(f"its tensors do not fit each other: {shapes}")


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def check_made_for(made_for: Shape, shape: Shape) -> None:
    """A 1×1 convolution may stand for a linear layer, and a kernel may be flattened."""
    if made_for == shape:
        return
    same_matrix = len(shape) > 1 and as_matrix(made_for) == as_matrix(shape)
    if not same_matrix or (len(made_for) > 2 and squeezed(made_for) != squeezed(shape)):
        raise wrong_shape(made_for, shape)


def box_for(made_for: Shape, site: Site) -> Box | None:
    """The input channels that a layer covers, where variants of a model differ in their number."""
    shape = logical_shape(site)
    only_width = made_for != shape and made_for[:1] + made_for[2:] == shape[:1] + shape[2:]
    if only_width and len(made_for) == len(shape) and not site.transposed and site.may_widen:
        return whole_box(made_for)
    check_made_for(made_for, shape)
    return None


def not_in_comfyui(_: Layer) -> str:
    return "ComfyUI does not load this kind of adapter, so the result will differ from ComfyUI's."
