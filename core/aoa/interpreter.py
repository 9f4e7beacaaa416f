"""Running statements: which names each reads and writes, and what stays alive."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from ..errors import RefusalError
from ..geometry import Mosaic, Shape, row_major_strides
from . import operations as ops
from .errors import TokenError
from .expansion import Expander, Lists, follows_paddle, list_key
from .limits import MAX_NAME_LENGTH, MAX_PARTS, MAX_PIECES, Budget
from .namespace import (
    ACCUMULATORS,
    PARAMETER,
    SLICED_STATE,
    TensorLike,
    Value,
    missing,
    source_values,
    split_suffix,
)
from .patterns import STAR, Binding, Pattern
from .records import Records
from .syntax import Cast, Form, Name, Permute, Program, Statement
from .transform import Call, Transformer, sliced_tensor

SourceDegree = Callable[[str, int], int]
Writes = list[tuple[str, Value]]


class Interpreter:
    """After `run`, `values` holds each name's last value and `lost` those that were thrown away."""

    def __init__(
        self,
        program: Program,
        sources: Mapping[str, TensorLike],
        *,
        reverse: bool = False,
        like: Mapping[str, TensorLike] | None = None,
        recorded: Mapping[str, Shape] | None = None,
        source_degree: SourceDegree | None = None,
        destination_degree: int = 1,
    ) -> None:
        self.suffixes = _state_suffixes(program)
        self.values = source_values(sources, self.suffixes)
        self.records = Records(program, recorded or {})
        self.unsourced_position = len(sources)
        self.lost: list[Value] = []
        self.overwritten: list[str] = []
        self.removed: set[str] = set()
        self.idle: list[Statement] = []
        self._program, self._sources, self._reverse = program, sources, reverse
        self._source_degree = source_degree
        wanted = None if like is None else {split_suffix(key, self.suffixes)[0] for key in like}
        self._expander = Expander(self.values, wanted)
        transformer = Transformer(
            program, self.values, self.records, self._degree, destination_degree
        )
        self._transform = transformer.backward if reverse else transformer.forward
        self._pieces = Budget(MAX_PIECES + 8 * len(sources), "pieces")
        self._lists: dict[Pattern, Lists] = {}
        self._sources_first = False

    def run(self) -> None:
        numbered = list(enumerate(self._program.statements))
        for index, statement in reversed(numbered) if self._reverse else numbered:
            try:
                if not self._execute(Call(index, statement)):
                    self.idle.append(statement)
            except RefusalError as fault:
                error = statement.locate(fault)
                error.file = self._program.name
                raise error from None

    def _execute(self, call: Call) -> bool:
        """Run a statement for each of its bindings, and tell whether it did anything."""
        statement = call.statement
        reads, writes = statement.left, statement.right
        removes, adds = statement.form is Form.REMOVE, statement.form is Form.ADD
        if self._reverse:
            reads, writes, removes, adds = writes, reads, adds, removes
        bindings: list[Binding] = [{}]
        self._sources_first = False
        if statement.is_pattern:
            self._lists.clear()
            self._sources_first = not self._reverse and follows_paddle(statement)
            bindings = self._expander.bindings(
                statement,
                () if adds else reads,
                () if removes else writes,
                sources_first=self._sources_first,
                unique=self._reverse,
            )
        if removes:
            return sum([self._remove(reads, binding) for binding in bindings]) > 0
        if adds:
            for binding in bindings:
                self._add(statement, writes, binding)
            return bool(bindings)
        has_list = statement.is_pattern and any(
            name.pattern and name.pattern.is_list for name in reads + writes
        )
        pending: Writes = []
        for call.binding in bindings:
            pending += self._apply(call, reads, writes, has_list)
            if self._sources_first and len(bindings) > 1:
                self._write(pending, call)
                pending.clear()
        self._write(pending, call)
        return bool(bindings)

    def _apply(
        self, call: Call, reads: Sequence[Name], writes: Sequence[Name], has_list: bool
    ) -> Writes:
        statement, binding, values = call.statement, call.binding, self.values
        if has_list:
            read_keys, reads = self._listed(reads, binding, self._required)
        else:
            read_keys = [n.pattern.fill(binding) if n.pattern else n.text for n in reads]
        try:
            inputs = call.inputs = [values[key] for key in read_keys]
        except KeyError as error:
            key = error.args[0]
            name = reads[read_keys.index(key)]
            if not key:
                problem = "cannot reverse a split that discards a part"
                raise TokenError(problem, name.token) from None
            raise missing(key, name, values) from None
        if has_list:
            keys, writes = self._listed(
                writes, binding, lambda name, _: self._wanted(call, name, read_keys[0])
            )
            call.transposed = [name.transposed for name in (writes if self._reverse else reads)]
        else:
            keys = [n.pattern.fill(binding) if n.pattern else n.text for n in writes]
        call.left, call.right = (keys, read_keys) if self._reverse else (read_keys, keys)
        if has_list and not self._reverse and statement.form is Form.JOIN:
            self._note_lists(call)

        first, options = inputs[0], statement.options
        is_move = statement.form is Form.MOVE
        is_plain = is_move and not (options.steps or options.fused or call.transposed[0])
        results = [first.tensors] if is_plain else self._results(call, read_keys, len(keys))
        if self._reverse or not options.keep:
            for value in inputs:
                value.read = True
                if not is_move:
                    value.kept = False
        made = [
            (key, Value(tensors, first.position, statement.line, inputs))
            for key, tensors in zip(keys, results)  # noqa: B905
        ]
        if is_plain and not self._reverse and keys == read_keys:
            made[0][1].kept = _is_self_rename(statement)
        return made

    def _results(self, call: Call, keys: list[str], count: int) -> list[dict[str, Mosaic]]:
        """The tensors of each output, by optimizer suffix."""
        inputs = call.inputs
        first = inputs[0].tensors
        if len(inputs) > 1 or not first:
            _check_alike(keys, inputs, call.statement)
        results: list[dict[str, Mosaic]] = [{} for _ in range(count)]
        for suffix in first:
            if suffix in ACCUMULATORS:
                made = [first[suffix]] * count
                self.lost += [Value({suffix: value.tensors[suffix]}, -1) for value in inputs[1:]]
            else:
                tensors = [value.tensors[suffix] for value in inputs]
                made = self._transform(call, tensors, suffix != PARAMETER)
            pieces = 0
            for result, tensor in zip(results, made):  # noqa: B905
                result[suffix] = tensor
                pieces += len(tensor.pieces) or 1
            self._pieces.spend(pieces)
        return results

    def _write(self, writes: Writes, call: Call) -> None:
        values = self.values
        if len(writes) > 1:
            _check_distinct(writes)
        for key, value in writes:
            old = values.get(key)
            if not key:
                self.lost.append(value)
                continue
            if old is None:
                if len(key) > MAX_NAME_LENGTH:
                    raise RefusalError(f"{key[:40]}… is over {MAX_NAME_LENGTH:,} characters long")
                self._expander.index.add(key)
            elif not old.read and old.tensors:
                if self._reverse and self._is_copy(call):
                    self.lost.append(value)
                    continue
                self.lost.append(old)
                self.overwritten.append(key)
            values[key] = value

    def _is_copy(self, call: Call) -> bool:
        """Whether the statement left its input in place, so that a reverse run has it already."""
        statement = call.statement
        kept_since = self._self_renames.get(statement.left[0].text, call.index)
        return statement.options.keep or kept_since < call.index

    @cached_property
    def _self_renames(self) -> dict[str, int]:
        numbered = reversed(list(enumerate(self._program.statements)))
        return {each.left[0].text: index for index, each in numbered if _is_self_rename(each)}

    def _remove(self, names: Sequence[Name], binding: Binding) -> bool:
        keys, _ = self._listed(names, binding, self._existing)
        present = [key for key in keys if key in self.values]
        for key in present:
            value = self.values[key]
            value.read, value.kept = True, False
            self.lost.append(value)
        self.removed.update(present)
        return bool(present)

    def _add(self, statement: Statement, names: Sequence[Name], binding: Binding) -> None:
        options = statement.options
        tensors = {}
        if options.shape is not None and not self._reverse:
            dtypes = [step.dtype for step in options.steps if isinstance(step, Cast)]
            tensors[PARAMETER] = ops.zeros(options.shape, dtypes[-1])
        keys, _ = self._listed(names, binding, self._destinations)
        if self._reverse:
            keys = [key for key in keys if key not in self.values or self.values[key].read]
        writes = [(key, Value(tensors, self.unsourced_position, statement.line)) for key in keys]
        self._write(writes, Call(0, statement))

    def _listed(
        self,
        names: Sequence[Name],
        binding: Binding,
        numbers: Callable[[Name, Binding], Sequence[str]],
    ) -> tuple[list[str], list[Name]]:
        """The keys that names stand for, with each `*` spread out, and the name behind each."""
        keys, owners = [], []
        for name in names:
            if name.pattern is None:
                own = [name.text]
            elif name.pattern.is_list:
                own = [name.pattern.fill(binding | {STAR: n}) for n in numbers(name, binding)]
                self._expander.names.spend(len(own))
            else:
                own = [name.pattern.fill(binding)]
            keys += own
            owners += [name] * len(own)
        return keys, owners

    def _existing(self, name: Name, binding: Binding) -> Sequence[str]:
        pattern = name.pattern
        assert pattern
        if pattern not in self._lists:
            self._lists[pattern] = self._expander.existing_lists(
                pattern, sources_first=self._sources_first
            )
        return self._lists[pattern].get(list_key(pattern, binding), ())

    def _required(self, name: Name, binding: Binding) -> Sequence[str]:
        assert name.pattern
        if numbers := self._existing(name, binding):
            return numbers
        raise missing(name.pattern.fill(binding | {STAR: STAR}), name, self.values)

    def _destinations(self, name: Name, binding: Binding) -> Sequence[str]:
        pattern = name.pattern
        assert pattern
        if pattern not in self._lists:
            self._lists[pattern] = self._expander.destination_lists(pattern)
        return self._lists[pattern].get(list_key(pattern, binding), ())

    def _wanted(self, call: Call, name: Name, whole: str) -> Sequence[str]:
        """The numbers for a `*` among the names that a split writes."""
        assert name.pattern
        options = call.statement.options
        if self._reverse and (runs := self.records.recall(call.index, _topic(call, name), whole)):
            return _unfolded(runs)
        if numbers := self._destinations(name, call.binding):
            return numbers
        count = len(options.sizes or options.ratio)
        if options.stack and (tensor := sliced_tensor(call.inputs[0])):
            if not self._reverse and call.transposed[0]:
                tensor = ops.transpose(tensor)
            for step in reversed(options.steps) if self._reverse else ():
                if isinstance(step, Permute):
                    tensor = ops.permute(whole, tensor, step.order, inverse=True)
            count = tensor.shape[ops.checked_axis(options.axis or 0, whole, tensor)]
        if not count or len(call.statement.left if self._reverse else call.statement.right) > 1:
            raise TokenError(
                f"nothing tells which numbers * stands for in {name.text}",
                name.token,
                "List the names, use a range such as part[0:8], or give --like.",
            )
        return _unfolded((0, count))

    def _note_lists(self, call: Call) -> None:
        for name in call.statement.left:
            if name.pattern and name.pattern.is_list:
                runs = _folded(self._existing(name, call.binding))
                self.records.note(call.index, _topic(call, name), call.right[0], runs)

    def _degree(self, value: Value, tensor: Mosaic, axis: int) -> int:
        """The shard count of the source behind a tensor that was only renamed, permuted or cast."""
        if self._source_degree is None or len(tensor.pieces) != 1:
            return 1
        piece = tensor.pieces[0]
        key = piece.source
        if key not in self._sources or isinstance(self._sources[key], Mosaic):
            key = self._keys[value.position]
        shape = tuple(self._sources[key].shape)
        layout = list(zip(shape, row_major_strides(shape), strict=True))
        for run in piece.runs:
            if run.axis == axis and (run.length, run.stride) in layout:
                return self._source_degree(key, layout.index((run.length, run.stride)))
        return 1

    @cached_property
    def _keys(self) -> list[str]:
        return list(self._sources)


def _state_suffixes(program: Program) -> tuple[str, ...]:
    """A suffix that the program spells out is part of ordinary names."""
    suffixes = SLICED_STATE + ACCUMULATORS
    if not any(suffix in program.text for suffix in suffixes):
        return suffixes
    names = [name.text for each in program.statements for name in each.left + each.right]
    return tuple(s for s in suffixes if not any(name.endswith(s) for name in names))


def _is_self_rename(statement: Statement) -> bool:
    left, options = statement.left[0], statement.options
    changes = left.transposed or options.steps or options.fused
    return statement.form is Form.MOVE and left.text == statement.right[0].text and not changes


def _check_alike(keys: list[str], inputs: list[Value], statement: Statement) -> None:
    first = inputs[0].tensors
    for key, value in zip(keys, inputs, strict=True):
        if not value.tensors and statement.form is not Form.MOVE:
            raise RefusalError(f"{key} has no data, since line {value.line} gives it no source")
        if value.tensors.keys() != first.keys():
            suffix = min(value.tensors.keys() ^ first.keys())
            has, lacks = (keys[0], key) if suffix in first else (key, keys[0])
            raise RefusalError(f"there is {has}{suffix} but no {lacks}{suffix} to join with it")


def _check_distinct(writes: Writes) -> None:
    seen = set()
    for key, _ in writes:
        if key and key in seen:
            raise RefusalError(f"the statement writes {key} more than once")
        seen.add(key)


def _topic(call: Call, name: Name) -> str:
    return f"numbers {call.statement.left.index(name)}"


def _folded(numbers: Sequence[str]) -> Shape:
    """Ascending numbers as the start and stop of each unbroken run."""
    ends: list[int] = []
    for number in map(int, numbers):
        if ends and ends[-1] == number:
            ends[-1] += 1
        else:
            ends += (number, number + 1)
    return tuple(ends)


def _unfolded(ends: Shape) -> list[str]:
    runs = list(zip(ends[::2], ends[1::2], strict=False))
    if not 0 < (count := sum(max(0, stop - start) for start, stop in runs)) <= MAX_PARTS:
        raise RefusalError(f"* may stand for 1 to {MAX_PARTS:,} names, not {count:,}")
    return [str(number) for start, stop in runs for number in range(start, stop)]
