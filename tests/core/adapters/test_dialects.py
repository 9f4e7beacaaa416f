"""Each trainer's names, on the model's own layout and on the other one."""

import json

import pytest
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from tensorweld.core import RefusalError, fuse
from tensorweld.core.adapters import open_adapter
from tests.support.adapters import assert_fused, factors, fused, matched, train, weights_of
from tests.support.flux import flux_shapes, random_weights
from tests.support.models import build, in_layout, state_of

H = 16
QKV, LINEAR1 = "double_blocks.0.img_attn.qkv.weight", "single_blocks.0.linear1.weight"
KOHYA, PEFT = ("lora_up.weight", "lora_down.weight"), ("lora_B.weight", "lora_A.weight")
BARE = ("up.weight", "down.weight")
ALL, KEYS = slice(0, 3 * H), slice(H, 2 * H)


@pytest.fixture
def flux():
    return random_weights(flux_shapes(1, 1, H), torch.float32)


def with_rows(base, key, rows, update):
    expected = base[key].double()
    expected[rows] += update
    return {key: expected}


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize(
    ("dialect", "module", "names", "key", "rows"),
    [
        ("kohya", "lora_unet_double_blocks_0_img_attn_qkv", KOHYA, QKV, ALL),
        ("Wan Fun", "lora_unet__double_blocks_0_img_attn_qkv", KOHYA, QKV, ALL),
        ("OneTrainer", "lora_transformer_transformer_blocks_0_attn_to_k", KOHYA, QKV, KEYS),
        ("LyCORIS", "lycoris_transformer_blocks_0_attn_to_k", KOHYA, QKV, KEYS),
        ("diffusers", "transformer.transformer_blocks.0.attn.to_k", PEFT, QKV, KEYS),
        (
            "diffusers",
            "transformer.single_transformer_blocks.0.proj_mlp",
            PEFT,
            LINEAR1,
            slice(3 * H, 7 * H),
        ),
        ("diffusers (old)", "unet.transformer_blocks.0.attn.processor.to_k_lora", BARE, QKV, KEYS),
        ("diffusers (old)", "unet.transformer_blocks.0.attn.to_k.lora", BARE, QKV, KEYS),
        (
            "diffusers (old)",
            "unet.transformer_blocks.0.attn.to_k.lora_linear_layer",
            BARE,
            QKV,
            KEYS,
        ),
        (
            "diffusers (old)",
            "transformer_blocks.0.attn.processor.to_out_lora",
            BARE,
            QKV.replace("qkv", "proj"),
            slice(0, H),
        ),
        ("diffusers", "unet.transformer_blocks.0.attn.processor.to_k", PEFT, QKV, KEYS),
        ("diffusers", "unet.base_model.model.transformer_blocks.0.attn.to_k", PEFT, QKV, KEYS),
        ("peft", "base_model.model.transformer_blocks.0.attn.to_k", PEFT, QKV, KEYS),
        ("ComfyUI", "diffusion_model.double_blocks.0.img_attn.qkv", ("lora_B", "lora_A"), QKV, ALL),
        ("ComfyUI", "diffusion_model.single_blocks.0.linear1_qkv", KOHYA, LINEAR1, ALL),
        (
            "DiffSynth",
            "double_blocks.0.img_attn.qkv",
            ("lora_B.default.weight", "lora_A.default.weight"),
            QKV,
            ALL,
        ),
        ("XLabs", "double_blocks.0.processor.qkv_lora2", BARE, QKV.replace("img", "txt"), ALL),
        ("XLabs", "single_blocks.0.processor.qkv_lora", BARE, LINEAR1, ALL),
        ("unprefixed", "double_blocks.0.img_attn.qkv", PEFT, QKV, ALL),
    ],
)
def test_names(flux, prefix, dialect, module, names, key, rows):
    base = {prefix + name: tensor for name, tensor in flux.items()}
    lora, product = factors(module, rows.stop - rows.start, H, names=names)

    result = fused(base, (lora, -0.5))

    assert_fused(result, base, with_rows(base, prefix + key, rows, -0.5 * product))
    assert open_adapter(lora).dialect == dialect


def test_underscores_are_resolved_against_real_keys():
    base = {"a_b.c_1.weight": torch.zeros(4, 3), "a.b.c.2.weight": torch.zeros(4, 3)}
    (one, first), (two, second) = (factors(f"lora_unet_a_b_c_{n}", 4, 3) for n in (1, 2))
    lora = one | two | {"lora_unet_a_b_c_1.alpha": torch.tensor(1, dtype=torch.bfloat16)}
    assert_fused(fused(base, lora), base, {"a_b.c_1.weight": first / 2, "a.b.c.2.weight": second})


def test_projections_of_different_ranks_with_one_missing(flux):
    block = "transformer.transformer_blocks.0.attn"
    (q, first), (v, last) = factors(f"{block}.to_q", H, H, 3), factors(f"{block}.to_v", H, H, 5)
    update = torch.cat([first, 0 * first, last])
    assert_fused(fused(flux, q | v), flux, with_rows(flux, QKV, ALL, update))


@pytest.mark.parametrize(("key", "parts"), [(QKV, [H, H, H]), (LINEAR1, [H, H, H, 4 * H])])
def test_stacked_parts_use_their_own_down_factor(flux, key, parts):
    ups, downs = [torch.randn(rows, 2) for rows in parts], [torch.randn(2, H) for _ in parts]
    module = key.removesuffix(".weight")
    lora = {
        f"{module}.lora_B.weight": torch.cat(ups),
        f"{module}.lora_A.weight": torch.cat(downs),
        f"{module}.alpha": torch.tensor(1.0),
    }
    update = torch.cat([up @ down for up, down in zip(ups, downs, strict=True)]) / 2
    assert_fused(fused(flux, lora), flux, {key: flux[key] + update})


def test_scale_and_shift_are_swapped_and_alpha_applies(flux):
    lora, product = factors("transformer.norm_out.linear", 2 * H, H, 4)
    lora["transformer.norm_out.linear.alpha"] = torch.tensor(1.0)
    key = "final_layer.adaLN_modulation.1.weight"
    assert_fused(fused(flux, lora), flux, {key: flux[key] + product.roll(H, 0) / 4})


def test_a_narrower_lora_changes_the_first_columns(flux):
    flux["img_in.weight"] = torch.randn(H, 384).bfloat16()
    lora, product = factors("transformer.x_embedder", H, 64, names=PEFT)

    result = fused(flux, lora)

    update = torch.nn.functional.pad(product, (0, 320))
    assert_fused(result, flux, {"img_in.weight": flux["img_in.weight"].double() + update})
    assert torch.equal(result["img_in.weight"][:, 64:], flux["img_in.weight"][:, 64:])


@pytest.mark.parametrize("control_first", [True, False])
def test_a_control_lora_widens_the_input_layer(flux, control_first):
    control, wide = factors("img_in", H, 128, names=PEFT)
    scale = "double_blocks.0.img_attn.norm.key_norm.scale"
    control |= {"img_in.lora_B.bias": torch.randn(H), scale: torch.randn(H)}
    style, narrow = factors("transformer.x_embedder", H, 64)

    result = fused(flux, *([control, style] if control_first else [style, control]))

    expected = {
        "img_in.weight": torch.nn.functional.pad(flux["img_in.weight"] + narrow, (0, 64)) + wide,
        "img_in.bias": flux["img_in.bias"] + control["img_in.lora_B.bias"],
        scale: control[scale],
    }
    torch.testing.assert_close(result, flux | {k: v.float() for k, v in expected.items()})
    assert any("from 64 to 128" in warning for warning in matched(flux, control).warnings)
    assert fused(flux, (control, 0.0))["img_in.weight"].shape == (H, 64)


def test_only_input_layers_widen(flux):
    with pytest.raises(RefusalError, match=r"\[48, 32\], and this is \[48, 16\]"):
        fused(flux, factors(QKV.removesuffix(".weight"), 3 * H, 2 * H)[0])


def small_flux():
    return FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=10,
        axes_dims_rope=(2, 2, 4),
    )


def test_a_widened_folder_loads_in_diffusers(tmp_path):
    small_flux().save_pretrained(tmp_path / "base")
    lora, product = factors("img_in", H, 8, names=PEFT)

    fuse(tmp_path / "base", [(lora, 1.0)], tmp_path / "out")

    loaded = FluxTransformer2DModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.x_embedder.weight[:, 4:], product[:, 4:].float())
    assert loaded.proj_out.out_features == 4


def test_alpha_in_diffusers_metadata(tmp_path):
    model = small_flux()
    base = weights_of(model)
    config = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", alpha_pattern={"to_q": 1})
    model.add_adapter(config)
    train(model.parameters())
    FluxPipeline.save_lora_weights(
        tmp_path,
        get_peft_model_state_dict(model),
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    model.fuse_lora()
    model.unload_lora()
    file = tmp_path / "pytorch_lora_weights.safetensors"

    assert_fused(fused(base, file), base, model.state_dict())
    assert "ComfyUI ignores it" in matched(base, file).warnings[0]


def test_differences_beside_factors_are_not_scaled_by_alpha():
    shapes = {
        "head.modulation": (1, 2, 8),
        "blocks.0.modulation": (1, 6, 8),
        "blocks.0.self_attn.q.weight": (8, 8),
        "blocks.0.self_attn.q.bias": (8,),
        "blocks.0.self_attn.norm_q.weight": (8,),
    }
    base = random_weights(shapes, torch.float32)
    lora, product = factors("blocks.0.self_attn.q", 8, 8, 4)
    lora["blocks.0.self_attn.q.alpha"] = torch.tensor(1.0)
    updates = {"blocks.0.self_attn.q.weight": product / 4}
    for name, key in {
        "blocks.0.self_attn.q.diff_b": "blocks.0.self_attn.q.bias",
        "blocks.0.self_attn.norm_q.diff": "blocks.0.self_attn.norm_q.weight",
        "blocks.0.diff_m": "blocks.0.modulation",
        "head.modulation.diff": "head.modulation",
    }.items():
        lora[name] = updates[key] = torch.randn(shapes[key])

    result = fused(base, ({f"diffusion_model.{k}": v for k, v in lora.items()}, 0.5))

    assert_fused(result, base, {key: base[key] + 0.5 * update for key, update in updates.items()})


def test_set_weight_and_a_scalar_difference():
    base = {"x.weight": torch.randn(3, 2), "logit_scale": torch.tensor(2.0)}
    lora = {"x.set_weight": torch.randn(3, 2), "logit_scale.diff": torch.tensor(0.5)}
    expected = {"x.weight": lora["x.set_weight"], "logit_scale": torch.tensor(2.5)}
    assert_fused(fused(base, lora), base, expected)


def test_dora_on_a_fused_layer_normalises_across_its_parts():
    model = small_flux()
    base = weights_of(model)
    keys = [f"transformer_blocks.0.attn.to_{part}.weight" for part in "qkv"]
    module = "lora_unet_double_blocks_0_img_attn_qkv"
    lora, product = factors(module, 3 * H, H)
    lora[f"{module}.dora_scale"] = magnitude = torch.rand(1, H) + 1
    total = torch.cat([base[key] for key in keys]) + product
    expected = (total * magnitude / total.norm(dim=0)).split(H)

    assert_fused(fused(base, lora), base, dict(zip(keys, expected, strict=True)))


@pytest.mark.parametrize(
    ("metadata", "alpha", "scale", "warning"),
    [
        ({"ss_network_args": json.dumps({"split_qkv": "True"})}, 1.0, 1 / 6, "split_qkv"),
        ({}, 0.0, 0.0, "alpha of 0"),
    ],
)
def test_alpha_is_taken_as_written(tmp_path, flux, metadata, alpha, scale, warning):
    module, file = "lora_unet_double_blocks_0_img_attn_qkv", tmp_path / "lora.safetensors"
    lora, product = factors(module, 3 * H, H, 6)
    save_file(lora | {f"{module}.alpha": torch.tensor(alpha)}, file, metadata)

    torch.testing.assert_close(fused(flux, file)[QKV], flux[QKV] + scale * product.float())
    assert warning in matched(flux, file).warnings[0]


def test_comfys_short_name_for_an_only_text_encoder_finds_t5(flux):
    prefix, module = "text_encoders.t5xxl.transformer.", "encoder.block.0.layer.0.SelfAttention.q"
    key = f"{prefix}{module}.weight"
    base = flux | {key: torch.randn(4, 6)}
    lora, product = factors(f"text_encoders.transformer.{module}", 4, 6)
    assert_fused(fused(base, lora), base, {key: base[key] + product})


def test_separate_projections_land_in_a_fused_flux_3():
    native = in_layout(state_of(build("flux3")), "native")
    base = dict(native)
    for block in [key.removesuffix("q_proj.weight") for key in native if "q_proj" in key]:
        base[f"{block}qkv.weight"] = torch.cat([base.pop(f"{block}{p}_proj.weight") for p in "qkv"])
    lora, product = factors("diffusion_model.single_blocks.1.k_proj", 32, 32)
    expected = with_rows(base, "single_blocks.1.qkv.weight", slice(32, 64), product)
    assert_fused(fused(base, lora), base, expected)


def test_pefts_names_without_a_configuration_are_scaled_as_diffusers_does(tmp_path):
    model = small_flux()
    base, module = weights_of(model), "transformer_blocks.0.attn.to_k"
    lora = factors(module, H, H, 4, PEFT)[0]
    file = tmp_path / "published.safetensors"
    save_file({f"base_model.model.{key}": value for key, value in lora.items()}, file)
    # Another adapter's files lie beside it.
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 64}')
    (tmp_path / "adapter_model.safetensors").touch()
    model.load_lora_adapter(lora, prefix=None)
    model.fuse_lora()
    model.unload_lora()

    assert_fused(fused(base, file), base, model.state_dict())
