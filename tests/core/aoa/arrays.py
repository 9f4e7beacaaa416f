"""Running programs on real arrays."""

from math import prod
from typing import NamedTuple

import numpy as np

from tensorweld.core.aoa import evaluate, parse
from tensorweld.core.dtypes import DType
from tests.support.mosaics import realise


class Header(NamedTuple):
    shape: tuple
    dtype: DType = DType.F32


def numbered(shapes):
    """Arrays in which no two elements are equal."""
    arrays, start = {}, 0
    for name, shape in shapes.items():
        arrays[name] = np.arange(start, start + prod(shape), dtype=np.float32).reshape(shape)
        start += prod(shape)
    return arrays


def headers(arrays):
    return {name: Header(array.shape) for name, array in arrays.items()}


def rounded(array, dtype):
    if dtype is DType.F16:
        return array.astype(np.float16).astype(np.float32)
    if dtype is DType.BF16:
        bits = np.array(array, np.float32).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return array


def values_of(mosaic, arrays):
    result = np.zeros(mosaic.shape, np.float32)
    for piece in mosaic.pieces:
        part = realise(mosaic._replace(pieces=(piece,)), arrays, np.float32)
        for dtype in piece.casts:
            part = rounded(part, dtype)
        result += part
    return result


def run(text, arrays, **options):
    remap = evaluate(parse(text), headers(arrays), **options)
    return {name: values_of(mosaic, arrays) for name, mosaic in remap.tensors.items()}


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        assert actual[name].shape == array.shape, name
        np.testing.assert_array_equal(actual[name], array, err_msg=name)
