"""Other models as patches on the first one, so that a merge runs as a fuse does."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import isfinite, prod
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from ..adapters import is_adapter
from ..adapters.layer import as_matrix
from ..adapters.update import Operation
from ..dtypes import DType
from ..errors import RefusalError, naming_file
from ..families import Model, open_model
from ..geometry import Mosaic, Shape, whole_box
from ..units import counted
from .blocks import blocks_of
from .counterparts import Counterparts, Foreign, find_counterparts
from .merge_maths import Differences, Slerp, Source, Sparse
from .model_edits import METHODS, Merge, MergeEntry
from .patches import Patch

MERGED = -1
"""What a merge's patches have in place of a LoRA's index."""

_TOKEN_TABLE = re.compile(r"(embed_tokens|wte|word_embeddings|lm_head|token_embedding)\.\w+$")
_LONG_ROW = 1 << 18
_SHARES = ("sum", "slerp")


class Merged(NamedTuple):
    """`others` are the models that the patches read."""

    patches: tuple[Patch, ...] = ()
    others: Mapping[Path, Model] = MappingProxyType({})
    notes: tuple[str, ...] = ()

    def watching(self, model: Model) -> Model:
        """With the others' files among its own, so that a job notices if one changes."""
        files = tuple(file for other in self.others.values() for file in other.checkpoint.files)
        checkpoint = replace(model.checkpoint, files=model.checkpoint.files + files)
        return replace(model, checkpoint=checkpoint) if files else model


def merge_patches(
    model: Model, merge: Merge, seed: int = 0, spared: Collection[str] = ()
) -> Merged:
    """The keys in `spared` stay as the model has them."""
    _check(merge)
    first_weight, *weights = _weights(merge)
    paths = [*(entry.path for entry in merge.models), *filter(None, [merge.base])]
    others = [open_model(path) for path in paths]
    for each in (model, *others):
        if is_adapter(each.checkpoint):
            remedy = "Add it with --lora, or combine LoRAs with `tensorweld lora merge`."
            raise RefusalError(
                "this is a LoRA, not a model", file=each.checkpoint.path, remedy=remedy
            )
    notes: list[str] = []
    found = [_usable(model, find_counterparts(model, each), merge, notes) for each in others]
    by_key = [_by_key(model, *each) for each in zip(merge.models, weights, strict=True)]
    patches, unmerged, partial = [], [], []
    for key, stored in model.checkpoint.tensors.items():
        held = [each.tensors.get(key) for each in found]
        if not any(held[: len(weights)]) or (merge.base and not held[-1]) or 0 in stored.shape:
            continue
        if key in spared:
            continue
        dtypes = {each.dtype for each in (stored, *filter(None, held))}
        if DType.F64 in dtypes and len(stored.shape) > 1 and not merge.skip_mismatched:
            remedy = "Save the model in fp32, or keep the first model's with --skip-mismatched."
            raise RefusalError(f"{key} is fp64, which cannot be merged", remedy=remedy)
        if not all(dtype.is_weight for dtype in dtypes):
            unmerged.append(key)
            continue
        shapes = {stored.shape, *(each.shape for each in held if each)}
        shape = tuple(map(min, zip(*shapes, strict=True)))
        if len(shapes) > 1:
            partial.append(key)
        sources = [
            mosaic and Foreign(_frame(mosaic, shape), other)
            for mosaic, other in zip(held, others, strict=True)
        ]
        weighted = [(s, w[key]) for s, w in zip(sources, by_key, strict=False) if s and w[key]]
        base = sources[-1] if merge.base else None
        if operation := _operation(merge, first_weight, weighted, base, f"{seed}:{key}"):
            frame = _frame(Mosaic.whole(key, stored.shape, stored.dtype), shape)
            patches.append(Patch(operation, frame, 1.0, MERGED, key, model.component_of(key).role))
    if unmerged:
        notes.append(f"Not weights, so kept from the first model: {listed(unmerged)}.")
    if partial:
        notes.append(f"Merged over the rows and channels that all models have: {listed(partial)}.")
    return Merged(tuple(patches), dict(zip(paths, others, strict=True)), tuple(notes))


def listed(keys: Sequence[str]) -> str:
    more = f" and {counted(len(keys) - 3, 'other')}" if len(keys) > 3 else ""
    return ", ".join(keys[:3]) + more


def _check(merge: Merge) -> None:
    if merge.method not in METHODS:
        remedy = f"Choose from {', '.join(METHODS)}."
        raise RefusalError(f"there is no merge method {merge.method!r}", remedy=remedy)
    count = len(merge.models) + 1
    if count < 2 or (merge.method == "slerp" and count > 2):
        amount = "two" if merge.method == "slerp" else "two or more"
        raise RefusalError(f"{merge.method} merges {amount} models, not {count}")
    if merge.method in _SHARES and merge.base:
        remedy = "Choose add-difference, ties or dare, or leave the base out."
        raise RefusalError(f"{merge.method} uses no base model", file=merge.base, remedy=remedy)
    if merge.method == "add-difference" and not merge.base:
        remedy = "Name the model to subtract with --base."
        raise RefusalError("add-difference needs a base model", remedy=remedy)
    takes_weight = merge.method in _SHARES or (merge.base and merge.method != "add-difference")
    if not takes_weight and merge.first_weight not in (None, 1):
        remedy = "Give weights to the other models only."
        raise RefusalError(f"{merge.method} adds to the first model as it is", remedy=remedy)
    if not 0 < merge.density <= 1:
        raise RefusalError(f"the density must be above 0 and at most 1, not {merge.density:g}")


def _weights(merge: Merge) -> list[float]:
    """Each model's, the first one's included. Those of a sum or SLERP add up to 1."""
    given = [merge.first_weight, *(entry.weight for entry in merge.models)]
    stated = [weight for weight in given if weight is not None]
    if not all(map(isfinite, stated)):
        raise RefusalError("a model's weight must be a number")
    if merge.method not in _SHARES:
        return [1.0 if weight is None else weight for weight in given]
    total = sum(stated)
    if unstated := given.count(None):
        return [(1 - total) / unstated if weight is None else weight for weight in given]
    if abs(total) < 1e-9:
        remedy = "To add one model's difference from another, use add-difference."
        raise RefusalError("the weights add up to zero", remedy=remedy)
    return [weight / total for weight in stated]


def _by_key(model: Model, entry: MergeEntry, weight: float) -> dict[str, float]:
    keys = model.checkpoint.tensors
    if not entry.blocks:
        return dict.fromkeys(keys, weight)
    with naming_file(entry.path):
        multipliers = blocks_of(model).multipliers(entry.blocks, keys)
    return {key: weight * each for key, each in zip(keys, multipliers, strict=True)}


def _usable(model: Model, found: Counterparts, merge: Merge, notes: list[str]) -> Counterparts:
    """Without the tensors whose shapes rule a merge out."""
    ours, other = model.checkpoint.tensors, found.other.checkpoint
    wrong = [k for k, each in found.tensors.items() if not _overlaps(model, k, each.shape)]
    fitting = found.tensors.keys() - set(wrong)
    # Models of two families may well share a VAE or a text encoder.
    main = model.components[0]
    has_rival = main.family and found.other.components[0].role == main.role
    judged = [main] if has_rival else model.components
    if not any(2 * len(fitting.intersection(c.keys)) > len(c.keys) for c in judged):
        titles = f" ({found.other.title} and {model.title})" if model.title else ""
        raise RefusalError(
            f"only {len(fitting):,} of the {len(ours):,} tensors of {model.checkpoint.name} are "
            f"here in the same shape{titles if found.other.title else ''}",
            file=other.path,
            remedy="Use models of the same family and size.",
        )
    if wrong and not merge.skip_mismatched:
        key = wrong[0]
        raise RefusalError(
            f"the shapes differ in {counted(len(wrong), 'tensor')}: {key} is "
            f"{list(found.tensors[key].shape)} here and {list(ours[key].shape)} in "
            f"{model.checkpoint.name}",
            file=other.path,
            remedy="Leave those tensors out (--skip-mismatched) to do the rest.",
        )
    for keys, fate in (
        (wrong, f"Another shape in {other.name}, so not taken from it"),
        ([key for key in ours if key not in found.tensors], f"Not in {other.name}"),
        (found.extra, f"Only in {other.name}, so left out"),
    ):
        if keys:
            notes.append(f"{fate}: {listed(keys)}.")
    return found._replace(tensors={key: found.tensors[key] for key in fitting})


def _overlaps(model: Model, key: str, shape: Shape) -> bool:
    """An inpainting model has more input channels, and a tuned one may have more tokens."""
    own = model.checkpoint.tensors[key].shape
    if len(own) != len(shape) or 0 in shape:
        return own == shape
    differing = [axis for axis in range(len(own)) if own[axis] != shape[axis]]
    if differing == [1]:
        return model.component_of(key).may_widen(key)
    return not differing or (differing == [0] and bool(_TOKEN_TABLE.search(key)))


def _frame(mosaic: Mosaic, shape: Shape) -> Mosaic:
    rows, columns = as_matrix(shape)
    if columns > _LONG_ROW:  # stacked experts
        rows, columns = prod(shape[:-1]), shape[-1]
    return mosaic.crop(whole_box(shape)).reshape((rows, columns))


def _operation(
    merge: Merge,
    first_weight: float,
    weighted: Sequence[tuple[Foreign, float]],
    base: Source,
    seed: str,
) -> Operation | None:
    if not weighted:
        return None
    if merge.method == "slerp":
        return Slerp(*weighted[0])
    if merge.method in ("sum", "add-difference"):
        return Differences(tuple(weighted), base)
    models = (*([(None, first_weight)] if base else []), *weighted)
    seeds = () if merge.method == "ties" else tuple(f"{seed}:{n}" for n in range(len(models)))
    return Sparse(models, base, merge.density, merge.method != "dare", seeds)
