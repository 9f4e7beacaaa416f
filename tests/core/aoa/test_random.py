"""Random programs against the same steps on real arrays, and the queries on their results."""

import random

import numpy as np
import pytest

from tensorweld.core.aoa import (
    destinations_of,
    evaluate,
    parse,
    shard_box,
    slice_table,
    slices_of,
)
from tensorweld.core.dtypes import DType
from tensorweld.core.errors import RefusalError
from tensorweld.core.geometry import Mosaic
from tests.core.aoa.arrays import Header, assert_same, headers, numbered, rounded, run
from tests.support.mosaics import realise


def random_program(rng, *, lossless):
    """A program, its source and its outputs. A lossless one reads each value once."""
    source = numbered(
        {f"s{n}": tuple(rng.choices([1, 2, 4, 6], k=rng.randint(1, 3))) for n in range(4)}
    )
    if not lossless:
        source = {name: array * 37 for name, array in source.items()}
    values, live, lines = dict(source), set(source), []
    for number in range(rng.randint(1, 8)):
        pool = sorted(live if lossless else values)
        name = rng.choice(pool)
        flip = rng.random() < 0.3
        array = values[name].T if flip else values[name]
        reads, left = [name], [name + "^T" * flip]
        axis = rng.randrange(-array.ndim, array.ndim)
        kind = rng.choice(["move", "split", "split", "concat", "concat", "stack"])
        attributes, results = [f"axis={axis}"], [array]
        if kind == "split" and array.shape[axis] > 1:
            cuts = sorted(rng.sample(range(1, array.shape[axis]), min(2, array.shape[axis] - 1)))
            results = np.split(array, cuts, axis)
            attributes.append(f'sizes="{[part.shape[axis] for part in results]}"')
        elif kind in ("concat", "stack"):
            join, parts = np.stack if kind == "stack" else np.concatenate, [array]
            for other in rng.sample(pool, len(pool)):
                if len(parts) < 3 and (other != name or not lossless):
                    try:
                        join([array, values[other]], axis)
                    except ValueError:
                        continue
                    parts.append(values[other])
                    reads.append(other)
                    left.append(other)
            results = [join(parts, axis)]
            attributes = [f"stack={axis}"] if kind == "stack" else attributes
        for step in rng.choices(["permute", "reshape", "cast"], k=rng.randrange(3)):
            if step == "permute":
                order = rng.sample(range(results[0].ndim), results[0].ndim)
                attributes.append(f'permute="{order}"')
                results = [part.transpose(order) for part in results]
            elif step == "reshape":
                rows = rng.choice(
                    [n for n in (1, 2, 3, 4) if all(p.size % n == 0 for p in results)]
                )
                shape = rng.choice([[rows, -1], [-1, rows], [-1]])
                attributes.append(f'reshape="{shape}"')
                results = [part.reshape(shape) for part in results]
            elif not lossless:
                attributes.append("dtype='bfloat16', dtype='float32'")
                results = [rounded(part, DType.BF16) for part in results]
        live -= set(reads)
        free = sorted(set(values) - live if lossless else values)
        fresh = [f"t{number}_{part}" for part in range(len(results))]
        right = rng.sample(fresh + free[:2], len(results))
        if len(right) == len(left) == 1 and right == left:
            right = fresh  # `a -> a` pins a name, which has its own test.
        values |= zip(right, results, strict=True)
        live |= set(right)
        lines.append(f"{', '.join(left)} -> {', '.join(right + attributes)}")
    return "\n".join(lines), source, {name: values[name] for name in live}


@pytest.mark.parametrize("seed", range(10))
def test_programs_equal_numpy(seed):
    rng = random.Random(seed)
    for _ in range(25):
        text, source, expected = random_program(rng, lossless=False)
        assert_same(run(text, source), expected)


@pytest.mark.parametrize("seed", range(10))
def test_losses_are_those_of_the_arrays(seed):
    rng = random.Random(seed)
    for _ in range(25):
        text, source, outputs = random_program(rng, lossless=True)
        gone = rng.choice(sorted(outputs))
        left = {value for name in outputs.keys() - {gone} for value in outputs[name].flat}
        remap = evaluate(parse(f"{text}\n{gone} -> _"), headers(source))
        share = {name: np.mean([v in left for v in array.flat]) for name, array in source.items()}
        assert remap.dropped == tuple(name for name in source if share[name] == 0)
        assert remap.partly_dropped == tuple(name for name in source if 0 < share[name] < 1)


@pytest.mark.parametrize("seed", range(10))
def test_lossless_programs_reverse(seed):
    rng = random.Random(seed)
    for _ in range(25):
        text, source, outputs = random_program(rng, lossless=True)
        recorded = evaluate(parse(text), headers(source)).shapes_to_record
        assert_same(run(text, outputs, reverse=True, recorded_shapes=recorded), source)
        assert_same(run(text, outputs, reverse=True, like=headers(source)), source)
        try:
            unaided = run(text, outputs, reverse=True)
        except RefusalError as error:
            assert "nothing tells" in str(error)
        else:
            assert_same(unaided, source)


def random_box(rng, shape):
    return tuple(slice(*sorted(rng.sample(range(length + 1), 2))) for length in shape)


def cut(array, box):
    return array[tuple(slice(span.start, span.stop) for span in box)]


def carried(found, source, outputs):
    """The values that a slice moves, once its boxes are seen to hold them."""
    placed = realise(
        Mosaic(found.destination_shape, DType.F32, (found.piece,)),
        {found.source: source[found.source] + 1},
    )
    values = outputs[found.destination][placed > 0]
    np.testing.assert_array_equal(values, placed[placed > 0] - 1)
    taken = cut(source[found.source], found.source_box)
    filled = cut(outputs[found.destination], found.destination_box)
    if found.permutation is not None:
        np.testing.assert_array_equal(taken.transpose(found.permutation), filled)
    elif not found.interleaved:
        assert sorted(taken.flat) == sorted(filled.flat)
    assert set(values) <= set(taken.flat) & set(filled.flat)
    return list(values)


@pytest.mark.parametrize("seed", range(10))
def test_queries_name_exactly_the_elements_in_a_box(seed):
    rng = random.Random(seed)
    for _ in range(15):
        text, source, outputs = random_program(rng, lossless=True)
        shapes = headers(source)
        tensors = evaluate(parse(text), shapes).tensors
        for name, array in outputs.items():
            box = random_box(rng, array.shape)
            slices = slices_of(name, tensors[name], shapes, box)
            moved = [value for found in slices for value in carried(found, source, outputs)]
            assert sorted(moved) == sorted(array[box].flat)
            if "reshape" not in text and "stack" not in text:
                assert not any(found.reshaped for found in slices)
        for name, array in source.items():
            box = random_box(rng, array.shape)
            slices = destinations_of(name, tensors, shapes, box)
            moved = [value for found in slices for value in carried(found, source, outputs)]
            assert sorted(moved) == sorted(array[box].flat)


def test_slices_read_as_text():
    shapes = {"qkv": Header((12, 4)), "b": Header((6,))}
    text = "qkv^T -> q, kv, axis=1, ratio='[1,2]', dtype='bfloat16'\nb -> c, reshape='[2,3]'"
    tensors = evaluate(parse(text), shapes).tensors
    assert list(map(str, slice_table(tensors, shapes))) == [
        "qkv[0:4, :] -> q (transpose, bf16)",
        "qkv[4:12, :] -> kv (transpose, bf16)",
        "b -> c (reshape)",
    ]
    (shard,) = slices_of("kv", tensors["kv"], shapes, shard_box((4, 8), 1, 2, 3))
    assert str(shard) == "qkv[10:12, :] -> kv[:, 6:8] (transpose, bf16)"
    with pytest.raises(RefusalError, match="nearest key is qkv"):
        destinations_of("qvk", tensors, shapes)
    with pytest.raises(RefusalError, match=r"qkv \[12, 4\] has no"):
        destinations_of("qkv", tensors, shapes, (range(13),))
