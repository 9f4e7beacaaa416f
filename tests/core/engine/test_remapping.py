"""The executor moves real bytes as the same steps move real arrays."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import fuse, remap
from tensorweld.core.engine import devices, gather
from tests.support.flux import exact_update, random_lora, random_weights
from tests.support.measures import assert_accurate, assert_same_tensors

CASES = sorted((Path(__file__).parents[4] / "shared" / "aoa-cases").glob("*.json"))


@pytest.fixture
def tiny_tiles(monkeypatch):
    """Small tensors cross as many tile edges as large ones do."""
    monkeypatch.setattr(devices, "_CPU_CELL", 700)
    monkeypatch.setattr(devices, "_TILE", 9000)
    monkeypatch.setattr(gather, "STRETCH", 500)


def run(tmp_path, tensors, program, loras=(), **options):
    save_file(tensors, tmp_path / "in.safetensors")
    (tmp_path / "p.aoa").write_text(program)
    out = tmp_path / "out.safetensors"
    fuse(tmp_path / "in.safetensors", loras, out, aoa=tmp_path / "p.aoa", force=True, **options)
    return load_file(out)


def random_program(rng, values):
    lines = []
    for step in range(6):
        name, new = rng.choice(sorted(values)), f"t{step}"
        value = values.pop(name)
        axis = rng.randrange(value.ndim)
        kind = rng.choice(["split", "join", "permute", "reshape"])
        if kind == "split" and value.shape[axis] > 1:
            cut = rng.randrange(1, value.shape[axis])
            sizes = [cut, value.shape[axis] - cut]
            lines.append(f'{name} -> {new}a, {new}b, axis={axis}, sizes="{sizes}"')
            values[f"{new}a"], values[f"{new}b"] = value.split(sizes, axis)
        elif kind == "join":
            lines.append(f"{name}, {name} -> {new}, axis={axis}")
            values[new] = torch.cat([value, value], axis)
        elif kind == "reshape":
            first = rng.choice([d for d in (1, 2, 3, 4, 6) if value.numel() % d == 0])
            values[new] = value.reshape(first, -1, value.shape[-1] if first == 1 else 1)
            lines.append(f'{name} -> {new}, reshape="{list(values[new].shape)}"')
        else:
            order = rng.sample(range(value.ndim), value.ndim)
            lines.append(f'{name} -> {new}, permute="{order}"')
            values[new] = value.permute(order)
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_move_weights_and_their_loras(tmp_path, tiny_tiles, seed):
    shapes = {"blocks.a.weight": (96, 60), "blocks.b.weight": (36, 120)}
    base = random_weights(shapes, torch.float16, std=1.0)
    moved = dict(base)
    program = random_program(random.Random(seed), moved)
    assert_same_tensors(run(tmp_path, base, program), moved)

    stack = [(random_lora(shapes, 3, 0.5), 0.7), (random_lora(shapes, 2, 0.5, 2, where=".a."), -1)]
    exact = {key: value.double() + exact_update(key, stack) for key, value in base.items()}
    random_program(random.Random(seed), exact)
    for key, value in run(tmp_path, base, program, stack, rounding="nearest").items():
        assert_accurate(value, exact[key])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_a_large_transpose_is_exact_under_a_small_budget(tmp_path, dtype):
    weight = torch.randint(0, 200, (2051, 2309)).to(dtype)
    assert_same_tensors(run(tmp_path, {"w": weight}, "w^T -> w", memory="64MB"), {"w": weight.T})


def test_successive_casts_each_round_and_joined_types_may_differ(tmp_path):
    a, b = torch.randn(5, 9), torch.randn(4, 9).half()
    program = """
        a -> a, dtype='bfloat16'
        a -> a, dtype='float16'
        a, b -> c, axis=0
        _ -> zeros, shape="[2,3]", dtype='float32'
    """
    expected = {"c": torch.cat([a.bfloat16().half(), b]), "zeros": torch.zeros(2, 3)}
    assert_same_tensors(run(tmp_path, {"a": a, "b": b}, program), expected)


def test_an_uneven_join_reverses_from_the_shapes_in_the_file(tmp_path):
    tensors = {"q": torch.randn(8, 4), "k": torch.randn(2, 4)}
    run(tmp_path, tensors, "q, k -> qk, axis=0")
    back = tmp_path / "back.safetensors"
    remap(tmp_path / "out.safetensors", tmp_path / "p.aoa", back, reverse=True)
    assert_same_tensors(load_file(back), tensors)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_files_equal_paddles_answers(tmp_path, path):
    case, source, start = json.loads(path.read_text()), {}, 0
    for name in sorted(case["source"]):
        empty = torch.empty(case["source"][name]["shape"])
        source[name] = torch.arange(start, start := start + empty.numel()).float().view_as(empty)
    expected = {
        name: torch.tensor(each["values"], dtype=getattr(torch, each["dtype"])).view(each["shape"])
        for name, each in case["expected"].items()
    }
    assert_same_tensors(run(tmp_path, source, case["program"]), expected)
