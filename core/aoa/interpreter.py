"""Running statements: which names each reads and writes, and what stays alive."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from ..errors import RefusalError
from ..geometry import Mosaic, Shape
from . import operations as ops
from .degrees import Degrees, SourceDegree
from .errors import TokenError
from .expansion import Expander, follows_paddle
from .limits import MAX_NAME_LENGTH, MAX_PIECES, Budget
from .lists import Lister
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
from .patterns import Binding
from .records import Records
from .repeats import Repeater
from .syntax import Cast, Form, Name, Program, Statement
from .transform import Call, Transformer

Keys = Sequence[str]
Writes = list[tuple[str, Value]]
_MOVE = Form.MOVE  # looking up an enum's member is slow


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
        self.has_state = any(key.endswith(self.suffixes) for key in sources)
        self.values = source_values(sources, self.suffixes if self.has_state else ())
        self.records = Records(program, recorded or {})
        self.unsourced_position = len(sources)
        self.lost: list[Value] = []
        self.overwritten: list[str] = []
        self.removed: set[str] = set()
        self.idle: list[Statement] = []
        self._program, self._reverse = program, reverse
        wanted = None if like is None else {split_suffix(key, self.suffixes)[0] for key in like}
        self._expander = Expander(self.values, wanted)
        degrees = Degrees(sources, source_degree, destination_degree)
        transformer = Transformer(program, self.values, self.records, degrees)
        repeater = Repeater(transformer, self.records)
        self._transform = transformer.backward if reverse else repeater.forward
        self._pieces = Budget(MAX_PIECES + 16 * len(sources), "pieces")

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
        sources_first, lister = False, None
        if statement.is_pattern:
            sources_first = not self._reverse and follows_paddle(statement)
            bindings = self._expander.bindings(
                statement,
                () if adds else reads,
                () if removes else writes,
                sources_first=sources_first,
                unique=self._reverse,
            )
        if removes or adds or any(n.pattern and n.pattern.is_list for n in reads + writes):
            lister = Lister(self._expander, self.records, sources_first=sources_first)
            if removes:
                found = [lister.existing(reads, each, required=False)[0] for each in bindings]
                return self._remove([key for keys in found for key in keys])
            if adds:
                found = [lister.destinations(writes, each)[0] for each in bindings]
                return self._add(call, [key for keys in found for key in keys])
        if lister:
            runs = self._listed_runs(call, bindings, reads, lister)
        else:
            runs = self._plain_runs(call, bindings, reads, writes)
        made: Writes = []
        for read_keys, keys in runs:
            own = self._apply(call, read_keys, keys)
            made += own
            if sources_first:
                self._write(own, call)
        if len(made) > 1:
            _check_distinct(made)
        if not sources_first:
            self._write(made, call)
        return bool(bindings)

    def _plain_runs(
        self, call: Call, bindings: list[Binding], reads: Sequence[Name], writes: Sequence[Name]
    ) -> Iterator[tuple[Keys, Keys]]:
        """Ready `call` for each binding in turn, and give the keys that it reads and writes."""
        every = zip(bindings, _filled(reads, bindings), _filled(writes, bindings), strict=True)
        for call.binding, read_keys, keys in every:
            call.inputs = self._inputs(read_keys, reads)
            call.left, call.right = (keys, read_keys) if self._reverse else (read_keys, keys)
            yield read_keys, keys

    def _listed_runs(
        self, call: Call, bindings: list[Binding], reads: Sequence[Name], lister: Lister
    ) -> Iterator[tuple[Keys, Keys]]:
        """As `_plain_runs`, where a name holds `*`."""
        for call.binding in bindings:
            read_keys, readers = lister.existing(reads, call.binding, required=True)
            call.inputs = self._inputs(read_keys, readers)
            keys, writers = lister.parts(call, read_keys[0], reverse=self._reverse)
            call.transposed = [name.transposed for name in (writers if self._reverse else readers)]
            call.left, call.right = (keys, read_keys) if self._reverse else (read_keys, keys)
            if not self._reverse:
                lister.note(call)
            yield read_keys, keys

    def _inputs(self, keys: Keys, names: Sequence[Name]) -> list[Value]:
        try:
            return list(map(self.values.__getitem__, keys))
        except KeyError as error:
            key = error.args[0]
            name = names[keys.index(key)]
            if not key:
                problem = "cannot reverse a split that discards a part"
                raise TokenError(problem, name.token) from None
            raise missing(key, name, self.values) from None

    def _apply(self, call: Call, read_keys: Keys, keys: Keys) -> Writes:
        statement, inputs = call.statement, call.inputs
        first, options = inputs[0], statement.options
        is_move = statement.form is _MOVE
        is_rename = is_move and not (options.steps or options.fused or call.transposed[0])
        results = [first.tensors] if is_rename else self._results(call, read_keys, len(keys))
        if self._reverse or not options.keep:
            for value in inputs:
                value.read = True
                if not is_move:
                    value.kept = False
        made = []
        for number, tensors in enumerate(results):
            made.append((keys[number], Value(tensors, first.position, statement.line, inputs)))
        if is_rename and not self._reverse and keys == read_keys:
            made[0][1].kept = _is_self_rename(statement)
        return made

    def _results(self, call: Call, keys: Keys, count: int) -> list[dict[str, Mosaic]]:
        """The tensors of each output, by optimizer suffix."""
        inputs = call.inputs
        if not self.has_state:
            plain = [value.tensors[PARAMETER] for value in inputs if value.tensors]
            if len(plain) == len(inputs):
                return [{PARAMETER: made} for made in self._transformed(call, plain, False)]
        _check_alike(keys, inputs, call.statement)
        results: list[dict[str, Mosaic]] = [{} for _ in range(count)]
        for suffix, first in inputs[0].tensors.items():
            if suffix in ACCUMULATORS:
                made = [first] * count
                self.lost += [Value({suffix: value.tensors[suffix]}, -1) for value in inputs[1:]]
            else:
                tensors = [value.tensors[suffix] for value in inputs]
                made = self._transformed(call, tensors, suffix != PARAMETER)
            for result, tensor in zip(results, made, strict=True):
                result[suffix] = tensor
        return results

    def _transformed(self, call: Call, tensors: list[Mosaic], is_state: bool) -> list[Mosaic]:
        made = self._transform(call, tensors, is_state)
        for tensor in made:
            self._pieces.spend(len(tensor.pieces) or 1)
        return made

    def _write(self, writes: Writes, call: Call) -> None:
        values = self.values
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

    def _remove(self, keys: list[str]) -> bool:
        present = [key for key in keys if key in self.values]
        for key in present:
            value = self.values[key]
            value.read, value.kept = True, False
            self.lost.append(value)
        self.removed.update(present)
        return bool(present)

    def _add(self, call: Call, keys: list[str]) -> bool:
        statement = call.statement
        options = statement.options
        tensors = {}
        if options.shape is not None and not self._reverse:
            dtypes = [step.dtype for step in options.steps if isinstance(step, Cast)]
            tensors[PARAMETER] = ops.zeros(options.shape, dtypes[-1])
        if self._reverse:
            keys = [key for key in keys if key not in self.values or self.values[key].read]
        writes = [(key, Value(tensors, self.unsourced_position, statement.line)) for key in keys]
        self._write(writes, call)
        return bool(keys)


def _filled(names: Sequence[Name], bindings: list[Binding]) -> Iterator[Keys]:
    """The names' keys under each binding."""
    columns = [
        map(name.pattern.fill, bindings) if name.pattern else [name.text] * len(bindings)
        for name in names
    ]
    return zip(*columns, strict=True)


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


def _check_alike(keys: Keys, inputs: list[Value], statement: Statement) -> None:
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
