"""How two checkpoints differ, whatever their layouts and types."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf, prod, sqrt
from typing import NamedTuple, Unpack

import numpy as np

from ..dtypes import DType
from ..engine.lane import Lane
from ..engine.values import read_codes, read_floats
from ..engine.workers import Monitor
from ..errors import RefusalError
from ..families import open_model
from ..plan.counterparts import find_counterparts, stored_terms
from ..plan.tool_jobs import Compare
from ..storage import Stored, storage_label
from .lanes import Running, cpu_lanes, map_on_lanes
from .reports import Comparison, TensorDifference

_TILE = 1 << 21
_LANE_BYTES = 24 * _TILE


class _Sums(NamedTuple):
    differing: int
    error_squared: float
    first_squared: float
    largest: float
    not_finite: int


def compare(job: Compare, **running: Unpack[Running]) -> Comparison:
    if not job.tolerance >= 0:
        raise RefusalError(f"the tolerance must be 0 or more, not {job.tolerance:g}")
    first = open_model(job.first)
    second, found, extra = find_counterparts(first, open_model(job.second))
    ours, theirs = first.checkpoint.tensors, second.checkpoint.tensors
    shapes = {k: (ours[k].shape, m.shape) for k, m in found.items() if ours[k].shape != m.shape}
    terms = {key: stored_terms(m, theirs) for key, m in found.items() if key not in shapes}
    tiles = [(key, span) for key in terms for span in _spans(ours[key])]
    sizes = [ours[key].dtype.nbytes(len(span)) for key, span in tiles]
    works = (partial(_compare_span, ours[key], terms[key], span) for key, span in tiles)
    monitor, device = Monitor(sum(sizes), **running), cpu_lanes(job.resources, _LANE_BYTES)
    results = map_on_lanes(zip(sizes, works, strict=True), device, monitor)
    sums: dict[str, list[_Sums]] = {key: [] for key in terms}
    for (key, _), result in zip(tiles, results, strict=True):
        sums[key].append(result)
    tensors = {
        key: TensorDifference(
            (storage_label(ours[key]), storage_label((terms[key] or [ours[key]])[0])),
            sum(each.differing for each in own),
            _error(own),
            max((each.largest for each in own), default=0.0),
            sum(each.not_finite for each in own),
        )
        for key, own in sums.items()
    }
    changed = tuple(key for key, each in tensors.items() if _is_changed(each, job.tolerance))
    missing = tuple(key for key in ours if key not in found)
    return Comparison(
        first=first.checkpoint.name,
        second=second.checkpoint.name,
        same=not (missing or extra or shapes or changed),
        error=_error([each for key in sums if ours[key].dtype.is_weight for each in sums[key]]),
        only_in_first=missing,
        only_in_second=extra,
        shapes=shapes,
        changed=changed,
        tensors=tensors,
        seconds=monitor.seconds,
    )


def _is_changed(found: TensorDifference, tolerance: float) -> bool:
    is_past = not tolerance or found.error > tolerance or found.not_finite > 0
    return found.differing > 0 and is_past


def _error(sums: Sequence[_Sums]) -> float:
    error, first = sum(s.error_squared for s in sums), sum(s.first_squared for s in sums)
    return sqrt(error / first) if first else inf if error else 0.0


def _spans(tensor: Stored) -> Iterator[range]:
    whole = range(prod(tensor.shape))
    return (whole[start : start + _TILE] for start in whole[::_TILE])


def _compare_span(first: Stored, terms: Sequence[Stored], span: range, lane: Lane) -> _Sums:
    from .difference_kernel import difference_sums

    ours, theirs = _values(lane, first, span), _values(lane, terms[0], span)
    for term in terms[1:]:
        theirs += _values(lane, term, span)
    if ours.dtype == theirs.dtype == np.float32:
        return _Sums(*difference_sums(ours, theirs))
    sums = _Sums(*difference_sums(ours.astype(np.float64), theirs.astype(np.float64)))
    # Large integers that differ may be one float64.
    is_whole = ours.dtype.kind in "iu" and ours.dtype == theirs.dtype
    return sums._replace(differing=int(np.count_nonzero(ours != theirs))) if is_whole else sums


def _values(lane: Lane, tensor: Stored, span: range) -> np.ndarray:
    dtype = tensor.dtype
    if dtype.is_weight:
        return read_floats(lane, tensor, span)
    if dtype is DType.C64 or dtype.bits < 8:
        raise RefusalError(f"Tensorweld cannot compare {dtype.label} values")
    codes = read_codes(lane, tensor, span).copy()
    return codes.view(dtype.torch_name) if hasattr(np, dtype.torch_name) else codes
