import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

from tensorweld import core
from tensorweld.core import RefusalError
from tensorweld.core.aoa import evaluate, parse
from tensorweld.core.families import convert, open_model
from tests.support import models
from tests.support.models import assert_same, build, in_layout, model_of, prefixed, state_of


@pytest.mark.parametrize("name", [*models.DENOISERS, "vae"])
def test_conversion_equals_diffusers_converter_and_converts_back(name):
    module = build(name)
    state = state_of(module)
    native = in_layout(state, "native")

    assert_same(models.converted_by_diffusers(name, native, module.config), state)
    assert_same(in_layout(native, "diffusers"), state)
    for tensors in (state, native):
        (component,) = model_of(tensors).components
        assert component.family.name == models.family_of(name)
    assert component.layout == "native"


@pytest.mark.parametrize("name", [*models.DENOISERS, "vae", "clip_l", "clip_g"])
def test_every_file_layout_is_recognised_and_holds_the_same_values(name):
    native = in_layout(state_of(build(name)), "native")
    family = model_of(native).components[0].family
    for layout in (each for each, known in family.layouts.items() if known.marks):
        converted = in_layout(native, layout)
        (component,) = model_of(converted).components
        assert (component.family, component.layout) == (family, layout)
        assert_same(in_layout(converted, "native"), native)


@pytest.mark.parametrize("name", models.DENOISERS)
def test_program_text_runs_by_itself(name):
    state = state_of(build(name))
    component = model_of(in_layout(state, "native")).components[0]
    remap = evaluate(parse(component.family.program("diffusers")), component.view("native"))
    assert models.shapes_of(remap.tensors) == models.shapes_of(state)


def test_open_clip_equals_diffusers_converter():
    encoder = build("clip_g")
    prefix = "conditioner.embedders.1.model."
    native = prefixed(prefix, models.open_clip_state(encoder))

    expected = single_file_utils.convert_open_clip_checkpoint(encoder, native, prefix=prefix)

    assert_same(expected, state_of(encoder))
    assert_same(in_layout(native, "diffusers"), expected)


def test_separate_and_fused_projections_compute_the_same():
    llama, phi3 = build("llama", rms_norm_eps=1e-5), build("phi3", seed=1)
    fused = in_layout(state_of(llama), "fused")
    phi3.load_state_dict(fused)
    tokens = torch.arange(8)[None]

    torch.testing.assert_close(phi3(tokens).logits, llama(tokens).logits)
    assert_same(in_layout(fused, "separate"), state_of(llama))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama-mixtral", "stacked"),
        ("llama-qwen3_moe", "stacked"),
        ("qwen_vl", "runtime"),
        ("qwen_vl-3", "runtime"),
        ("llava", "runtime5"),
    ],
)
def test_view_of_a_saved_model_is_what_transformers_holds_in_memory(tmp_path, name, layout):
    module = build(name)
    module.save_pretrained(tmp_path)
    (component,) = open_model(tmp_path).components
    saved = load_file(tmp_path / "model.safetensors")

    assert_same(models.gathered(component.view(layout), saved), state_of(module))


def test_a_language_model_is_native_as_it_was_published(tmp_path):
    module = build("qwen_vl-3")
    module.save_pretrained(tmp_path / "base")

    core.convert(tmp_path / "base", tmp_path / "out", layout="native")

    assert_same(load_file(tmp_path / "out" / "model.safetensors"), state_of(module))
    assert_same(state_of(type(module).from_pretrained(tmp_path / "out")), state_of(module))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("flux1", {"axes_dims_rope": (16, 56, 56)}),
        ("chroma", {}),
        ("flux2", {"guidance_embeds": False}),
    ],
)
def test_diffusers_loads_the_converted_folder(tmp_path, name, changes):
    module = build(name, attention_head_dim=128, num_attention_heads=1, **changes)
    save_file(in_layout(state_of(module), "native"), tmp_path / "native.safetensors")

    core.convert(tmp_path / "native.safetensors", tmp_path / "out", layout="diffusers")

    loaded = type(module).from_pretrained(tmp_path / "out")
    assert_same(state_of(loaded), state_of(module))
    assert list(loaded.config.axes_dims_rope) == list(module.config.axes_dims_rope)


@pytest.mark.parametrize("name", ["flux1", "sd1", "wan", "hunyuan_video"])
def test_a_config_that_the_shapes_do_not_settle_is_not_guessed(name):
    converted = convert(model_of(in_layout(state_of(build(name)), "native")), "diffusers")
    assert converted.config is None
    assert "config.json" in converted.notes[0]


@pytest.fixture(scope="module")
def sdxl():
    names = {"unet": "sdxl", "text_encoder": "clip_l", "text_encoder_2": "clip_g", "vae": "vae"}
    return {folder: build(name) for folder, name in names.items()}


def test_all_in_one_file_gives_its_denoiser_and_lists_the_rest(sdxl):
    state = models.sdxl_all_in_one(*sdxl.values()) | {"v_pred": torch.zeros(0)}

    converted = convert(model_of(state), "diffusers")

    assert_same(models.gathered(converted.tensors, state), state_of(sdxl["unet"]))
    assert set(converted.dropped) == {k for k in state if not k.startswith("model.diffusion")}
    for lost in ("CLIP-L", "CLIP-G", "VAE", "v_pred"):
        assert any(lost in note for note in converted.notes)


def test_sdxl_pipeline_becomes_an_all_in_one_file(tmp_path, sdxl):
    folder = models.save_pipeline(tmp_path / "pipeline", **sdxl)

    core.convert(folder, tmp_path / "out.safetensors", layout="native")

    written = load_file(tmp_path / "out.safetensors")
    assert convert(open_model(folder), "native").dropped == ()
    assert_same(written, models.sdxl_all_in_one(*sdxl.values()))
    vae = single_file_utils.convert_ldm_vae_checkpoint(written, sdxl["vae"].config)
    assert_same(vae, state_of(sdxl["vae"]))
    clip_l = single_file_utils.convert_ldm_clip_checkpoint(written)
    assert_same(clip_l, models.clip_state(sdxl["text_encoder"]))


@pytest.mark.parametrize("name", ["flux1", "qwen_image"])
def test_other_pipelines_give_their_denoiser_and_list_the_rest(tmp_path, name):
    denoiser = build(name)
    others = {"vae": build("vae"), "scheduler": diffusers.DDIMScheduler()}
    model = open_model(models.save_pipeline(tmp_path, transformer=denoiser, **others))

    converted = convert(model, "native")

    assert converted.tensors.keys() == in_layout(state_of(denoiser), "native").keys()
    assert set(converted.dropped) == {k for k in model.checkpoint.tensors if k.startswith("vae.")}
    assert "scheduler" in converted.notes[-1]
    assert convert(model, "diffusers").tensors.keys() == model.checkpoint.tensors.keys()


def test_own_layout_is_the_identity(sdxl):
    state = models.sdxl_all_in_one(*sdxl.values()) | {"v_pred": torch.zeros(0)}
    assert_same(in_layout(state, "native"), state)


def test_another_single_file_naming_keeps_the_prefix_and_the_other_components():
    native = prefixed("model.model.", in_layout(state_of(build("hunyuan_video")), "native"))
    state = native | prefixed("vae.", state_of(build("vae")))

    comfy = in_layout(state, "comfy")

    assert "model.model.double_blocks.0.img_attn.qkv.weight" in comfy
    assert_same(in_layout(comfy, "native"), state)


def test_tensors_that_diffusers_has_no_place_for_are_listed():
    state = state_of(build("lumina2"))
    native = in_layout(state, "native") | {"norm_final.weight": torch.ones(48)}

    converted = convert(model_of(native), "diffusers")

    assert converted.tensors.keys() == state.keys()
    assert converted.dropped == ("norm_final.weight",)


def test_parts_of_different_types_are_joined_without_rounding():
    state = {key: value.bfloat16() for key, value in state_of(build("flux1")).items()}
    q, k, v = (f"transformer_blocks.0.attn.to_{part}.weight" for part in "qkv")
    state[q] = state[q].to(torch.float8_e4m3fn)
    state["proj_out.weight"] = state["proj_out.weight"].half()

    native = in_layout(state, "native")

    joined = torch.cat([state[q].bfloat16(), state[k], state[v]])
    assert_same({"": native["double_blocks.0.img_attn.qkv.weight"]}, {"": joined})
    assert native["final_layer.linear.weight"].dtype == torch.float16


def test_refusals_name_the_cause():
    with pytest.raises(RefusalError, match="no known family, so it has no layout called native"):
        convert(model_of({"a.weight": torch.ones(2)}), "native")
    with pytest.raises(RefusalError, match="language model has no layout called diffusers"):
        convert(model_of(state_of(build("llama"))), "diffusers")
    animate = in_layout(state_of(build("wan")), "native") | {"face_adapter.w": torch.ones(2)}
    with pytest.raises(RefusalError, match=r"face_adapter\.w"):
        convert(model_of(animate), "diffusers")


def test_a_model_that_lacks_a_tensor_opens_but_does_not_convert():
    state = state_of(build("flux1"))
    del state["transformer_blocks.1.attn.to_k.weight"]
    model = model_of(state)

    assert model.title == "Flux.1"
    assert not model.components[0].view("native")
    with pytest.raises(RefusalError, match=r"transformer_blocks\.1\.attn\.to_k\.weight"):
        convert(model, "native")


PUBLISHED = ["chroma", "flux1-dev", "flux2-dev", "flux2-klein-4b", "ltxv-2b", "lumina2", "sd15"]
PUBLISHED += ["sd2", "sd3-medium", "sd35-large", "sdxl", "wan21-t2v-14b", "z-image"]


@pytest.mark.parametrize("name", [*PUBLISHED, "hunyuanvideo", "ltx2"])
def test_published_key_lists_convert_into_each_other(name):
    original, expected = (models.key_list(f"{name}-{end}") for end in ("original", "diffusers"))
    model = models.model_of_shapes(original)

    assert models.shapes_of(convert(model, "diffusers").tensors) == expected
    back = models.model_of_shapes(expected).components[0].view("native")
    assert models.shapes_of(back) == models.shapes_of(model.components[0].view("native"))


@pytest.mark.parametrize("name", [*PUBLISHED, "flux1-fill", "wan21-i2v-14b", "wan22-ti2v-5b"])
def test_config_of_a_published_model_builds_its_tensors(name):
    converted = convert(models.model_of_shapes(models.key_list(f"{name}-original")), "diffusers")

    with torch.device("meta"):
        module = getattr(diffusers, converted.config["_class_name"]).from_config(converted.config)

    assert models.shapes_of(module.state_dict()) == models.shapes_of(converted.tensors)


@pytest.mark.parametrize("source", ["shards", "renamed", "file", "file with layout", "prefix"])
def test_a_diffusers_model_gets_the_file_name_that_diffusers_loads(tmp_path, source):
    module, given, out = build("flux1"), tmp_path / "given", tmp_path / "out"
    module.save_pretrained(given)
    weights = given / "diffusion_pytorch_model.safetensors"
    if source == "shards":
        core.convert(given, given := tmp_path / "shards", shards=2)
    elif source == "renamed":
        weights.rename(given / "flux.safetensors")
    else:
        prefix = "model.diffusion_model." if source == "prefix" else ""
        save_file(prefixed(prefix, state_of(module)), given := tmp_path / "flux.safetensors")

    report = core.convert(given, out, layout="diffusers" if "layout" in source else None)

    if given.is_file():
        assert "config.json" in str(report.notes)
        module.save_config(out)
    assert_same(state_of(type(module).from_pretrained(out)), state_of(module))


def test_a_native_file_written_as_a_folder_says_that_diffusers_cannot_load_it(tmp_path):
    save_file(in_layout(state_of(build("flux1")), "native"), tmp_path / "native.safetensors")
    report = core.convert(tmp_path / "native.safetensors", tmp_path / "out")
    assert "--layout diffusers" in str(report.notes)
