"""The slice algebra's operations, with their arguments checked and their faults worded."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from ..dtypes import DType
from ..errors import RefusalError
from ..geometry import Mosaic, Shape, concat
from .limits import MAX_AXES, MAX_CASTS, MAX_ELEMENTS
from .syntax import Cast, Options, Permute, Step


def described(name: str, tensor: Mosaic) -> str:
    return f"{name} {list(tensor.shape)}"


def checked_axis(axis: int, name: str, tensor: Mosaic, extra: int = 0) -> int:
    rank = len(tensor.shape) + extra
    if not -rank <= axis < rank:
        raise RefusalError(f"{described(name, tensor)} has no axis {axis}")
    return axis % rank


def transpose(tensor: Mosaic) -> Mosaic:
    return tensor.permute(full_order((), len(tensor.shape)))


@lru_cache(maxsize=256)
def full_order(order: Shape, rank: int) -> Shape:
    """A permutation with negative axes counted from the end. The empty one reverses."""
    return tuple(axis + rank if axis < 0 else axis for axis in order or range(rank)[::-1])


def permute(name: str, tensor: Mosaic, order: Shape, *, inverse: bool = False) -> Mosaic:
    axes = full_order(order, len(tensor.shape))
    if sorted(axes) != list(range(len(tensor.shape))):
        raise RefusalError(f"{list(order)} is no order of the axes of {described(name, tensor)}")
    return tensor.permute([axes.index(axis) for axis in range(len(axes))] if inverse else axes)


def reshape(name: str, tensor: Mosaic, wanted: Shape) -> Mosaic:
    """As in Paddle, 0 keeps an axis's length and -1 takes the rest."""
    shape = [
        tensor.shape[axis] if length == 0 and axis < len(tensor.shape) else length
        for axis, length in enumerate(wanted)
    ]
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = tensor.size // -prod(shape)
    if -1 in shape or prod(shape) != tensor.size:
        raise RefusalError(
            f"{described(name, tensor)} has {tensor.size:,} elements,"
            f" which do not make the shape {list(wanted)}"
        )
    return tensor.reshape(tuple(shape))


def cast(name: str, tensor: Mosaic, dtype: DType, source: DType | None) -> Mosaic:
    held = tensor.dtype
    if source and held is not source:
        raise RefusalError(f"{name} is {held.torch_name}, not {source.torch_name}")
    if not held.is_weight:
        raise RefusalError(f"{name} is {held.torch_name}, which cannot be cast")
    if any(len(piece.casts) >= MAX_CASTS for piece in tensor.pieces):
        raise RefusalError(f"{name} would be cast more than {MAX_CASTS} times")
    return tensor.cast(dtype)


def apply_step(step: Step, name: str, tensor: Mosaic) -> Mosaic:
    if isinstance(step, Permute):
        return permute(name, tensor, step.order)
    if isinstance(step, Cast):
        return cast(name, tensor, step.dtype, step.source)
    return reshape(name, tensor, step.shape)


def zeros(shape: Shape, dtype: DType) -> Mosaic:
    _check_size(shape)
    return Mosaic(shape, dtype, ())


def join(names: Sequence[str], parts: Sequence[Mosaic], axis: int) -> Mosaic:
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for name, part in zip(names, parts, strict=True):
        shape = part.shape
        if len(shape) != len(first.shape) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise RefusalError(
                f"{described(names[0], first)} and {described(name, part)} cannot be joined"
                f" on axis {axis}, since their other axes differ"
            )
        if part.dtype is not first.dtype:
            raise RefusalError(
                f"{names[0]} is {first.dtype.torch_name} and {name} is {part.dtype.torch_name}",
                remedy="Cast one with dtype= before joining them.",
            )
    joined = concat(parts, axis)
    _check_size(joined.shape)
    return joined


def stack(names: Sequence[str], parts: Sequence[Mosaic], axis: int) -> Mosaic:
    first = parts[0]
    axis = checked_axis(axis, names[0], first, extra=1)
    for name, part in zip(names, parts, strict=True):
        if part.shape != first.shape:
            raise RefusalError(
                f"{described(names[0], first)} and {described(name, part)} cannot be stacked,"
                " since their shapes differ"
            )
    return join(names, [part.with_axis(axis) for part in parts], axis)


def unstack(name: str, tensor: Mosaic, axis: int, count: int) -> list[Mosaic]:
    if tensor.shape[axis] != count:
        raise RefusalError(
            f"{described(name, tensor)} stacks {tensor.shape[axis]} tensors on axis {axis},"
            f" not {count}"
        )
    return [part.without_axis(axis) for part in tensor.split(axis, [1] * count)]


def divide(name: str, tensor: Mosaic, axis: int, ratio: Sequence[int]) -> list[int]:
    length, total = tensor.shape[axis], sum(ratio)
    if any(length * share % total for share in ratio):
        parts = (
            f"into {len(ratio)} equal parts"
            if len(set(ratio)) == 1
            else "in the ratio " + ":".join(map(str, ratio))
        )
        raise RefusalError(
            f"axis {axis} of {described(name, tensor)} does not divide {parts}",
            remedy='Give the lengths, as in sizes="[4,2,2]".',
        )
    return [length * share // total for share in ratio]


def fill(name: str, tensor: Mosaic, axis: int, sizes: Sequence[int | None]) -> list[int]:
    """The sizes, with whatever the others leave in place of None."""
    rest = tensor.shape[axis] - sum(filter(None, sizes))
    if rest < 0 or (rest and None not in sizes):
        listed = ", ".join("*" if size is None else str(size) for size in sizes)
        raise RefusalError(
            f"the sizes [{listed}] do not add up to axis {axis} of {described(name, tensor)}"
        )
    return [rest if size is None else size for size in sizes]


def fused_shares(options: Options) -> tuple[int, ...]:
    """The number of heads in each part of a fused tensor."""
    if options.fused == "fused_ffn":
        return 1, 1
    return options.num_heads, options.num_key_value_groups, options.num_key_value_groups


def fused_groups(options: Options, degree: int, sizes: Sequence[int]) -> int:
    """How many times the parts take turns in a fused tensor of this degree."""
    shares = fused_shares(options)
    if options.fused == "fused_ffn":
        if sizes[0] != sizes[1] or sizes[0] % degree:
            raise RefusalError(
                f"fused_ffn needs a gate and an up of one length that {degree} shards divide,"
                f" not {sizes[0]} and {sizes[1]}"
            )
        return degree
    if any(size % heads for size, heads in zip(sizes, shares, strict=True)):
        raise RefusalError(f"the lengths {list(sizes)} do not divide into {list(shares)} heads")
    if options.fused == "fused_qkv":
        return shares[1]
    if shares[1] % degree:
        raise RefusalError(f"{shares[1]} key/value heads do not divide among {degree} shards")
    return degree


def interleave(whole: Mosaic, axis: int, sizes: Sequence[int], groups: int) -> Mosaic:
    """From parts that follow one another to parts that take turns, `groups` times."""
    if groups == 1:
        return whole
    cuts = whole.split(axis, [size // groups for size in sizes for _ in range(groups)])
    return concat([cut for group in range(groups) for cut in cuts[group::groups]], axis)


def separate(whole: Mosaic, axis: int, sizes: Sequence[int], groups: int) -> list[Mosaic]:
    """The parts of a tensor in which they take turns, `groups` times."""
    cuts = whole.split(axis, [size // groups for size in sizes] * groups)
    return [concat(cuts[part :: len(sizes)], axis) for part in range(len(sizes))]


def _check_size(shape: Shape) -> None:
    if prod(shape) > MAX_ELEMENTS or len(shape) > MAX_AXES:
        raise RefusalError(
            f"the shape {list(shape)} is past the limit of {MAX_ELEMENTS:,} elements"
            f" and {MAX_AXES} axes"
        )
