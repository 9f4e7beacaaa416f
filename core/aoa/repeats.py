"""Reusing a statement's geometry: a model's layers and experts differ in their names alone."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ..dtypes import DType
from ..geometry import Mosaic, Piece, Shape
from .records import Records
from .syntax import Form, LengthOf
from .transform import Call, Transformer

_MAX_LAYOUTS = 1024
_new = tuple.__new__


class _Outcome(NamedTuple):
    """Outputs whose pieces name an input by its position, and the notes by their output's."""

    tensors: list[tuple[Shape, DType, list[tuple[int, tuple]]]]
    notes: list[tuple[str, int, Shape]]


class Repeater:
    """`Transformer.forward`, worked out once for each layout of single-piece inputs."""

    def __init__(self, transformer: Transformer, records: Records) -> None:
        self._transformer = transformer
        self._records = records
        self._outcomes: dict[Hashable, _Outcome] = {}

    def forward(self, call: Call, tensors: list[Mosaic], is_state: bool) -> list[Mosaic]:
        statement = call.statement
        # The program keeps its options alive, and statements that spell them alike share them.
        layout = [
            id(statement.options),
            statement.form,
            len(call.right),
            is_state,
            *call.transposed,
        ]
        sources = []
        for shape, dtype, pieces in tensors:
            if len(pieces) != 1:
                return self._work_out(call, tensors, is_state)
            sources.append(pieces[0][:1])
            layout += (shape, dtype, pieces[0][1:])
        key = tuple(layout)
        outcome = self._outcomes.get(key)
        if outcome is None:
            made = self._work_out(call, tensors, is_state)
            is_general = len(set(sources)) == len(sources) and _ignores_names(call)
            if is_general and len(self._outcomes) < _MAX_LAYOUTS:
                self._outcomes[key] = _outcome(call, made, sources)
            return made
        for topic, output, value in outcome.notes:
            self._records.note(call.index, topic, call.right[output], value)
        made = []
        for shape, dtype, parts in outcome.tensors:
            pieces = tuple([_new(Piece, sources[index] + rest) for index, rest in parts])
            made.append(_new(Mosaic, (shape, dtype, pieces)))
        return made

    def _work_out(self, call: Call, tensors: list[Mosaic], is_state: bool) -> list[Mosaic]:
        call.notes = []
        made = self._transformer.forward(call, tensors, is_state)
        for topic, name, value in call.notes:
            self._records.note(call.index, topic, name, value)
        return made


def _ignores_names(call: Call) -> bool:
    """Other tensors' lengths and a source's degree are looked up by name."""
    options = call.statement.options
    if options.fused and call.statement.form is not Form.JOIN:
        return False
    return "" not in call.right and not any(isinstance(size, LengthOf) for size in options.sizes)


def _outcome(call: Call, made: list[Mosaic], sources: list[tuple[str]]) -> _Outcome:
    inputs = {source: index for index, (source,) in enumerate(sources)}
    outputs = {name: index for index, name in enumerate(call.right)}
    return _Outcome(
        [
            (shape, dtype, [(inputs[piece.source], piece[1:]) for piece in pieces])
            for shape, dtype, pieces in made
        ],
        [(topic, outputs[name], value) for topic, name, value in call.notes],
    )
