import random
from math import prod

import numpy as np
import pytest

from tensorweld.core.dtypes import DType
from tensorweld.core.geometry import Mosaic, concat, flat_boxes, flat_span, invert
from tests.support.mosaics import realise


def random_shape(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([d for d in range(1, size + 1) if size % d == 0]))
        size //= shape[-1]
    return (*shape, size)


def random_steps(rng):
    sources = {}

    def fresh(shape):
        name = f"s{len(sources)}"
        sources[name] = np.arange(prod(shape)).reshape(shape) + 100_000 * len(sources) + 1
        return Mosaic.whole(name, shape, DType.I64), sources[name]

    mosaic, array = fresh(random_shape(rng, rng.choice([24, 36, 60, 64, 210])))
    for _ in range(7):
        axis = rng.randrange(array.ndim)
        match rng.choice(["slice", "permute", "reshape", "reshape", "concat"]):
            case "slice":
                start = rng.randrange(array.shape[axis] // 2 + 1)
                wanted = range(start, rng.randint(start + 1, array.shape[axis]))
                mosaic, array = mosaic.slice(axis, wanted), array.take(wanted, axis)
            case "permute":
                order = rng.sample(range(array.ndim), array.ndim)
                mosaic, array = mosaic.permute(order), array.transpose(order)
            case "reshape":
                shape = random_shape(rng, array.size)
                mosaic, array = mosaic.reshape(shape), array.reshape(shape)
            case "concat" if array.size < 300:
                other, values = fresh((*array.shape[:axis], 2, *array.shape[axis + 1 :]))
                mosaic, array = concat([other, mosaic], axis), np.concatenate([values, array], axis)
    return mosaic, array, sources


@pytest.mark.parametrize("seed", range(4))
def test_random_steps_equal_numpy_and_invert_back(seed):
    rng = random.Random(seed)
    for _ in range(150):
        mosaic, array, sources = random_steps(rng)
        np.testing.assert_array_equal(realise(mosaic, sources), array)
        for name, source in sources.items():
            pieces = [
                part
                for piece in mosaic.pieces
                if piece.source == name
                for part in invert(piece, "result", mosaic.shape, source.shape)
            ]
            back = realise(Mosaic(source.shape, DType.I64, tuple(pieces)), {"result": array})
            np.testing.assert_array_equal(back, np.where(np.isin(source, array), source, 0))


def test_reordering_heads_is_one_piece():
    weight = Mosaic.whole("q", (4096, 4096), DType.BF16)
    rotary = weight.reshape((32, 2, 64, 4096)).permute((0, 2, 1, 3)).reshape((4096, 4096))
    assert len(rotary.pieces) == 1
    assert not rotary.is_run
    assert weight.slice(0, range(5, 9)).reshape((2, 8192)).is_run


def test_flat_boxes_cover_a_span_in_order():
    rng = random.Random(0)
    for _ in range(200):
        shape = random_shape(rng, 120)
        start, stop = sorted(rng.sample(range(121), 2))
        covered = [
            i for box in flat_boxes(shape, range(start, stop)) for i in flat_span(box, shape)
        ]
        assert covered == list(range(start, stop))
