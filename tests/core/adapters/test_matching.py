"""Where layers land on real models' keys, and what is said about those that do not."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tensorweld.core import RefusalError, fuse
from tensorweld.core.adapters import open_adapter
from tensorweld.core.families import Model
from tensorweld.core.plan.match import adapter_family
from tensorweld.core.plan.patches import attach
from tensorweld.core.plan.recipe import LoraEntry
from tests.support.adapters import assert_fused, factors, fused, header_only, key_list, matched
from tests.support.flux import flux_shapes, random_weights

ENTRY = LoraEntry(Path("lora"))
SKIP_ABSENT, SKIP_ALL = replace(ENTRY, skip_absent=True), replace(ENTRY, skip_unmatched=True)
PROJ = "double_blocks.0.img_attn.proj"


def real_model(name):
    return Model.of(header_only(key_list(name)))


def lora_for(shapes, rename=lambda module: module):
    """Rank 1 on every matrix and convolution."""
    lora = {}
    for key, shape in shapes.items():
        if key.endswith(".weight") and len(shape) > 1:
            module = rename(key.removesuffix(".weight"))
            lora[f"{module}.lora_up.weight"] = torch.empty(shape[0], 1, *[1] * len(shape[2:]))
            lora[f"{module}.lora_down.weight"] = torch.empty(1, *shape[1:])
    return lora


def kohya(module):
    return "lora_unet_" + module.replace(".", "_")


def within(shapes, *words):
    return {key: shape for key, shape in shapes.items() if any(word in key for word in words)}


@pytest.fixture
def flux():
    return random_weights(flux_shapes(1, 1, 16), torch.float32)


@pytest.mark.parametrize(
    "family",
    ["flux1-dev", "chroma", "flux2-klein-4b", "sd15", "sd2", "sdxl", "sd3-medium", "sd35-large",
     "wan21-t2v-14b", "hunyuanvideo", "ltxv-2b", "ltx2", "lumina2", "z-image"],
)  # fmt: skip
def test_every_diffusers_layer_lands_on_the_original(family):
    shapes = key_list(f"{family}-diffusers")
    model = real_model(f"{family}-original")
    for rename in (kohya, "transformer.{}".format):
        match = matched(model, lora_for(shapes, rename))
        assert match.refusal(ENTRY) is None
        assert match.family_title == model.components[0].family.title


# A model and a layer's name, then its size, the end of the key it lands on and the first row there.
LANDINGS = """
flux1-dev-original transformer.transformer_blocks.0.attn.to_k
    3072 3072 double_blocks.0.img_attn.qkv.weight 3072
z-image-original diffusion_model.layers.1.attention.to_k
    3840 3840 layers.1.attention.qkv.weight 3840
z-image-original diffusion_model.layers.1.attention.to_out.0
    3840 3840 layers.1.attention.out.weight 0
sdxl-original lora_unet_down_blocks_1_attentions_0_proj_in
    640 640 input_blocks.4.1.proj_in.weight 0
sdxl-original lora_te2_text_model_encoder_layers_8_self_attn_k_proj
    1280 1280 resblocks.8.attn.in_proj_weight 1280
sdxl-original text_encoders.clip_g.transformer.text_model.encoder.layers.8.mlp.fc1
    5120 1280 resblocks.8.mlp.c_fc.weight 0
sdxl-original text_encoder.text_model.encoder.layers.1.self_attn.to_out_lora
    768 768 layers.1.self_attn.out_proj.weight 0
sd15-original lora_te_text_model_encoder_layers_0_mlp_fc2
    768 3072 layers.0.mlp.fc2.weight 0
sd15-original lora_unet_mid_block_attentions_0_proj_in
    1280 1280 middle_block.1.proj_in.weight 0
sd2-original lora_te_text_model_encoder_layers_3_self_attn_v_proj
    1024 1024 resblocks.3.attn.in_proj_weight 2048
t5xxl-transformers lora_te2_encoder_block_0_layer_0_SelfAttention_q
    4096 4096 block.0.layer.0.SelfAttention.q.weight 0
t5xxl-transformers lora_te3_encoder_block_0_layer_0_SelfAttention_q
    4096 4096 block.0.layer.0.SelfAttention.q.weight 0
clip-l-transformers text_encoder_2.text_model.encoder.layers.0.mlp.fc1
    3072 768 layers.0.mlp.fc1.weight 0
hunyuanvideo-original lora_unet_double_blocks_0_img_mlp_fc1
    12288 3072 double_blocks.0.img_mlp.fc1.weight 0
phi3-mini-transformers base_model.model.model.layers.0.mlp.up_proj
    8192 3072 layers.0.mlp.gate_up_proj.weight 8192
"""


@pytest.mark.parametrize("landing", LANDINGS.replace("\n    ", " ").strip().splitlines())
def test_where_a_layer_lands(landing):
    name, module, outputs, inputs, key, first_row = landing.split()
    model, outputs, inputs = real_model(name), int(outputs), int(inputs)
    (patch,) = attach(model, [(ENTRY, matched(model, factors(module, outputs, inputs)[0]))]).patches
    (piece,) = patch.frame.pieces
    assert piece.source.endswith(key)
    assert (piece.offset, piece.size) == (int(first_row) * inputs, outputs * inputs)


def test_text_encoders_have_their_own_strength():
    model = real_model("sdxl-original")
    lora = factors("lora_unet_input_blocks_4_1_proj_in", 640, 640)[0]
    for encoder, width in ((1, 768), (2, 1280)):
        lora |= factors(
            f"lora_te{encoder}_text_model_encoder_layers_0_self_attn_q_proj", width, width
        )[0]
    match = matched(model, lora)

    def strengths(**own):
        entry = replace(ENTRY, strength=0.8, component_strengths=own)
        return {patch.role: patch.strength for patch in attach(model, [(entry, match)]).patches}

    assert strengths(text=0.5) == {"denoiser": 0.8, "clip_l": 0.5, "clip_g": 0.5}
    assert strengths(text=0, clip_g=-1) == {"denoiser": 0.8, "clip_g": -1}
    with pytest.raises(RefusalError, match="no component called 'clip'"):
        strengths(clip=1)


def test_image_attention_on_wan_without_it_is_one_absent_group():
    shapes = within(key_list("wan21-i2v-14b-original"), "blocks.", "img_emb")
    lora = lora_for(shapes, "diffusion_model.{}".format)
    lora["diffusion_model.blocks.0.cross_attn.norm_k_img.diff"] = torch.empty(5120)

    match = matched(real_model("wan22-i2v-a14b-original"), lora)

    (group,) = match.groups
    assert (group.absent, group.count) == (True, 83)
    assert "no image attention" in group.title
    assert "--skip-absent" in str(match.refusal(ENTRY))
    assert match.refusal(SKIP_ABSENT) is None


def test_skipping_an_absent_text_encoder_does_not_excuse_a_misspelling(flux):
    lora, product = factors(kohya(PROJ), 16, 16)
    lora |= factors("lora_te1_text_model_encoder_layers_0_mlp_fc1", 32, 8)[0]
    misspelt = factors(kohya(PROJ), 16, 16)[0] | factors(kohya(PROJ) + "x", 16, 16)[0]
    with pytest.raises(RefusalError, match="no CLIP-L text encoder"):
        fused(flux, lora)
    key = f"{PROJ}.weight"
    assert_fused(fused(flux, lora, skip_absent=True), flux, {key: flux[key] + product})
    with pytest.raises(RefusalError, match="img_attn_projx"):
        fused(flux, lora, misspelt, skip_absent=True)


def test_nothing_matching_is_refused_whatever_is_skipped(tmp_path, flux):
    save_file(flux, tmp_path / "model.safetensors")
    lora, out = factors("nowhere", 4, 4)[0], tmp_path / "out.safetensors"
    with pytest.raises(RefusalError, match=r"(?s)none of its layers.*nowhere"):
        fuse(tmp_path / "model.safetensors", [(lora, 1)], out, skip_unmatched=True)
    assert not out.exists()


def test_a_wall_of_keys_is_a_few_groups(flux):
    lora = factors(PROJ, 16, 16)[0] | factors("double_blocks.0.txt_attn.proj", 16, 17)[0]
    for number in range(100):
        lora |= factors(f"double_blocks.{number + 1}.img_attn.proj", 16, 16)[0]
        lora |= factors(f"lora_te3_encoder_block_{number}_layer_0_SelfAttention_q", 4, 4)[0]

    match = matched(flux, lora)

    assert sorted(group.count for group in match.groups) == [1, 100, 100]
    assert (match.placed_count, match.layer_count, match.touched) == (1, 202, {f"{PROJ}.weight"})
    assert len(str(match.refusal(ENTRY)).splitlines()) < 12
    assert match.refusal(SKIP_ALL) is None


@pytest.mark.parametrize(
    ("made_for", "model", "ours", "theirs"),
    [
        ("sd15-diffusers", "sdxl-original", "SD 1", "SDXL"),
        ("sdxl-diffusers", "sd15-original", "SDXL", "SD 1"),
        ("sd15-diffusers", "sd2-original", "SD 1", "SD 2"),
        ("sdxl-diffusers", "flux1-dev-original", "SDXL", "Flux.1"),
        ("flux1-dev-diffusers", "flux2-dev-original", "Flux.1", "Flux.2"),
        ("qwen-image-diffusers", "flux1-dev-original", "Qwen-Image", "Flux.1"),
        ("wan21-t2v-14b-original", "llama3-8b-transformers", "Wan", "Llama"),
    ],
)
def test_a_lora_for_another_family_names_both(made_for, model, ours, theirs):
    lora = lora_for(within(key_list(made_for), "attn"), kohya)
    refusal = matched(real_model(model), lora).refusal(SKIP_ALL)
    made_for, found = refusal.problem.splitlines()[0].split(", and the model is ")
    assert ours in made_for
    assert theirs in found
    assert ours in adapter_family(open_adapter(lora))


def test_a_close_relative_may_be_fused_in_part():
    lora = lora_for(within(key_list("flux1-dev-original"), "_blocks"), kohya)
    match = matched(real_model("chroma-original"), lora)
    assert "made for Flux.1, and the model is Chroma" in str(match.refusal(ENTRY))
    assert match.refusal(SKIP_ALL) is None


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"lora_E": torch.ones(2, 1)}, r"does not know what b\.lora_E means"),
        ({"router.weight": torch.ones(2, 3)}, r"does not know what b\.router\.weight means"),
        ({"lora_A.weight": torch.ones(2, 3)}, r"does not know what b\.lora_A\.weight means"),
        ({"lora_down.weight": None}, "it has lora_up but no lora_down"),
        ({"lora_down.weight": torch.ones(3, 3)}, "do not fit each other"),
        ({"lora_down.weight": torch.ones(4, 3)}, "do not fit each other"),
        ({"lora_down.weight": torch.ones(3)}, "do not fit each other"),
        ({"lora_down.weight": torch.ones(0, 3)}, "empty"),
        (
            {"lora_up.weight": torch.ones(5, 2)},
            r"made for a weight of \[5, 3\], and this is \[4, 3\]",
        ),
        ({"alpha": torch.tensor(float("nan"))}, "its alpha is nan"),
        ({"alpha": torch.ones(2)}, "should be one number"),
        ({"dora_scale": torch.ones(7, 1)}, r"magnitudes are \[7, 1\]"),
        ({"diff_b": torch.ones(4)}, "changes a bias, and this layer has none"),
        ({"oft_blocks": torch.ones(2, 2, 2)}, "knows no kind"),
    ],
)
def test_a_faulty_layer_is_named_and_never_half_applied(change, said):
    base = {"a.weight": torch.zeros(4, 3), "b.weight": torch.zeros(4, 3)}
    lora, product = factors("a", 4, 3)
    lora |= factors("b", 4, 3)[0] | {f"b.{name}": tensor for name, tensor in change.items()}
    lora = {key: tensor for key, tensor in lora.items() if tensor is not None}
    with pytest.raises(RefusalError, match=said):
        fused(base, lora)
    assert_fused(fused(base, lora, skip_unmatched=True), base, {"a.weight": product})


def test_a_name_that_fits_two_places():
    base = {"a.b_c.weight": torch.zeros(4, 3), "a_b.c.weight": torch.zeros(4, 3)}
    with pytest.raises(RefusalError, match=r"a\.b_c\.weight or a_b\.c\.weight"):
        fused(base, factors("lora_unet_a_b_c", 4, 3)[0])


def test_one_layer_under_two_names(flux):
    lora = factors(kohya(PROJ), 16, 16)[0]
    lora |= factors("transformer.transformer_blocks.0.attn.to_out.0", 16, 16)[0]
    with pytest.raises(RefusalError, match=r"(?s)Named twice.*also as transformer"):
        fused(flux, lora)


def test_integers_are_not_patched():
    with pytest.raises(RefusalError, match=r"x\.weight is int32"):
        fused({"x.weight": torch.zeros(4, 3, dtype=torch.int32)}, factors("x", 4, 3)[0])


def test_bundled_embeddings_are_named_and_the_rest_is_fused(flux):
    lora, product = factors(kohya(PROJ), 16, 16)
    lora |= {
        "bundle_emb.my style.string_to_param.*": torch.ones(2, 8),
        "bundle_emb.cat.clip_l": torch.ones(2, 8),
    }
    key = f"{PROJ}.weight"
    assert_fused(fused(flux, lora), flux, {key: flux[key] + product})
    assert "install my style, cat separately" in matched(flux, lora).warnings[0]


@pytest.mark.parametrize(
    ("name", "warned"),
    [
        ("motion_high_noise", True),
        ("Motion-HIGH", True),
        ("motion_low_noise", False),
        ("highway", False),
    ],
)
def test_twin_models(tmp_path, name, warned):
    checkpoint = header_only(key_list("wan22-i2v-a14b-original"))
    model = Model.of(replace(checkpoint, path=Path("wan2.2_i2v_low_noise_14B.safetensors")))
    save_file(factors("blocks.0.self_attn.q", 5120, 5120)[0], tmp_path / f"{name}.safetensors")

    match = matched(model, tmp_path / f"{name}.safetensors")

    assert match.refusal(ENTRY) is None
    assert ("says high noise and the model's says low" in str(match.warnings)) == warned
