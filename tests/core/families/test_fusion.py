"""Each family end to end, against peft's own fusion and diffusers' own layout conversion."""

import pytest
import torch
from diffusers.loaders.lora_conversion_utils import _convert_xlabs_flux_lora_to_diffusers
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from tensorweld import core
from tensorweld.core import RefusalError
from tests.support import models
from tests.support.models import build, converted_by_diffusers, in_layout, prefixed, state_of

ALPHA, RANK = 3.0, 2


@pytest.fixture
def fuse(tmp_path):
    def run(model, lora, **options):
        if isinstance(model, dict):
            save_file(model, tmp_path / "model.safetensors")
            model = tmp_path / "model.safetensors"
        if isinstance(lora, dict):
            save_file(lora, tmp_path / "lora.safetensors")
            lora = tmp_path / "lora.safetensors"
        output = tmp_path / "fused.safetensors"
        core.fuse(model, [(lora, 1.0)], output, force=True, device="cpu", **options)
        return load_file(output)

    return run


def is_close(actual, expected):
    return actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-6)


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    wrong = [key for key in expected if not is_close(actual[key], expected[key])]
    assert not wrong


def factors_of(tuned):
    """Each module's down and up factor."""
    state = get_peft_model_state_dict(tuned, save_embedding_layers=False)
    ending = ".lora_A.weight"
    return {
        key.removeprefix("base_model.model.").removesuffix(ending): (
            down.clone(),
            state[key.replace("lora_A", "lora_B")].clone(),
        )
        for key, down in state.items()
        if key.endswith(ending)
    }


def flat(prefix, factors):
    """As kohya, musubi-tuner, OneTrainer and LyCORIS write them."""
    return {
        prefix + module.replace(".", "_") + suffix: value
        for module, (down, up) in factors.items()
        for suffix, value in (
            (".lora_down.weight", down),
            (".lora_up.weight", up),
            (".alpha", torch.tensor(ALPHA)),
        )
    }


def dotted(prefix, factors, down_name="lora_A", up_name="lora_B"):
    """As diffusers, ComfyUI, ai-toolkit and DiffSynth write them, with no alpha."""
    return {
        f"{prefix}{module}.{name}.weight": value
        for module, (down, up) in factors.items()
        for name, value in ((down_name, down), (up_name, up * ALPHA / RANK))
    }


def random_factors(state, prefix=""):
    """A LoRA on every matrix and kernel of the state, and the state with it added."""
    generator = torch.Generator().manual_seed(2)
    factors, patched = {}, dict(state)
    for key, weight in state.items():
        if key.endswith(".weight") and weight.ndim > 1:
            down = 0.2 * torch.randn(RANK, *weight.shape[1:], generator=generator)
            up = 0.2 * torch.randn(len(weight), RANK, generator=generator)
            patched[key] = weight + ALPHA / RANK * (up @ down.flatten(1)).view_as(weight)
            module = key.removeprefix(prefix).removesuffix(".weight")
            factors[module] = down, up.view(*up.shape, *[1] * (weight.ndim - 2))
    return factors, patched


@pytest.mark.parametrize("name", models.DENOISERS)
def test_diffusers_named_lora_equals_peft_in_both_layouts(tmp_path, fuse, name):
    module = build(name)
    state = state_of(module)
    native = in_layout(state, "native")
    tuned = models.peft_lora(module)
    tuned.save_pretrained(tmp_path / "peft")
    factors = factors_of(tuned)
    expected = models.merged(tuned)
    is_unet = hasattr(module, "down_blocks")

    assert not any(torch.equal(state[f"{m}.weight"], expected[f"{m}.weight"]) for m in factors)
    assert_close(fuse(state, tmp_path / "peft"), expected)
    for lora in (
        tmp_path / "peft",
        dotted("unet." if is_unet else "transformer.", factors),
        flat("lora_unet_" if is_unet else "lora_transformer_", factors),
    ):
        assert_close(converted_by_diffusers(name, fuse(native, lora), module.config), expected)


@pytest.mark.parametrize("name", models.DENOISERS)
def test_native_named_lora_equals_addition_then_diffusers_converter(fuse, name):
    module = build(name)
    state = state_of(module)
    native = in_layout(state, "native")
    factors, patched = random_factors(native, "model.diffusion_model.")
    expected = converted_by_diffusers(name, patched, module.config)

    assert_close(fuse(state, flat("lora_unet_", factors)), expected)
    assert_close(fuse(state, dotted("diffusion_model.", factors)), expected)
    assert_close(fuse(native, flat("lora_unet_", factors)), patched)
    bare = dotted("", factors, "lora_A.default", "lora_B.default")
    assert_close(fuse(native, bare, layout="diffusers"), expected)


@pytest.mark.parametrize("name", models.TEXT_MODELS)
def test_transformers_model_equals_peft(tmp_path, fuse, name):
    module = build(name)
    module.save_pretrained(tmp_path / "base")
    tuned = models.peft_lora(module)
    tuned.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")

    fused = fuse(tmp_path / "base", tmp_path / "peft")

    assert_close(fused, load_file(tmp_path / "merged" / "model.safetensors"))
    base = load_file(tmp_path / "base" / "model.safetensors")
    assert sum(not torch.equal(base[key], fused[key]) for key in base) >= 8


@pytest.mark.parametrize("name", ["llama-mixtral", "llama-qwen3_moe"])
def test_lora_on_stacked_experts_lands_on_each_expert(tmp_path, fuse, name):
    module = build(name)
    module.save_pretrained(tmp_path / "base")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    tuned = models.peft_lora(module, target_modules=["q_proj"], target_parameters=experts)
    tuned.save_pretrained(tmp_path / "peft")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")

    fused = fuse(tmp_path / "base", tmp_path / "peft")

    assert_close(fused, load_file(tmp_path / "merged" / "model.safetensors"))
    base = load_file(tmp_path / "base" / "model.safetensors")
    assert not any(torch.equal(base[key], fused[key]) for key in base if ".experts." in key)


@pytest.mark.parametrize(("trained", "layout"), [("llama", "fused"), ("phi3", "separate")])
def test_lora_crosses_between_separate_and_fused_projections(tmp_path, fuse, trained, layout):
    module = build(trained)
    tuned = models.peft_lora(module)
    tuned.save_pretrained(tmp_path / "peft", save_embedding_layers=False)

    fused = fuse(in_layout(state_of(module), layout), tmp_path / "peft")

    assert_close(fused, in_layout(models.merged(tuned), layout))


def test_lora_of_the_language_model_alone_fits_its_vision_language_model(fuse):
    text = state_of(build("llama"))
    factors, patched = random_factors(text)
    tower = {"vision_tower.vision_model.post_layernorm.weight": torch.ones(4)}

    lora = dotted("base_model.model.", factors)
    for key in [key for key in lora if "lora_A" in key]:  # with no config, a file needs its alphas
        lora[key.replace("lora_A.weight", "alpha")] = torch.tensor(float(len(lora[key])))

    fused = fuse(prefixed("language_model.", text) | tower, lora)

    assert_close(fused, prefixed("language_model.", patched) | tower)


def test_sdxl_lora_reaches_both_text_encoders_of_a_file_and_a_pipeline(tmp_path, fuse):
    parts = {name: build(name) for name in ("sdxl", "clip_l", "clip_g")}
    tuned = {name: models.peft_lora(module) for name, module in parts.items()}
    lora = (
        flat("lora_unet_", factors_of(tuned["sdxl"]))
        | flat("lora_te1_text_model_", factors_of(tuned["clip_l"]))
        | flat("lora_te2_", factors_of(tuned["clip_g"]))
    )
    vae = build("vae")
    expected = models.sdxl_all_in_one(*(each.merge_and_unload() for each in tuned.values()), vae)
    folders = dict(zip(("unet", "text_encoder", "text_encoder_2"), parts.values(), strict=True))
    pipeline = models.save_pipeline(tmp_path / "pipeline", **folders, vae=vae)

    assert_close(fuse(models.sdxl_all_in_one(*parts.values(), vae), lora), expected)
    assert_close(fuse(pipeline, lora, layout="native"), expected)


def test_sd2_text_lora_lands_in_open_clip(fuse):
    unet, encoder = in_layout(state_of(build("sd2")), "native"), build("clip_l")
    tuned = models.peft_lora(encoder)
    lora = flat("lora_te_text_model_", factors_of(tuned))

    def all_in_one(clip):
        return unet | prefixed("cond_stage_model.model.", models.open_clip_state(clip))

    assert_close(fuse(all_in_one(encoder), lora), all_in_one(tuned.merge_and_unload()))


def test_flux_lora_reaches_clip_and_t5_in_an_all_in_one_file(fuse):
    flux = prefixed("model.diffusion_model.", in_layout(state_of(build("flux1")), "native"))
    clip, t5 = build("clip_l"), build("t5")
    tuned = models.peft_lora(clip), models.peft_lora(t5)
    lora = flat("lora_te1_text_model_", factors_of(tuned[0]))
    lora |= flat("lora_te3_", factors_of(tuned[1]))

    def all_in_one(clip, t5):
        encoders = prefixed("clip_l.transformer.", models.clip_state(clip))
        encoders |= prefixed("t5xxl.transformer.", state_of(t5))
        return flux | prefixed("text_encoders.", encoders)

    expected = all_in_one(*(each.merge_and_unload() for each in tuned))
    assert_close(fuse(all_in_one(clip, t5), lora), expected)


def test_xlabs_lora_equals_diffusers_reading_of_it(fuse):
    state = state_of(build("flux1"))
    native = in_layout(state, "native")
    factors, _ = random_factors(native)
    xlabs = {
        f"double_blocks.0.processor.{layer}_lora{number}": factors[
            f"double_blocks.0.{stream}_attn.{layer}"
        ]
        for layer in ("qkv", "proj")
        for number, stream in ((1, "img"), (2, "txt"))
    }
    down, up = factors["single_blocks.1.linear1"]
    xlabs["single_blocks.1.processor.qkv_lora"] = down, up[: 3 * models.WIDTH].clone()
    xlabs["single_blocks.1.processor.proj_lora"] = factors["single_blocks.1.linear2"]
    lora = dotted("", xlabs, "down", "up")
    read = _convert_xlabs_flux_lora_to_diffusers(dict(lora))
    expected = dict(state)
    for key, down in read.items():
        if "lora_A" in key:
            weight = key.removeprefix("transformer.").replace(".lora_A", "")
            expected[weight] = state[weight] + read[key.replace("lora_A", "lora_B")] @ down

    assert_close(fuse(state, lora), expected)
    assert_close(converted_by_diffusers("flux1", fuse(native, lora), None), expected)


def test_comfy_linear1_qkv_is_the_first_rows_of_linear1(fuse):
    native = in_layout(state_of(build("flux1")), "native")
    key, rows = "single_blocks.0.linear1.weight", 3 * models.WIDTH
    factors, patched = random_factors({"single_blocks.0.linear1_qkv.weight": native[key][:rows]})

    fused = fuse(native, dotted("diffusion_model.", factors))

    assert_close(fused, native | {key: torch.cat([*patched.values(), native[key][rows:]])})


@pytest.mark.parametrize(
    ("name", "layout", "prefix"),
    [("hunyuan_video", "comfy", "diffusion_model."), ("flux1", "diffsynth", "")],
)
def test_lora_in_a_further_naming_fits_the_other_layouts(fuse, name, layout, prefix):
    state = state_of(build(name))
    native = in_layout(state, "native")
    view = models.model_of(native).components[0].view(layout)
    factors, patched = random_factors(models.gathered(view, native))
    # These namings only rename, so each tensor has one source.
    patched_native = {mosaic.sources[0]: patched[each] for each, mosaic in view.items()}

    fused = fuse(state, dotted(prefix, factors))

    assert_close(fused, converted_by_diffusers(name, patched_native, None))


def test_image_attention_is_named_and_can_be_left_out_on_a_text_to_video_model(fuse):
    image_model = in_layout(state_of(build("wan-i2v")), "native")
    factors, patched = random_factors(image_model)
    text_model = {key: value for key, value in image_model.items() if "img" not in key}

    with pytest.raises(RefusalError, match="image attention"):
        fuse(text_model, flat("lora_unet_", factors))
    fused = fuse(text_model, flat("lora_unet_", factors), skip_absent=True)

    assert_close(fused, {key: patched[key] for key in text_model})
