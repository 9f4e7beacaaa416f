"""A short, seeded run of what fuzz.py does at length."""

import random

import pytest

from tests.faults.mutation import mutated
from tests.faults.targets import TARGETS, attempt, prepare


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_gives_a_result_or_a_refusal(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    prepare(tmp_path)
    rng, (work, seeds) = random.Random(0), TARGETS[name]
    for seed in seeds:
        work(tmp_path, seed)
    turns = 30 if name == "family" else 200
    results = [attempt(name, tmp_path, mutated(rng.choice(seeds), rng)) for _ in range(turns)]
    assert any(results)


@pytest.mark.parametrize("shard", ["\\ud800", "a" * 300, "."])
def test_an_index_that_names_an_impossible_file_is_refused(shard, tmp_path):
    assert not attempt("index", tmp_path, b'{"weight_map": {"a": "%s"}}' % shard.encode())
