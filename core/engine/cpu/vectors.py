"""Vectors of 64 numbers for numba kernels, which LLVM lays out in whatever registers the CPU has.

Operators work lane by lane, and spread a scalar to every lane. Floats are float32, and integers
are int32 that wrap. Unlike a loop left to the vectoriser, this keeps several registers' worth of
independent work in flight and never widens to 64 bits.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from ..rounding import RUN

f32: Any = np.float32
inlined: Any = njit(forceinline=True, error_model="numpy")

_I32: Any = ir.IntType(32)
_REORDERED = ("reassoc", "nsz")


class _Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


_FLOATS, _INTS, _MASK = map(_Vector, (types.float32, types.int32, types.boolean))
_LANES: dict[Any, Any] = {_FLOATS: ir.FloatType(), _INTS: _I32, _MASK: ir.IntType(1)}


def _of(lane: Any) -> Any:
    return ir.VectorType(lane, RUN)


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _of(_LANES[kind]))


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Any) -> Any:
    if given == kind:
        return value
    empty = _of(_LANES[kind])(None)
    first = builder.insert_element(empty, context.cast(builder, value, given, kind.dtype), _I32(0))
    return builder.shuffle_vector(first, first, _of(_I32)(None))


def _call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, values, **options)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *values: _call(builder, name, values[0].type, *values)


def _lanewise(function: Any, floats: Any, ints: Any = None, result: Any = None) -> None:
    """Give a Python function or operator its meaning on float vectors, and on the others."""

    def kind_of(arguments: Any) -> Any:
        kinds = {each for each in arguments if isinstance(each, _Vector)}
        return kinds.pop() if len(kinds) == 1 else None

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, _: Any) -> Any:
            kind = kind_of(arguments)
            is_defined = kind and (floats if kind == _FLOATS else ints)
            return (result or kind)(*map(types.unliteral, arguments)) if is_defined else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, given = kind_of(signature.args), zip(values, signature.args, strict=True)
        values = [_spread(context, builder, *each, kind) for each in given]
        return (floats if kind == _FLOATS else ints)(builder, *values)

    infer_global(function, types.Function(Typing))
    for rest in ((), (_Vector,), (types.Number,), (types.Any, types.Any)):
        lower_builtin(function, _Vector, *rest)(lower)
    lower_builtin(function, types.Number, _Vector)(lower)


def _compare(symbol: str) -> tuple[Any, Any, Any]:
    ordered = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return (
        lambda builder, *pair: ordered(builder, symbol, *pair),
        lambda builder, *pair: builder.icmp_signed(symbol, *pair),
        _MASK,
    )


def _pick(symbol: str) -> tuple[Any, ...]:
    """The second value wins where either is NaN, which is what one x86 instruction does."""
    return tuple(
        lambda builder, *pair, test=test: builder.select(test(builder, *pair), *pair)
        for test in _compare(symbol)[:2]
    )


def _compiled_only() -> Any:
    def function(*_: Any) -> Any:
        raise NotImplementedError("only compiled code calls this")

    return function


least, most, fma, rint, floor, ceil = (_compiled_only() for _ in range(6))
bits_of, from_bits, to_int, to_float = (_compiled_only() for _ in range(4))
_Builder = ir.IRBuilder
for _function, *_meanings in (
    (operator.add, _Builder.fadd, _Builder.add),
    (operator.sub, _Builder.fsub, _Builder.sub),
    (operator.mul, _Builder.fmul, _Builder.mul),
    (operator.truediv, _Builder.fdiv),
    (operator.neg, _Builder.fneg, _Builder.neg),
    (operator.and_, None, _Builder.and_),
    (operator.or_, None, _Builder.or_),
    (operator.xor, None, _Builder.xor),
    (operator.lshift, None, _Builder.shl),
    (operator.rshift, None, _Builder.lshr),  # fills with zeros
    (operator.lt, *_compare("<")),
    (operator.le, *_compare("<=")),
    (operator.gt, *_compare(">")),
    (operator.ne, *_compare("!=")),
    (least, *_pick("<")),
    (most, *_pick(">")),
    (abs, _llvm(f"fabs.v{RUN}f32")),
    (fma, _llvm(f"fmuladd.v{RUN}f32")),
    (rint, _llvm(f"rint.v{RUN}f32")),
    (floor, _llvm(f"floor.v{RUN}f32")),
    (ceil, _llvm(f"ceil.v{RUN}f32")),
    (bits_of, lambda builder, value: builder.bitcast(value, _of(_I32)), None, _INTS),
    (from_bits, None, lambda builder, value: builder.bitcast(value, _of(ir.FloatType())), _FLOATS),
    (to_int, lambda builder, value: builder.fptosi(value, _of(_I32)), None, _INTS),
    (to_float, None, lambda builder, value: builder.sitofp(value, _of(ir.FloatType())), _FLOATS),
):
    _lanewise(_function, *_meanings)


def _intrinsic(typed: Any) -> Any:
    return intrinsic(typed)


@_intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """`other` may be a scalar."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.select(*values[:2], _spread(context, builder, values[2], other, chosen))

    return chosen(mask, chosen, other), generate


@_intrinsic
def lane_numbers(_: Any) -> Any:
    return _INTS(), lambda *_: _of(_I32)(list(range(RUN)))


@_intrinsic
def zeros(_: Any) -> Any:
    return _FLOATS(), lambda *_: _of(ir.FloatType())(None)


@_intrinsic
def total(_: Any, vector: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        name, scalar = f"vector.reduce.fadd.v{RUN}f32", ir.FloatType()
        return _call(builder, name, scalar, scalar(-0.0), *values, fastmath=_REORDERED)

    return types.float32(vector), generate


@_intrinsic
def packed(_: Any, mask: Any) -> Any:
    """A uint64 with a bit for each lane, the first lowest."""
    return types.uint64(mask), lambda _, builder, __, it: builder.bitcast(it[0], ir.IntType(RUN))


@_intrinsic
def greatest(_: Any, vector: Any) -> Any:
    """Of floats that are neither negative nor NaN, which order as their bits do."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], _of(_I32))
        found = _call(builder, f"vector.reduce.smax.v{RUN}i32", _I32, bits)
        return builder.bitcast(found, ir.FloatType())

    return types.float32(vector), generate


@njit(fastmath={*_REORDERED, "contract"})
def add_product(total: Any, left: Any, right: Any) -> Any:
    """For sums in plain loops, which LLVM vectorises only if it may reorder them."""
    return total + left * right


@inlined
def aligned(count: int) -> np.ndarray:
    """Zeros that start on a cache line, which numba's own arrays do not."""
    space = np.zeros(count + 16, np.float32)
    return space[-np.intp(space.ctypes.data) % 64 // 4 :][:count]


def _access(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    """Where the lanes lie, whether the array has them all, how many it has, and room for them."""
    array = context.make_array(kind)(context, builder, array)
    left, data = builder.sub(array.nitems, start), builder.gep(array.data, [start])
    room = cgutils.alloca_once(builder, _of(context.get_data_type(kind.dtype)))
    is_whole = builder.icmp_signed(">=", left, left.type(RUN))
    return data, is_whole, left, room


def _copy(builder: Any, target: Any, source: Any, count: Any) -> None:
    """Atomic, or LLVM would call memcpy, and a call in a loop empties the vector registers."""
    size = 4 if isinstance(source.type.pointee, ir.FloatType) else source.type.pointee.width // 8
    with cgutils.for_range(builder, count) as loop:
        element = builder.load_atomic(builder.gep(source, [loop.index]), "monotonic", size)
        builder.store(element, builder.gep(target, [loop.index]))


@_intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """From a contiguous array, with zeros past its end. Narrow integers extend their top bit."""
    kind = _FLOATS if array.dtype == types.float32 else _INTS

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data, is_whole, left, room = _access(context, builder, array, *values)
        vector, before = _of(context.get_data_type(array.dtype)), builder.block
        with builder.if_then(builder.not_(is_whole), likely=False):
            builder.store(vector(None), room)
            _copy(builder, builder.bitcast(room, data.type), data, left)
            copy, after = builder.bitcast(room, data.type), builder.block
        source = builder.phi(data.type)
        source.add_incoming(data, before)
        source.add_incoming(copy, after)
        lanes = builder.load(builder.bitcast(source, vector.as_pointer()), align=1)
        return lanes if kind == _FLOATS else builder.sext(lanes, _of(_I32))

    return (kind(array, types.intp), generate) if array.layout == "C" else None


@_intrinsic
def store(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    """Into a contiguous array, as far as its end. Narrow integers take the low bits."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        data, is_whole, left, room = _access(context, builder, array, *values[:2])
        vector = _of(context.get_data_type(array.dtype))
        narrow = values[2] if lanes == _FLOATS else builder.trunc(values[2], vector)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(narrow, builder.bitcast(data, vector.as_pointer()), align=1)
            with part:
                builder.store(narrow, room)
                _copy(builder, data, builder.bitcast(room, data.type), left)

    fits = array.layout == "C" and (array.dtype == types.float32) == (lanes == _FLOATS)
    return (types.void(array, types.intp, lanes), generate) if fits else None


@_intrinsic
def prefetch(_: Any, array: Any, start: Any) -> Any:
    """Ask the cache for what `load` would read. Past the end, it does no harm."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        data = builder.bitcast(builder.gep(data, values[1:]), cgutils.voidptr_t)
        for offset in range(0, RUN * array.dtype.bitwidth // 8, 64):
            line = builder.gep(data, [_I32(offset)])
            _call(builder, "prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(array, types.intp), generate
