"""What one run of a statement does to its tensors, forwards and in reverse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from ..dtypes import DType
from ..errors import RefusalError
from ..geometry import Mosaic, Shape, concat
from . import operations as ops
from .attributes import CAST_TYPES
from .degrees import Degrees
from .kinship import Share, rejoined_ratio, rejoined_shares
from .namespace import ACCUMULATORS, Value, missing
from .patterns import Binding
from .records import Records
from .syntax import Cast, Form, LengthOf, Options, Permute, Program, Reshape, Statement


class Call:
    """One run of a statement: its keys on each side as written, and which left ones have `^T`.

    A forward run leaves in `notes` the topic, output and value of each thing to record.
    """

    __slots__ = ("binding", "index", "inputs", "left", "notes", "right", "statement", "transposed")

    def __init__(self, index: int, statement: Statement) -> None:
        self.index = index
        self.statement = statement
        self.binding: Binding = {}
        self.left: Sequence[str] = []
        self.right: Sequence[str] = []
        self.transposed = [name.transposed for name in statement.left]
        self.inputs: list[Value] = []
        self.notes: list[tuple[str, str, Shape]] = []


class Transformer:
    def __init__(
        self,
        program: Program,
        values: Mapping[str, Value],
        records: Records,
        degrees: Degrees,
    ) -> None:
        self._program = program
        self._values = values
        self._records = records
        self._degrees = degrees

    def forward(self, call: Call, tensors: list[Mosaic], is_state: bool) -> list[Mosaic]:
        statement = call.statement
        options = statement.options
        if True in call.transposed:
            tensors = _transposed(tensors, call.transposed)
        if statement.form is Form.JOIN:
            tensors = [self._join(call, call.left, call.right[0], tensors, options.dst_tp)]
        elif statement.form is Form.SPLIT:
            tensors = self._split(call, call.left[0], call.right, tensors[0], options.src_tp)
        elif options.fused:
            tensors = [
                self._regroup(call, call.left[0], tensors[0], options.src_tp, options.dst_tp)
            ]
        if not options.steps:
            return tensors
        return [
            self._do_steps(call, name, tensor, is_state)
            for name, tensor in zip(call.right, tensors, strict=True)
        ]

    def backward(self, call: Call, tensors: list[Mosaic], is_state: bool) -> list[Mosaic]:
        statement = call.statement
        options = statement.options
        if options.steps:
            tensors = [
                self._undo_steps(call, name, tensor, is_state)
                for name, tensor in zip(call.right, tensors, strict=True)
            ]
        if statement.form is Form.JOIN:
            tensors = self._split(call, call.right[0], call.left, tensors[0], options.dst_tp)
        elif statement.form is Form.SPLIT:
            tensors = [self._join(call, call.right, call.left[0], tensors, options.src_tp)]
        elif options.fused:
            tensors = [
                self._regroup(call, call.right[0], tensors[0], options.dst_tp, options.src_tp)
            ]
        return _transposed(tensors, call.transposed) if True in call.transposed else tensors

    def _join(
        self, call: Call, names: Sequence[str], whole: str, parts: list[Mosaic], degree: int
    ) -> Mosaic:
        options = call.statement.options
        if options.stack:
            return ops.stack(names, parts, options.axis or 0)
        axis = ops.checked_axis(options.axis or 0, names[0], parts[0])
        joined = ops.join(names, parts, axis)
        sizes = [part.shape[axis] for part in parts]
        is_forward = call.statement.form is Form.JOIN
        # In reverse, a tensor that `sizes` refers to may not have been rebuilt yet.
        if options.ratio or (options.sizes and is_forward) or _all_numbers(options.sizes):
            stated = self._stated_sizes(call, whole, joined, axis, len(parts))
            if stated != sizes:
                raise RefusalError(
                    f"{', '.join(map(ops.described, names, parts))} have the lengths {sizes}"
                    f" on axis {axis}, not {stated}"
                )
        if is_forward and not options.ratio and not _all_numbers(options.sizes):
            call.notes.append((options.fused or "sizes", whole, _folded(sizes, options)))
        if not options.fused:
            return joined
        groups = ops.fused_groups(options, degree or self._degrees.destination, sizes)
        return ops.interleave(joined, axis, sizes, groups)

    def _split(
        self, call: Call, name: str, parts: Sequence[str], tensor: Mosaic, degree: int
    ) -> list[Mosaic]:
        options = call.statement.options
        axis = ops.checked_axis(options.axis or 0, name, tensor)
        if options.stack:
            return ops.unstack(name, tensor, axis, len(parts))
        sizes = self._sizes(call, name, len(parts), tensor, axis)
        if not options.fused:
            return tensor.split(axis, sizes)
        degree = degree or self._degrees.of(call.inputs[0], tensor, axis)
        return ops.separate(tensor, axis, sizes, ops.fused_groups(options, degree, sizes))

    def _regroup(self, call: Call, name: str, tensor: Mosaic, before: int, after: int) -> Mosaic:
        options = call.statement.options
        axis = ops.checked_axis(options.axis or 0, name, tensor)
        sizes = self._sizes(call, name, len(ops.fused_shares(options)), tensor, axis)
        before = before or self._degrees.of(call.inputs[0], tensor, axis)
        old = ops.fused_groups(options, before, sizes)
        new = ops.fused_groups(options, after or self._degrees.destination, sizes)
        if old == new:
            return tensor
        return ops.interleave(
            concat(ops.separate(tensor, axis, sizes, old), axis), axis, sizes, new
        )

    def _sizes(self, call: Call, name: str, count: int, tensor: Mosaic, axis: int) -> list[int]:
        options = call.statement.options
        undoes_concat = call.statement.form is Form.JOIN
        topic = options.fused or "sizes"
        if undoes_concat and (folded := self._records.recall(call.index, topic, name)):
            if len(folded) == 1:
                return ops.divide(name, tensor, axis, [1] * count)
            if len(folded) == count:
                return ops.fill(name, tensor, axis, folded)
        if options.sizes or options.ratio:
            return self._stated_sizes(call, name, tensor, axis, count)
        if options.fused:
            return ops.divide(name, tensor, axis, ops.fused_shares(options))
        if not undoes_concat or count == 1:
            return ops.divide(name, tensor, axis, [1] * count)
        if shares := self._rejoined.get(call.index):
            return ops.divide(name, tensor, axis, rejoined_ratio(shares, axis, len(tensor.shape)))
        raise RefusalError(
            f"cannot reverse the concat: nothing tells where to cut {ops.described(name, tensor)}"
            f" into {count} parts on axis {axis}",
            remedy="Add sizes= or ratio=, or give a model to imitate with --like.",
        )

    @cached_property
    def _rejoined(self) -> dict[int, list[Share]]:
        return rejoined_shares(self._program.statements)

    def _stated_sizes(
        self, call: Call, name: str, tensor: Mosaic, axis: int, count: int
    ) -> list[int]:
        options = call.statement.options
        if (stated := len(options.sizes or options.ratio)) != count:
            attribute = "sizes" if options.sizes else "ratio"
            raise RefusalError(f"{attribute} has {stated} entries for {count} parts")
        if options.ratio:
            return ops.divide(name, tensor, axis, options.ratio)
        sizes = [
            self._length(size, call.binding) if isinstance(size, LengthOf) else size
            for size in options.sizes
        ]
        return ops.fill(name, tensor, axis, sizes)

    def _length(self, size: LengthOf, binding: Binding) -> int:
        key = size.name.pattern.fill(binding) if size.name.pattern else size.name.text
        tensor = sliced_tensor(self._values[key]) if key in self._values else None
        if tensor is None:
            raise missing(key, size.name, self._values)
        return tensor.shape[ops.checked_axis(size.axis, key, tensor)]

    def _do_steps(self, call: Call, name: str, tensor: Mosaic, is_state: bool) -> Mosaic:
        options = call.statement.options
        if options.src_shape is not None:
            if not _fits(tensor.shape, options.src_shape):
                raise RefusalError(
                    f"{ops.described(name, tensor)} is not of src_shape {list(options.src_shape)}"
                )
        elif any(isinstance(step, Reshape) for step in options.steps):
            call.notes.append(("shape", name, tensor.shape))
        for number, step in enumerate(options.steps):
            if isinstance(step, Cast):
                if is_state:
                    continue
                if not step.source:
                    self._note_cast(call, number, name, tensor.dtype, step.dtype)
            tensor = ops.apply_step(step, name, tensor)
        return tensor

    def _note_cast(self, call: Call, number: int, name: str, held: DType, wanted: DType) -> None:
        """Only a cast that rounds nothing can be undone without `src_dtype`."""
        is_exact = held in CAST_TYPES and wanted in (held, DType.F32)
        code = (CAST_TYPES.index(held),) if is_exact else ()
        call.notes.append((f"dtype {number}", name, code))

    def _undo_steps(self, call: Call, name: str, tensor: Mosaic, is_state: bool) -> Mosaic:
        steps = call.statement.options.steps
        shapes = self._shapes_before(call, name, tensor)
        for number, step in reversed(list(enumerate(steps))):
            if isinstance(step, Permute):
                tensor = ops.permute(name, tensor, step.order, inverse=True)
            elif isinstance(step, Reshape):
                tensor = tensor.reshape(shapes[number])
            elif not is_state:
                source = step.source or self._recall_cast(call, number, name)
                tensor = ops.cast(name, tensor, source, step.dtype)
        return tensor

    def _recall_cast(self, call: Call, number: int, name: str) -> DType:
        code = self._records.recall(call.index, f"dtype {number}", name)
        if not code or code[0] not in range(len(CAST_TYPES)):
            raise RefusalError(
                f"cannot reverse the cast of {name}: it rounds, or the earlier type is not known",
                remedy="Write src_dtype= and dst_dtype= in place of dtype=.",
            )
        return CAST_TYPES[code[0]]

    def _shapes_before(self, call: Call, name: str, tensor: Mosaic) -> list[Shape]:
        """The shape before each step, found by running them on an empty stand-in."""
        options = call.statement.options
        if not any(isinstance(step, Reshape) for step in options.steps):
            return []
        shape = options.src_shape
        if shape is None:
            shape = self._records.recall(call.index, "shape", name)
        if shape is None:
            raise RefusalError(
                f"cannot reverse the reshape: nothing tells what {ops.described(name, tensor)} was",
                remedy="Add src_shape=, or give a model to imitate with --like.",
            )
        stand_in = ops.reshape(name, Mosaic(tensor.shape, tensor.dtype, ()), shape)
        shapes = []
        for step in options.steps:
            shapes.append(stand_in.shape)
            if not isinstance(step, Cast):
                stand_in = ops.apply_step(step, name, stand_in)
        if stand_in.shape != tensor.shape:
            raise RefusalError(
                f"the statement makes {list(stand_in.shape)}, not {ops.described(name, tensor)}"
            )
        return shapes


def sliced_tensor(value: Value) -> Mosaic | None:
    """The parameter, or state of the same shape when the parameter is absent."""
    return next((t for suffix, t in value.tensors.items() if suffix not in ACCUMULATORS), None)


def _transposed(tensors: list[Mosaic], flags: list[bool]) -> list[Mosaic]:
    return [ops.transpose(t) if flag else t for t, flag in zip(tensors, flags, strict=True)]


def _all_numbers(sizes: Sequence[object]) -> bool:
    return bool(sizes) and not any(isinstance(size, LengthOf) for size in sizes)


def _folded(sizes: list[int], options: Options) -> Shape:
    """Nothing if head counts tell the sizes, and `(1,)` for equal parts of any length."""
    if options.fused and not options.sizes and sizes[-1] == sizes[-2]:
        shares = ops.fused_shares(options)
        if sizes[0] * shares[1] == sizes[1] * shares[0]:
            return ()
    return (1,) if sizes.count(sizes[0]) == len(sizes) else tuple(sizes)


def _fits(shape: Shape, stated: Shape) -> bool:
    return len(shape) == len(stated) and all(
        wanted in (length, 0, -1) for length, wanted in zip(shape, stated, strict=True)
    )
