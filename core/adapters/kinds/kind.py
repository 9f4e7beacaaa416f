"""How a kind says which tensors it has, and fits them to a place in a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ...geometry import Box, Shape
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


class Change(NamedTuple):
    """An operation on `box` of one of a module's parameters, or on all of it.

    The box may reach past the tensor's end, which makes the tensor grow. A `turned` operation sees
    the transpose. A `shared` one changes the stored tensor, and so also a head that is tied to it.
    """

    operation: Operation
    parameter: str = "weight"
    box: Box | None = None
    turned: bool = False
    shared: bool = False


class Size(NamedTuple):
    """What a layer's tensors tell about its weight. Zero where they do not."""

    outputs: int = 0
    inputs: int = 0
    rank: int = 0


class Kind(NamedTuple):
    """Each of `forms` is a complete set of slots. `remark` says where other tools differ."""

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


def is_transposed(layer: Layer, site: Site) -> bool:
    return len(site.shape) == 2 and site.transposed


def logical_shape(layer: Layer, site: Site) -> Shape:
    """The weight's shape as [out, in, kernel…]."""
    return site.shape[::-1] if is_transposed(layer, site) else site.shape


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
