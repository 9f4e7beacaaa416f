import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import CancelledError, RefusalError
from tensorweld.core.adapters import open_adapter
from tensorweld.core.analysis import Survey, products, spectrum_of
from tensorweld.core.engine.executor import execute
from tensorweld.core.families import open_model
from tensorweld.core.plan.match import match_adapter
from tensorweld.core.plan.planner import make_plan
from tensorweld.core.plan.recipe import LoraEntry, Recipe
from tests.support.adapters import factors
from tests.support.flux import exact_update, random_lora

QKV = "double_blocks.0.img_attn.qkv.weight"
KOHYA_QKV = "lora_unet_double_blocks_0_img_attn_qkv"
PEFT = ("lora_B.weight", "lora_A.weight")


def small(tensors):
    return {key: 0.05 * value for key, value in tensors.items()}


def split_lora(*parts):
    """Named as diffusers has it, so each layer is a third of the model's qkv."""
    modules = (f"transformer.transformer_blocks.0.attn.to_{part}" for part in parts)
    return small({k: v for m in modules for k, v in factors(m, 64, 64, 3, PEFT)[0].items()})


def loha():
    shapes = {"a": (192, 2), "b": (2, 64)}
    return {
        f"{KOHYA_QKV}.hada_w{n}_{side}": 0.2 * torch.randn(shape)
        for n in (1, 2)
        for side, shape in shapes.items()
    }


def dora():
    magnitude = {f"{KOHYA_QKV}.dora_scale": 0.1 + 0.1 * torch.rand(192, 1)}
    return small(factors(KOHYA_QKV, 192, 64)[0]) | magnitude


def stack_on(path, loras, strengths):
    entries = []
    for number, (lora, strength) in enumerate(zip(loras, strengths, strict=True)):
        save_file(lora, file := path.with_name(f"lora{number}.safetensors"))
        entries.append(LoraEntry(file, strength))
    model = open_model(path)
    matches = [match_adapter(model, open_adapter(entry.path)) for entry in entries]
    return SimpleNamespace(
        model=model, matches=matches, entries=entries, survey=Survey(model, matches)
    )


def measured_ratios(stack, entries):
    """From an fp32 fused file."""
    path = stack.model.checkpoint.path
    recipe = Recipe(path, tuple(entries), path.with_name("f.safetensors"), dtype="fp32", force=True)
    matches = [m for m, entry in zip(stack.matches, entries, strict=True) if entry.enabled]
    execute(make_plan(recipe, stack.model, matches))
    base, fused = load_file(path), load_file(recipe.output)
    pairs = ((base[key].double(), fused[key].double()) for key in stack.survey.keys)
    return np.array([float((new - old).norm() / old.norm()) for old, new in pairs])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_figures_equal_those_of_an_fp32_fused_file(job):
    loras = [job.factors, split_lora("q", "k"), split_lora("k", "v"), loha()]
    stack = stack_on(job.model, loras, [0.8, -1.5, 2, 0.6])
    assert np.isnan(stack.survey.impact(stack.entries).ratios).all()
    stack.survey.measure()
    first, *others = stack.entries

    for entries in (stack.entries, [replace(first, enabled=False), *others]):
        impact = stack.survey.impact(entries)
        np.testing.assert_allclose(impact.ratios, measured_ratios(stack, entries), rtol=1e-4)
        assert not impact.approximate.any() and not impact.provisional.any()
    alone = [replace(entry, enabled=at == 1) for at, entry in enumerate(stack.entries)]
    np.testing.assert_allclose(
        stack.survey.impact(stack.entries, only=1).ratios, measured_ratios(stack, alone), rtol=1e-4
    )


def test_fused_lora_on_a_split_model_gives_each_tensor_a_cell(job):
    from tensorweld.core import convert

    split = job.model.with_name("split.safetensors")
    convert(job.model, split, layout="diffusers")
    stack = stack_on(split, [job.factors, split_lora("k")], [1, 3])
    stack.survey.measure()

    impact = stack.survey.impact(stack.entries)

    np.testing.assert_allclose(impact.ratios, measured_ratios(stack, stack.entries), rtol=1e-4)
    [section] = stack.survey.sections
    assert section.rows == tuple(f"{k}_blocks.{n}" for k in ("double", "single") for n in (0, 1))
    assert sorted(section.cells[section.cells >= 0]) == list(range(len(stack.survey.keys)))
    key = "transformer_blocks.0.attn.to_k.weight"
    [(row, column)] = np.argwhere(stack.survey.sections[0].cells == stack.survey.keys.index(key))
    assert section.columns[column] == "img_attn.qkv · to_k"
    assert impact.grid(section)[row, column] == np.nanmax(impact.ratios)


def test_dora_after_another_lora_is_approximate_until_measured_exactly(job):
    stack = stack_on(job.model, [job.factors, dora()], [8, 0.7])
    survey, entries = stack.survey, stack.entries
    survey.measure()
    truth = measured_ratios(stack, entries)

    rough = survey.impact(entries)
    assert [survey.keys[at] for at in np.flatnonzero(rough.approximate)] == [QKV]
    assert not np.allclose(rough.ratios, truth, rtol=1e-2)
    survey.measure_exactly(entries)
    np.testing.assert_allclose(survey.impact(entries).ratios, truth, rtol=1e-4)
    assert not survey.impact(entries).approximate.any()
    assert survey.impact([entries[0], replace(entries[1], strength=1)]).approximate.any()
    alone = [replace(entries[0], strength=0), entries[1]]
    assert not survey.impact(alone).approximate.any()
    np.testing.assert_allclose(
        survey.impact(alone).ratios, measured_ratios(stack, alone), rtol=1e-4
    )


def test_overlap_is_the_cosine_of_the_weighted_updates(job):
    other = random_lora(job.shapes, seed=5)
    other |= {key: value for key, value in job.factors.items() if "single_blocks.1" in key}
    stack = stack_on(job.model, [job.factors, other], [1, -0.5])
    stack.survey.measure()

    overlap = stack.survey.overlap(stack.entries)

    ours, theirs = (
        torch.cat([exact_update(key, [item]).flatten() for key in stack.survey.keys])
        for item in ((job.factors, 1), (other, -0.5))
    )
    assert overlap.cosines[0, 1] == pytest.approx(
        torch.cosine_similarity(ours, theirs, 0).item(), 1e-4
    )
    by_block = dict(zip(overlap.blocks, overlap.by_block[:, 0, 1], strict=True))
    assert by_block["single_blocks.1"] == pytest.approx(-1)
    assert abs(by_block["single_blocks.0"]) < 0.1


def test_cache_serves_a_reordered_stack_but_not_a_changed_file(job, monkeypatch):
    stack = stack_on(job.model, [job.factors, split_lora("q")], [1, 2])
    stack.survey.measure()
    expected = stack.survey.impact(stack.entries).ratios
    with monkeypatch.context() as patch:
        for name in ("inner_products", "squared_norm"):
            patch.delattr(products, name)
        again = Survey(stack.model, [None, *stack.matches[::-1]])
        again.measure()
    entries = [stack.entries[0], *stack.entries[::-1]]
    np.testing.assert_allclose(again.impact(entries).ratios, expected)

    changed = stack_on(job.model, [random_lora(job.shapes, size=0.003)], [1])
    changed.survey.measure()
    ratios = changed.survey.impact(changed.entries).ratios
    np.testing.assert_allclose(ratios, measured_ratios(changed, changed.entries), rtol=1e-4)


def test_cancelled_pass_keeps_what_it_has(job):
    stack, cancel = stack_on(job.model, [job.factors], [1]), threading.Event()
    with pytest.raises(CancelledError):
        stack.survey.measure(lambda _: cancel.set(), cancel)
    assert np.isfinite(stack.survey.impact(stack.entries).ratios).sum() == 1
    assert not stack.survey.is_complete


def test_lora_with_nan_is_named(job):
    next(iter(job.factors.values()))[0, 0] = torch.nan
    with pytest.raises(RefusalError, match=r"lora0.*NaN"):
        stack_on(job.model, [job.factors], [1]).survey.measure()


def test_spectrum_finds_the_rank_in_use(job):
    up = torch.randn(192, 3) @ torch.randn(3, 16) + 1e-3 * torch.randn(192, 16)
    down, hada = torch.randn(16, 64), loha()
    names = (f"{KOHYA_QKV}.{end}" for end in ("lora_up.weight", "lora_down.weight", "alpha"))
    lora = dict(zip(names, (up, down, torch.tensor(8.0)), strict=True))
    stack = stack_on(job.model, [lora, hada], [1, 1])

    exact, sketched = (spectrum_of(stack.model, match) for match in stack.matches)

    np.testing.assert_allclose(
        exact.values, torch.linalg.svdvals(up.double() @ down.double() / 2)[:16], rtol=1e-4
    )
    assert (exact.used_rank, exact.estimated, sketched.estimated) == (3, False, True)
    a, b, c, d = hada.values()
    np.testing.assert_allclose(
        sketched.values[:4], torch.linalg.svdvals((a @ b) * (c @ d))[:4], rtol=1e-3
    )
    assert sketched.rank_for(0.9999) == 4
