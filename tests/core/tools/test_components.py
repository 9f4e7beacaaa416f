import pytest
import torch
from safetensors.torch import load_file

from tensorweld.core import RefusalError, convert, fuse
from tensorweld.core.api import merge
from tests.support.adapters import factors
from tests.support.flux import flux_shapes, random_weights
from tests.support.measures import assert_accurate, assert_same_tensors
from tests.support.models import (
    build,
    clip_state,
    in_layout,
    prefixed,
    save_pipeline,
    sdxl_all_in_one,
    state_of,
)

VAE = "first_stage_model."


@pytest.fixture(scope="module")
def parts():
    return {name: build(name) for name in ("sdxl", "clip_l", "clip_g", "vae")}


def under(prefix, state):
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def test_swap_strip_cast_and_fuse_in_one_pass(files, parts):
    state = sdxl_all_in_one(*parts.values())
    model = files.save("model", state | {"model_ema.decay": torch.ones(1)})
    vae, clip = build("vae", 1), build("clip_g", 1)
    vae.save_pretrained(files.home / "vae")
    take = {
        "vae": files.home / "vae",
        "clip_g": files.save("g", prefixed("clip_g.", state_of(clip))),
    }
    lora, update = factors("lora_te2_text_model_encoder_layers_0_mlp_fc1", 40, 32)

    types = {"dtype": "fp16", "component_dtypes": {"vae": "keep", "text": "bf16"}}
    fuse(model, [lora], files.out, take=take, strip=["ema"], rounding="nearest", **types)

    result, expected = (
        load_file(files.out),
        sdxl_all_in_one(*(parts | {"clip_g": clip, "vae": vae}).values()),
    )
    key = "conditioner.embedders.1.model.transformer.resblocks.0.mlp.c_fc.weight"
    assert_accurate(result.pop(key), expected.pop(key) + update)
    dtypes = {
        "first_stage_model": torch.float32,
        "conditioner": torch.bfloat16,
        "model": torch.half,
    }
    assert_same_tensors(result, {k: v.to(dtypes[k.split(".")[0]]) for k, v in expected.items()})


def test_save_alone_strip_and_bake_back(files, parts):
    state = sdxl_all_in_one(*parts.values())
    model, vae, bare = files.save("model", state), files.home / "vae.sft", files.home / "bare.sft"

    convert(model, vae, only="vae")
    convert(model, bare, strip=["vae", "clip_l"])
    convert(bare, files.out, take={"vae": vae, "clip_l": model})

    assert_same_tensors(load_file(vae), under(VAE, state))
    assert not any(key.startswith((VAE, "conditioner.embedders.0")) for key in load_file(bare))
    assert_same_tensors(load_file(files.out), state)


def test_a_merge_leaves_the_new_vae_alone(files, parts):
    state, vae = sdxl_all_in_one(*parts.values()), in_layout(state_of(build("vae", 1)), "native")
    models = [files.save("a", state), files.save("b", {key: 3 * v for key, v in state.items()})]

    merge(models, files.out, take={"vae": files.save("vae", vae)})

    expected = {key: 2 * value for key, value in state.items()} | prefixed(VAE, vae)
    torch.testing.assert_close(load_file(files.out), expected)


def test_flux_becomes_an_all_in_one_file(files, parts):
    flux, clip = random_weights(flux_shapes(1, 1)), parts["clip_l"]
    take = {
        "clip_l": files.save("l", state_of(clip)),
        "vae": files.save("v", state_of(parts["vae"])),
    }

    convert(files.save("flux", flux), files.out, take=take)

    expected = prefixed("model.diffusion_model.", flux)
    expected |= prefixed("text_encoders.clip_l.transformer.", clip_state(clip))
    expected |= prefixed("vae.", in_layout(state_of(parts["vae"]), "native"))
    assert_same_tensors(load_file(files.out), expected)


def test_an_encoder_goes_only_where_its_family_has_one(files, parts):
    flux = files.save("flux", random_weights(flux_shapes(1, 1)))
    sdxl = files.save("sdxl", sdxl_all_in_one(*parts.values()))
    with pytest.raises(RefusalError, match="no place for a CLIP-G"):
        convert(flux, files.out, take={"clip_g": sdxl})

    t5 = state_of(build("t5"))
    wan = files.save("wan", in_layout(state_of(build("wan")), "native"))
    tokenizer = {"spiece_model": torch.arange(9, dtype=torch.uint8)}
    convert(wan, files.out, take={"t5": files.save("t5", t5 | tokenizer)})
    convert(files.out, files.home / "alone.sft", only="t5")

    expected = prefixed("umt5xxl.transformer.", t5) | tokenizer
    assert_same_tensors(under("text_encoders.", load_file(files.out)), expected)
    assert_same_tensors(load_file(files.home / "alone.sft"), t5 | tokenizer)


def test_a_scaled_encoder_keeps_its_scales_and_marker(files):
    t5 = state_of(build("t5"))
    for key in [key for key in t5 if key.endswith("q.weight")]:
        t5[key] = (t5[key] * 100).to(torch.float8_e4m3fn)
        t5[key.replace(".weight", ".scale_weight")] = torch.tensor(0.01)
    t5["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    flux, alone = files.save("flux", random_weights(flux_shapes(1, 1))), files.home / "alone.sft"

    convert(flux, files.out, take={"t5": files.save("t5", t5)})
    convert(files.out, alone, only="t5")

    assert_same_tensors(under("text_encoders.t5xxl.transformer.", load_file(files.out)), t5)
    assert_same_tensors(load_file(alone), t5)


def test_diffusers_loads_a_pipeline_part_swapped_or_alone(files, parts):
    from diffusers import AutoencoderKL

    pipeline = save_pipeline(files.home / "pipeline", unet=parts["sdxl"], vae=parts["vae"])
    new = state_of(build("vae", 1))
    take, types = {"vae": files.save("vae", in_layout(new, "native"))}, {"denoiser": "bf16"}

    convert(pipeline, files.home / "swapped", take=take, component_dtypes=types)
    convert(files.home / "swapped", files.home / "alone", only="vae")

    assert_same_tensors(state_of(AutoencoderKL.from_pretrained(files.home / "alone")), new)


def test_refusals(files, parts):
    model = files.save("model", sdxl_all_in_one(*parts.values()))
    wide = files.save("wide", state_of(build("vae", latent_channels=16)))
    for options, message in [
        ({"take": {"vae": wide}}, "where the model's VAE has"),
        ({"take": {"clip_l": wide}}, "no components of the kind clip_l"),
        ({"strip": ["vea"]}, "no component called 'vea'"),
        ({"only": "text"}, "2 components"),
        ({"component_dtypes": {"vae": "fp17"}}, "no component dtype 'fp17'"),
        ({"component_dtypes": {"t5": "fp8"}}, "no T5"),
    ]:
        with pytest.raises(RefusalError, match=message):
            convert(model, files.out, **options)
