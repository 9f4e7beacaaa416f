import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tensorweld.core import RefusalError, convert, fuse, fuse_state_dict
from tensorweld.core.adapters import open_adapter
from tensorweld.core.analysis import Survey
from tensorweld.core.families import open_model
from tensorweld.core.plan.block_presets import presets, read_weights, save_preset
from tensorweld.core.plan.block_weights import BlockWeights
from tensorweld.core.plan.blocks import blocks_of
from tensorweld.core.plan.match import match_adapter
from tensorweld.core.plan.recipe import LoraEntry
from tests.support.flux import exact_update, flux_shapes
from tests.support.jobs import run_cli
from tests.support.models import key_list, model_of_shapes

RULES = "all=0, double_blocks=1, DOUBLE_BLOCKS.1=-2, 75-100%=0.5, mlp=3, img_attn.proj=0"


def expected_weight(key):
    block = {"double_blocks.0": 1, "double_blocks.1": -2, "single_blocks.1": 0.5}.get(key[:15], 0)
    return block * (3 if "_mlp" in key else 0 if "img_attn.proj" in key else 1)


def test_rules_scale_each_tensor_alike_everywhere(job):
    lora = f"{job.lora}:0.5:blocks={RULES}"
    assert run_cli("fuse", job.model, "-l", lora, "-o", job.out, "--dtype", "fp32") == 0
    fused = load_file(job.out)
    in_memory = fuse_state_dict(job.base, [(job.factors, 0.5, RULES)], dtype="fp32")
    for key, base in job.base.items():
        update = exact_update(key, [(job.factors, 0.5 * expected_weight(key))])
        torch.testing.assert_close(fused[key], (base.double() + update).float(), rtol=0, atol=1e-7)
        assert torch.equal(fused[key], in_memory[key])

    model = open_model(job.model)
    survey = Survey(model, [match_adapter(model, open_adapter(job.lora))])
    survey.measure()
    impact = survey.impact([LoraEntry(job.lora, 0.5, block_weights=read_weights(RULES))])
    pairs = ((job.base[key].double(), fused[key]) for key in survey.keys)
    np.testing.assert_allclose(impact.ratios, [(b - a).norm() / a.norm() for a, b in pairs], 1e-4)


def test_pattern_reaches_one_part_of_a_fused_lora(job, tmp_path):
    split, whole = tmp_path / "split.safetensors", tmp_path / "whole.safetensors"
    convert(job.model, split, layout="diffusers", dtype="fp32")
    fuse(split, [(job.lora, 1)], whole)
    fuse(split, [(job.lora, 1, "to_k=0, to_v=2, double_blocks.1=0")], job.out)
    base, full, weighted = map(load_file, (split, whole, job.out))
    for name, weight in {
        "0.attn.to_q": 1,
        "0.attn.to_k": 0,
        "0.attn.to_v": 2,
        "1.attn.to_q": 0,
    }.items():
        key = f"transformer_blocks.{name}.weight"
        assert not torch.equal(full[key], base[key])
        expected = base[key] + weight * (full[key] - base[key])
        torch.testing.assert_close(weighted[key], expected, rtol=0, atol=1e-7)


def places(model, length):
    """The bands that each number of a list reaches."""
    blocks, found = blocks_of(model), []
    for at in range(length):
        weights = BlockWeights(tuple(float(n == at) for n in range(length)))
        multipliers = blocks.multipliers(weights, blocks.sites)
        sites = zip(blocks.sites.values(), multipliers, strict=True)
        bands = {site.band for site, weight in sites if weight} - {"vae", "other"}
        found.append("+".join(sorted(bands)))
    return found


def unet_blocks(down, up):
    inputs, outputs = [f"input_blocks.{n}" for n in down], [f"output_blocks.{n}" for n in up]
    return [*inputs, "middle_block", *outputs]


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("sdxl-original", unet_blocks((4, 5, 7, 8), range(6))),
        ("sdxl-original", unet_blocks(range(9), range(9))),
        ("sd15-original", unet_blocks((1, 2, 4, 5, 7, 8), range(3, 12))),
        ("sd15-diffusers", unet_blocks(range(12), range(12))),
    ],
)
def test_stable_diffusion_lists(name, blocks):
    model = model_of_shapes(key_list(name))
    base, *others = places(model, len(blocks) + 1)
    assert "outside" in base
    assert others == blocks
    with pytest.raises(RefusalError, match=r"13 block weights.*(12, 19 or 20|17, 25 or 26)"):
        places(model, 13)


def test_flux_lists():
    model = model_of_shapes(flux_shapes(19, 38))
    blocks = [f"double_blocks.{n}" for n in range(19)] + [f"single_blocks.{n}" for n in range(38)]
    assert places(model, 61) == ["", "", "outside.in", *blocks, "outside.out"]
    assert places(model, 58) == ["outside.in+outside.out", *blocks]


@pytest.mark.parametrize(
    "text",
    ["1,0,0.5", " 1, 0, .5,\r\n", "[1.0, 0, 0.5]", "MY-LIST:1,0,0.5", "lbw=1,0,0.5", "1\n0\n\n0.5"],
)
def test_lists_as_people_paste_them(text):
    assert read_weights(text) == BlockWeights((1, 0, 0.5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("double_blocks.2=1", "no block double_blocks.2.*double_blocks.0-1"),
        ("doubel_blocks=1", "matches no block or tensor"),
        ("cross_attention=0", "matches no block or tensor"),
        ("mlp=0,5", "'5' is not a rule"),
        ("1,,1,1", "'' is not a block weight"),
        ("1,R,1,1", "'R' is not a block weight"),
        ("mlp=nan", "not a block weight"),
        ("OUTALL", "17 block weights"),
        ("faces", "no block-weight preset"),
    ],
)
def test_weights_that_fit_nothing_are_refused(job, text, message):
    with pytest.raises(RefusalError, match=message):
        fuse(job.model, [(job.lora, 1, text)], job.out)


def test_equaliser_edit_keeps_the_rest(job):
    blocks = blocks_of(open_model(job.model))
    edited = blocks.with_curve(read_weights("0.5,0,0,1,1, mlp=2"), {"single_blocks.1": 0.25})
    assert str(edited) == "double_blocks.0-1=0, single_blocks.1=0.25, outside=0.5, text=0.5, mlp=2"


def test_presets_are_kept_and_offered_where_they_fit(job):
    save_preset("My faces", weights := read_weights("all=0, single_blocks.1=1"))
    assert read_weights("my FACES") == weights
    offered = presets(open_model(job.model))
    assert {"My faces", "Last third", "Attention only"} <= offered.keys() and "INS" not in offered
    save_preset("My faces", None)
    assert "My faces" not in presets()
