"""Evaluating a program: its outputs, and an account of every source key."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ..collector import collector_paused
from ..dtypes import DType
from ..errors import RefusalError
from ..geometry import Mosaic, Shape
from .degrees import SourceDegree
from .errors import AoaError, nearest
from .interpreter import Interpreter
from .losses import losses
from .namespace import PARAMETER, TensorLike, Value, split_suffix
from .syntax import Program


@dataclass(frozen=True, slots=True)
class Remap:
    """What a program makes of a checkpoint. docs/aoa.md describes the fields."""

    tensors: dict[str, Mosaic]
    dropped: tuple[str, ...]
    partly_dropped: tuple[str, ...]
    overwritten: tuple[str, ...]
    added: tuple[str, ...]
    passed: tuple[str, ...]
    idle_lines: tuple[int, ...]
    lines: Mapping[str, tuple[int, ...]]
    shapes_to_record: dict[str, Shape]


@collector_paused()
def evaluate(
    program: Program,
    sources: Mapping[str, TensorLike],
    *,
    reverse: bool = False,
    like: Mapping[str, TensorLike] | None = None,
    recorded_shapes: Mapping[str, Shape] | None = None,
    source_degree: SourceDegree | None = None,
    destination_degree: int = 1,
) -> Remap:
    excused: Collection[str] = ()
    if reverse and like is not None:
        rehearsal = _rehearse(program, like, sources)
        recorded_shapes, excused = rehearsal.records.summary(), rehearsal.removed

    def outputs_from(tensors: Mapping[str, TensorLike]) -> tuple[Interpreter, dict[str, Value]]:
        run = Interpreter(
            program,
            tensors,
            reverse=reverse,
            like=like,
            recorded=recorded_shapes,
            source_degree=source_degree,
            destination_degree=destination_degree,
        )
        run.run()
        return run, _survivors(run) if like is None else _imitating(program, run, like, excused)

    run, outputs = outputs_from(sources)
    tensors = {key: value.tensors[PARAMETER] for key, value in outputs.items() if value.tensors}
    dropped = partly_dropped = ()
    if run.lost and any(map(_is_derived, sources, sources.values())):
        # Their pieces name tensors further back, so losses are traced on stand-ins.
        plain = {key: _Header(each.shape, each.dtype) for key, each in sources.items()}
        traced, traced_outputs = outputs_from(plain)
        dropped, partly_dropped = losses(sources, traced.lost, traced_outputs)
    elif run.lost:
        dropped, partly_dropped = losses(sources, run.lost, outputs)
    return Remap(
        tensors,
        dropped,
        partly_dropped,
        overwritten=tuple(dict.fromkeys(run.overwritten)),
        added=tuple(
            key
            for key, value in outputs.items()
            if value.position == len(sources) and (key not in tensors or not tensors[key].pieces)
        ),
        passed=tuple([key for key, value in outputs.items() if not value.line and key in tensors]),
        idle_lines=tuple(sorted({statement.line for statement in run.idle})),
        lines=_Lines(outputs),
        shapes_to_record=run.records.summary(),
    )


@dataclass(frozen=True, slots=True)
class _Header:
    shape: Shape
    dtype: DType


def _is_derived(key: str, tensor: TensorLike) -> bool:
    return isinstance(tensor, Mosaic) and tensor != Mosaic.whole(key, tensor.shape, tensor.dtype)


def _rehearse(
    program: Program, like: Mapping[str, TensorLike], sources: Mapping[str, TensorLike]
) -> Interpreter:
    """A forward run on the model to imitate, which shows every size that the reverse needs."""
    run = Interpreter(program, like, like=sources)
    try:
        run.run()
    except AoaError as error:
        error.problem = f"in the model to imitate, {error.problem}"
        raise
    return run


def _survivors(run: Interpreter) -> dict[str, Value]:
    """Each output key's value, which holds that key's tensor alone."""
    alive = [item for item in run.values.items() if not item[1].read or item[1].kept]
    alive.sort(key=lambda item: item[1].position)
    if not run.has_state:
        return dict(alive)
    outputs = {}
    for name, value in alive:
        if not value.tensors or (len(value.tensors) == 1 and PARAMETER in value.tensors):
            parts = [(name, value)]
        else:
            parts = [(name + suffix, _only(value, suffix)) for suffix in value.tensors]
        for key, part in parts:
            if key in outputs:
                run.lost.append(outputs[key])
                run.overwritten.append(key)
            outputs[key] = part
    return outputs


def _only(value: Value, suffix: str) -> Value:
    return Value({PARAMETER: value.tensors[suffix]}, value.position, value.line, value.parents)


def _imitating(
    program: Program, run: Interpreter, like: Mapping[str, TensorLike], excused: Collection[str]
) -> dict[str, Value]:
    outputs = {}
    unsourced = Value({}, run.unsourced_position)
    removed = set(run.lost)
    for key, wanted in like.items():
        name, suffix = (key, PARAMETER) if key in run.values else split_suffix(key, run.suffixes)
        value = run.values.get(name)
        if value is not None and suffix in value.tensors and value not in removed:
            outputs[key] = _only(value, suffix)
            _check_shape(program, key, value, value.tensors[suffix].shape, tuple(wanted.shape))
        elif value is not None and value.position == run.unsourced_position:
            outputs[key] = Value({}, value.position, value.line)
        elif value in removed or name in excused:
            outputs[key] = unsourced
        else:
            made = (each + s for each, held in run.values.items() for s in held.tensors)
            closest = nearest(key, [each for each in made if each not in like])
            raise RefusalError(
                f"nothing makes {key} {list(wanted.shape)}, which the model to imitate has",
                file=program.name,
                remedy=(f"The nearest key is {closest}. " if closest else "")
                + f"Write `_ -> {name}` to leave it out.",
            )
    run.lost += [
        _only(value, suffix)
        for name, value in run.values.items()
        for suffix in value.tensors
        if name + suffix not in like and (not value.read or suffix)
    ]
    return outputs


def _check_shape(program: Program, key: str, value: Value, shape: Shape, wanted: Shape) -> None:
    if shape == wanted:
        return
    error = RefusalError(f"{key} is {list(shape)}, but {list(wanted)} in the model to imitate")
    if value.line:
        error = next(each for each in program.statements if each.line == value.line).locate(error)
    error.file = program.name
    raise error


class _Lines(Mapping[str, tuple[int, ...]]):
    """The lines behind each output, traced when asked for."""

    def __init__(self, outputs: Mapping[str, Value]) -> None:
        self._outputs = outputs

    def __getitem__(self, key: str) -> tuple[int, ...]:
        seen, pending = set(), [self._outputs[key]]
        while pending:
            value = pending.pop()
            if value not in seen:
                seen.add(value)
                pending += value.parents
        return tuple(sorted({value.line for value in seen} - {0}))

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)
