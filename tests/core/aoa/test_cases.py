"""Answers recorded from Paddle's engine."""

import json
from pathlib import Path

import numpy as np
import pytest

from tensorweld.core.aoa import AoaError, evaluate, parse
from tests.core.aoa.arrays import assert_same, headers, numbered, run, values_of

CASES = sorted((Path(__file__).parents[4] / "shared" / "aoa-cases").glob("*.json"))
each_case = pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)


def load(path):
    case = json.loads(path.read_text())
    arrays = numbered({name: case["source"][name]["shape"] for name in sorted(case["source"])})
    expected = {
        name: np.array(tensor["values"], np.float32).reshape(tensor["shape"])
        for name, tensor in case["expected"].items()
    }
    return case, arrays, expected


@each_case
def test_equals_paddle(path):
    case, arrays, expected = load(path)
    assert_same(run(case["program"], arrays), expected)
    assert_same(run(case["program"], arrays, like=headers(expected)), expected)
    tensors = evaluate(parse(case["program"]), headers(arrays)).tensors
    assert {name: tensor.dtype.torch_name for name, tensor in tensors.items()} == {
        name: tensor["dtype"] for name, tensor in case["expected"].items()
    }


@each_case
@pytest.mark.parametrize("knowledge", ["recorded", "like"])
def test_reverse_restores_the_source(path, knowledge):
    case, arrays, _ = load(path)
    program = parse(case["program"])
    forward = evaluate(program, headers(arrays))
    known = {"recorded_shapes": forward.shapes_to_record}
    if knowledge == "like":
        known = {"like": headers(arrays)}
    if " dtype=" in case["program"]:
        with pytest.raises(AoaError, match="cannot reverse the cast"):
            evaluate(program, forward.tensors, reverse=True, **known)
        return
    back = evaluate(program, forward.tensors, reverse=True, **known)
    restored = {name: values_of(tensor, arrays) for name, tensor in back.tensors.items()}
    assert_same(restored, {k: v for k, v in arrays.items() if k not in forward.dropped})
