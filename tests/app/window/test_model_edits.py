import pytest
import torch
from safetensors.torch import load_file

from tests.app.window.driving import choose, click, command, drop, page, press, text_of, type_into
from tests.app.window.results import QKV, fuse
from tests.support.flux import exact_update, random_weights
from tests.support.measures import assert_accurate


def test_a_weighted_sum_with_blocks_and_a_lora(window, flux, save):
    other = random_weights(flux.shapes, torch.float32, seed=5)
    drop(window, flux.model, save("other", other), flux.loras[0])
    press(window, "Merge it in")
    (row,) = window.tabs.merge.panel.rows
    type_into(window, row.weight, "0.25")
    type_into(window, row.blocks, "single_blocks=0")
    assert window.output_bar.start.text() == "Merge"
    impact = page(window, "impact")
    drawn = dict(zip(impact.map.keys, impact.map.ratios, strict=True))
    change = 0.25 * (other[QKV] - flux.weights[QKV]).norm() / flux.weights[QKV].norm()
    assert drawn[QKV] == pytest.approx(float(change), rel=1e-4) and impact.grids
    assert not any(key.startswith("single_blocks") for key in drawn)
    choose(window, impact.subject, "Whole stack")
    assert "without the merge" in text_of(impact)
    page(window, "mapping").grab()

    fused = fuse(window)
    for key, weight in ((QKV, 0.25), ("single_blocks.0.linear1.weight", 0)):
        merged = flux.weights[key].double().lerp(other[key].double(), weight)
        assert_accurate(fused[key], merged + exact_update(key, [(flux.tensors[0], 1)]))


def test_add_difference_asks_for_its_base(window, flux, save):
    tuned, base = (random_weights(flux.shapes, torch.float32, seed=seed) for seed in (5, 6))
    drop(window, flux.model)
    command(window, "Merge")
    panel = page(window, "merge")
    choose(window, panel.method, "Add difference")
    drop(window, save("tuned", tuned), onto=panel.add)
    assert "needs a base model" in text_of(window.output_bar)
    assert "--" not in text_of(window.output_bar)
    assert "needs a base model" in text_of(page(window, "impact"))
    page(window, "merge")
    drop(window, save("base", base), onto=panel.base)
    shown = page(window, "impact").map
    change = (tuned[QKV] - base[QKV]).norm() / flux.weights[QKV].norm()
    assert shown.ratios[shown.keys.index(QKV)] == pytest.approx(float(change), rel=1e-4)
    assert_accurate(fuse(window)[QKV], flux.weights[QKV].double() + tuned[QKV] - base[QKV])
    click(window, page(window, "merge").rows[0].remove)
    assert window.session.recipe.merge is None


def test_a_vae_is_baked_in_with_its_own_type_and_saved_alone_again(window, flux, save):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(block_out_channels=(32,), latent_channels=16).state_dict()
    drop(window, flux.model, flux.loras[0])
    command(window, "Components")
    panel = page(window, "components")
    assert panel.controls.keys() == {"denoiser", "vae", "clip_l", "t5"}
    drop(window, save("vae", vae), onto=panel.controls["vae"].source)
    choose(window, panel.controls["vae"].dtype, "fp16")
    fused = fuse(window)
    (qkv,) = (value for key, value in fused.items() if key.endswith(QKV))
    assert_accurate(qkv, flux.weights[QKV] + exact_update(QKV, [(flux.tensors[0], 1)]))
    assert torch.equal(fused["vae.encoder.conv_in.weight"], vae["encoder.conv_in.weight"].half())

    whole = window.session.job.output
    command(window, "New")
    drop(window, whole)
    choose(window, panel.controls["vae"].fate, "Save alone")
    press(window, "Convert")
    assert len(load_file(window.session.job.output)) == len(vae)
