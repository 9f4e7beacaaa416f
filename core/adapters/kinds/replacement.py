"""Tensors, or rows of an embedding, that take the place of the model's own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...geometry import Shape
from ..layer import Layer, Tensor
from ..peft_config import lists_module
from ..update import Array, Context, Operation, Update
from .difference import Difference, whole_change
from .kind import Change, Direct, Kind, MisfitError, OnWeight, Site, UnusableError, forms

_WEIGHT_SLOTS = ("weight", "scale", "parameter", "set_weight", "base_weight")
_BIAS_SLOTS = ("bias", "base_bias")


@dataclass(frozen=True, slots=True)
class Replacement(OnWeight):
    tensor: Tensor

    def prepare(self, context: Context, shape: Shape) -> Replacement:
        return self

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        out = Difference(self.tensor).delta(context, rows, columns)
        out -= context.weight(rows, columns)
        return out


class _Saved(NamedTuple):
    """A context whose weight is the adapter's saved copy."""

    context: Context
    tensor: Tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.context, name)

    def weight(self, rows: slice, columns: slice) -> Array:
        return Difference(self.tensor).delta(self.context, rows, columns)


class _OnSavedUpdate(NamedTuple):
    update: Update
    tensor: Tensor

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        saved: Any = _Saved(context, self.tensor)
        return self.update.delta(saved, rows, columns)


@dataclass(frozen=True, slots=True)
class OnSaved(Direct):
    """An operation on the weight that the same layer replaces, whatever the strength."""

    operation: Operation
    tensor: Tensor

    def prepare(self, context: Context, shape: Shape) -> Update:
        saved: Any = _Saved(context, self.tensor)
        return _OnSavedUpdate(self.operation.prepare(saved, shape), self.tensor)


def on_saved(change: Change, saved: Tensor) -> Change:
    whole_weight = change.parameter == "weight" and not change.box and not change.turned
    if whole_weight and change.operation.reads_weight:
        return change._replace(operation=OnSaved(change.operation, saved))
    return change


@dataclass(frozen=True, slots=True)
class TokenRows(OnWeight):
    tensor: Tensor
    tokens: tuple[int, ...]

    def prepare(self, context: Context, shape: Shape) -> TokenRows:
        return self

    def delta(self, context: Context, rows: slice, columns: slice) -> Array:
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        out = context.empty(shape)
        out[...] = 0
        tokens = np.array(self.tokens)
        for index in np.flatnonzero((rows.start <= tokens) & (tokens < rows.stop)).tolist():
            token = self.tokens[index]
            saved = self.tensor.matrix(context, slice(index, index + 1))[:, columns]
            out[token - rows.start] = (saved - context.weight(slice(token, token + 1), columns))[0]
        return out


def saved_weight(layer: Layer) -> Tensor | None:
    return next(filter(None, map(layer.tensors.get, _WEIGHT_SLOTS)), None)


def replaces_tied_head(layer: Layer) -> bool:
    """peft loads a saved table into the model's own, but gives modules_to_save a copy."""
    own_copy = lists_module(layer.config.get("modules_to_save"), layer.name)
    return "base_weight" in layer.tensors or not own_copy or ties_weights(layer)


def ties_weights(layer: Layer) -> bool:
    return bool(layer.config.get("ensure_weight_tying"))


def _fit(layer: Layer, site: Site) -> list[Change]:
    if layer.address.flat and "set_weight" not in layer.tensors:
        raise UnusableError("Tensorweld knows no kind of adapter with a bare weight or bias")
    changes = [
        whole_change(Replacement(bias), bias, site, "bias")
        for bias in filter(None, map(layer.tensors.get, _BIAS_SLOTS))
    ]
    if weight := saved_weight(layer):
        change = whole_change(Replacement(weight), weight, site, "weight")
        changes.append(change._replace(shared=replaces_tied_head(layer), saves_rows=True))
    return changes


def _remark(layer: Layer) -> str | None:
    return "It replaces whole tensors in proportion to its strength, which ComfyUI does not."


def _fit_tokens(layer: Layer, site: Site) -> list[Change]:
    rows = layer.tensors["token_rows"]
    tokens = layer.config.get("trainable_token_indices") or layer.config.get("token_indices")
    shared = True
    if isinstance(tokens, dict):
        # peft leaves an embedding and its head tied unless their tokens differ.
        shared = len(set(map(str, tokens.values()))) == 1
        tokens = next((each for name, each in tokens.items() if layer.name.endswith(name)), None)
    if not isinstance(tokens, list) or not all(isinstance(token, int) for token in tokens):
        raise UnusableError("its configuration does not say which tokens its rows replace")
    if len(rows.shape) != 2 or not rows.shape[0] == len(tokens) == len(set(tokens)):
        raise UnusableError(f"it has {list(rows.shape)} values for {len(set(tokens))} tokens")
    if rows.shape[1:] != site.shape[1:] or min(tokens) < 0 or max(tokens) >= site.shape[0]:
        raise MisfitError(
            f"it replaces tokens {min(tokens)} to {max(tokens)} with rows of {rows.shape[1]}, "
            f"and this table is {list(site.shape)}"
        )
    return [Change(TokenRows(rows, tuple(tokens)), shared=shared, saves_rows=True)]


REPLACEMENT = Kind(
    "replacement",
    forms(" | ".join(("", *_WEIGHT_SLOTS)), " | ".join(("", *_BIAS_SLOTS))),
    _fit,
    remark=_remark,
)
TOKENS = Kind("token rows", forms("token_rows"), _fit_tokens)
