"""The vector operations of the CPU kernels, against numpy."""

import numpy as np
import pytest
from numba import njit

from tensorweld.core.engine.cpu import vectors as v
from tensorweld.core.engine.rounding import RUN


@njit
def copy(source, target):
    for at in range(0, source.size + RUN, RUN):
        v.store(target, at, v.load(source, at))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_an_end_inside_a_vector_reads_as_zeros_and_is_not_written_past(dtype):
    source = np.arange(1, 256).astype(dtype)
    for size in (0, 1, RUN - 1, RUN, RUN + 1, 3 * RUN - 7):
        target = np.full(400, 99, dtype)
        copy(source[:size], target[: size + 5])
        assert target.tolist() == [*source[:size], *[0] * 5, *[99] * (395 - size)]


@njit
def worked(left, right, out):
    a, b = v.load(left, 0), v.load(right, 0)
    whole = v.bits_of(a) * 0x846CA68B + v.lane_numbers() >> 9
    v.store(out[0], 0, v.to_float(whole))
    v.store(out[1], 0, v.where(a > b, v.rint(a * 4), 2.5) - v.ceil(b) / (1 - v.floor(-abs(a))))
    v.store(out[2], 0, v.least(v.most(a, -1), b))
    return v.total(b), v.greatest(abs(b)), v.packed(a != a)


def test_operations_agree_with_numpy():
    a, b = np.random.default_rng(0).standard_normal((2, RUN), np.float32)
    a[:3] = 0.125, 0.375, np.nan
    out = np.empty((3, RUN), np.float32)
    total, greatest, unordered = worked(a, b, out)
    whole = (a.view(np.uint32) * np.uint32(0x846CA68B) + np.arange(RUN, dtype=np.uint32)) >> 9
    mixed = np.where(a > b, np.rint(a * 4), 2.5) - np.ceil(b) / (1 - np.floor(-abs(a)))
    np.testing.assert_array_equal(out, [whole, mixed, np.fmin(np.fmax(a, -1), b)])
    assert (total, greatest, unordered) == (pytest.approx(b.sum(), rel=1e-5), abs(b).max(), 0b100)
