import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core.analysis import tensor_view, view_tensor
from tensorweld.core.api import plan_job
from tensorweld.core.engine.executor import execute
from tests.support.flux import exact_update, random_lora, random_weights
from tests.support.jobs import make_job

KEY = "blocks.0.proj.weight"
QKV = "double_blocks.0.img_attn.qkv.weight"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One tensor of several tiles."""
    folder, shapes = tmp_path_factory.mktemp("large"), {KEY: (3100, 1000)}
    base, lora = random_weights(shapes), random_lora(shapes, size=1e-4)
    base[KEY][5, 7], base[KEY][2000, 1], base[KEY][3099, 999] = torch.nan, torch.inf, 1000
    save_file(base, folder / "model.safetensors")
    options = {"dtype": "fp8", "device": "cpu"}
    plan = plan_job(folder / "model.safetensors", [(lora, 0.8)], folder / "o.safetensors", options)
    execute(plan)
    before, after = base[KEY].double(), load_file(plan.recipe.output)[KEY].double()
    update = exact_update(KEY, [(lora, 0.8)])
    return plan, {"before": before, "update": update, "after": after}


@pytest.mark.parametrize("window", [(None, None), (range(1020, 1050), range(990, 2000))])
def test_shown_values_are_those_in_the_written_file(large, window):
    plan, truth = large

    view = view_tensor(plan, KEY, *window)

    shown = {name: each.numpy()[np.ix_(view.rows, view.columns)] for name, each in truth.items()}
    assert view.values["after"].shape == ((30, 10) if window[0] else (512, 512))
    for name in ("before", "after"):
        np.testing.assert_array_equal(view.values[name], shown[name])
    np.testing.assert_allclose(view.values["update"], shown["update"], atol=1e-9)
    error = shown["after"] - shown["before"] - shown["update"]
    np.testing.assert_allclose(view.values["error"], error, atol=1e-7)
    assert view.statistics["after"].count == (300 if window[0] else 3_100_000)


def test_statistics_count_what_is_not_an_ordinary_number(large):
    plan, truth = large
    view = view_tensor(plan, KEY)
    before = view.statistics["before"]
    assert (before.nans, before.infinities, view.out_of_range) == (1, 1, 1)
    assert (before.maximum, view.stored_as, view.is_complete) == (1000, "fp8", True)
    assert view.statistics["update"].rms == pytest.approx(
        truth["update"].square().mean().sqrt().item(), 1e-4
    )
    assert view.histogram("update")[0].sum() == 512 * 512


def test_huge_tensor_is_sampled_in_bands(large, monkeypatch):
    plan, truth = large
    monkeypatch.setattr(tensor_view, "_MOST_TILES", 2)
    view = view_tensor(plan, KEY)
    assert not view.is_complete and view.statistics["after"].count < 2_200_000
    assert (view.rows[0], view.rows[-1]) == (0, 3099)
    shown = truth["after"].numpy()[np.ix_(view.rows, view.columns)]
    np.testing.assert_array_equal(view.values["after"], shown)
    assert view_tensor(plan, KEY, complete=True).is_complete


@pytest.mark.parametrize("dtype", ["fp8-scaled", "q8_0"])
def test_quantised_output_reads_as_its_loader_would(tmp_path, dtype):
    job = make_job(tmp_path, hidden=256)
    out = job.out.with_suffix(".gguf") if dtype == "q8_0" else job.out
    plan = plan_job(job.model, [job.lora], out, {"dtype": dtype, "device": "cpu"})
    execute(plan)
    if dtype == "q8_0":
        import gguf

        tensor = next(each for each in gguf.GGUFReader(out).tensors if each.name == QKV)
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
    else:
        written = load_file(out)
        [scale] = (name for name in plan.layer(QKV) if "scale" in name)
        expected = (written[QKV].float() * written[scale]).numpy()

    view = view_tensor(plan, QKV, size=(768, 256))

    np.testing.assert_array_equal(view.values["after"], expected)
    assert view.statistics["error"].rms > 0


def test_renamed_integer_scalar_and_empty_tensors(job):
    extra = {"steps": torch.tensor(7), "none": torch.zeros(0, 3)}
    save_file(job.base | extra, job.model)
    plan = plan_job(job.model, [job.lora], job.out, {})
    assert view_tensor(plan, "steps").values["after"].tolist() == [[7]]
    assert view_tensor(plan, "none").statistics["before"].count == 0
    assert view_tensor(plan, "steps").histogram("after")[0].sum() == 1
    save_file(job.base, job.model)
    split = plan_job(job.model, [job.lora], job.out, {"layout": "diffusers"})
    view = view_tensor(split, QKV)
    assert view.key.startswith("transformer_blocks.0.attn.to_") and view.shape == (64, 64)
