import diffusers
import pytest
import torch

from tensorweld.core.families import guess_family, likely_families, open_model
from tests.support import models
from tests.support.models import WIDTH, build, in_layout, model_of, prefixed, state_of

TITLES = {
    "chroma": "Chroma",
    "clip-l": "CLIP-L",
    "flux1-dev": "Flux.1 dev",
    "flux1-fill": "Flux.1 Fill",
    "flux1-schnell": "Flux.1 schnell",
    "flux2-dev": "Flux.2 dev",
    "flux2-klein-4b": "Flux.2 klein 4B",
    "hunyuanvideo": "HunyuanVideo",
    "llama3-8b": "Llama-style language model",
    "ltx2": "LTX-2",
    "ltxv-2b": "LTX-Video 2B",
    "lumina2": "Lumina 2",
    "phi3-mini": "Phi-3-style language model",
    "qwen-image": "Qwen-Image",
    "sd15": "SD 1.5",
    "sd2": "SD 2",
    "sd3-medium": "SD 3 medium",
    "sd35-large": "SD 3.5 large",
    "sdxl": "SDXL",
    "smollm2-135m": "Llama-style language model",
    "t5xxl": "T5",
    "wan21-i2v-14b": "Wan 2.1 I2V",
    "wan21-t2v-1.3b": "Wan 2.1 T2V 1.3B",
    "wan21-t2v-14b": "Wan T2V 14B",
    "wan22-i2v-a14b": "Wan 2.2 I2V",
    "wan22-ti2v-5b": "Wan 2.2 TI2V 5B",
    "z-image": "Z-Image",
}
LISTS = sorted(path.stem for path in models.KEY_LISTS.glob("*.json"))


def roles(model):
    return [(each.role, each.prefix) for each in model.components]


def main_of(name, layout):
    return model_of(in_layout(state_of(build(name)), layout)).components[0]


@pytest.mark.parametrize("name", LISTS)
def test_each_published_key_list_is_recognised(name):
    model = models.model_of_shapes(models.key_list(name))
    assert model.title == TITLES[name.rpartition("-")[0]]
    assert all(each.view(layout) for each in model.components for layout in each.layouts)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sd15", ["denoiser", "clip_l", "vae", "other"]),
        ("sd2", ["denoiser", "clip_h", "vae"]),
        ("sdxl", ["denoiser", "clip_l", "clip_g", "vae"]),
    ],
)
def test_components_of_published_all_in_one_files(name, expected):
    model = models.model_of_shapes(models.key_list(f"{name}-original"))
    assert [each.role for each in model.components] == expected


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "diffusion_model.", "net."])
def test_any_prefix_beside_other_components(prefix):
    flux = in_layout(state_of(build("flux1")), "native")
    state = (
        prefixed("vae.", state_of(build("vae")))
        | prefixed("text_encoders.t5xxl.transformer.", state_of(build("t5")))
        | prefixed("text_encoders.qwen.transformer.", state_of(build("llama")))
        | {"text_encoders.t5xxl.logit_scale": torch.ones(())}
        | prefixed(prefix, flux)
    )

    model = model_of(state)

    assert roles(model) == [
        ("denoiser", prefix),
        ("t5", "text_encoders.t5xxl.transformer."),
        ("text", "text_encoders.qwen.transformer."),
        ("vae", "vae."),
        ("other", ""),
    ]
    assert model.components[0].view("native").keys() == flux.keys()
    assert model.component_of("text_encoders.t5xxl.logit_scale").family is None
    assert [each.is_text_encoder for each in model.components] == [False, True, True, False, False]


def test_pipeline_folder(tmp_path):
    folders = {"transformer": "sd3", "text_encoder": "clip_l", "text_encoder_2": "clip_g"}
    modules = {folder: build(name) for folder, name in (folders | {"text_encoder_3": "t5"}).items()}
    assert roles(open_model(models.save_pipeline(tmp_path, **modules))) == [
        ("denoiser", "transformer."),
        ("clip_l", "text_encoder."),
        ("clip_g", "text_encoder_2."),
        ("t5", "text_encoder_3."),
    ]


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("copy", ["model_ema.", "ema.", "net_ema.", "control_model."])
def test_a_second_copy_is_not_the_model(prefix, copy):
    flux = in_layout(state_of(build("flux1")), "native")

    model = model_of(prefixed(copy, flux) | prefixed(prefix, flux))

    assert roles(model) == [("denoiser", prefix), ("other", "")]
    assert set(model.components[0].keys) == prefixed(prefix, flux).keys()


def test_ema_weights_alone_are_the_model():
    assert model_of(prefixed("ema.", state_of(build("flux1")))).title == "Flux.1 dev"


@pytest.mark.parametrize(
    "name",
    [
        *("ControlNetModel", "FluxControlNetModel", "SD3ControlNetModel"),
        *("QwenImageControlNetModel", "UNetSpatioTemporalConditionModel", "UNet3DConditionModel"),
        *("UNetMotionModel", "PixArtTransformer2DModel", "AuraFlowTransformer2DModel"),
        *("HunyuanVideo15Transformer3DModel", "HunyuanImageTransformer2DModel"),
        *("OvisImageTransformer2DModel", "LongCatImageTransformer2DModel"),
        *("HeliosTransformer3DModel", "SanaTransformer2DModel", "CosmosTransformer3DModel"),
    ],
)
def test_controlnets_and_look_alikes_are_of_no_family(name):
    with torch.device("meta"):
        module = getattr(diffusers, name)()
    assert models.model_of_shapes(models.shapes_of(module.state_dict())).title is None


def test_a_unet_with_another_numbering_is_of_no_family():
    for layers in (1, 3):
        assert model_of(state_of(build("sd1", layers_per_block=layers))).title is None


def test_an_unknown_model_is_one_component():
    (component,) = model_of({"a.weight": torch.ones(2, 2)}).components
    assert (component.role, component.family, component.layouts) == ("other", None, ("native",))
    assert component.view("native")["a.weight"].sources == ("a.weight",)
    assert (component.blocks, component.block_of("a.weight")) == ((), None)


def test_blocks_have_native_names_in_every_layout():
    native, in_diffusers = main_of("sdxl", "native"), main_of("sdxl", "diffusers")
    inputs, outputs = (
        [(f"{side}_blocks", index) for index in range(9)] for side in ("input", "output")
    )

    assert native.blocks == in_diffusers.blocks == (*inputs, ("middle_block", 0), *outputs)
    assert in_diffusers.block_of("down_blocks.1.attentions.0.proj_in.weight") == ("input_blocks", 4)
    assert native.block_of("model.diffusion_model.middle_block.2.in_layers.0.bias") == (
        "middle_block",
        0,
    )
    assert native.block_of("model.diffusion_model.out.2.weight") is None


@pytest.mark.parametrize("layout", ["native", "diffusers"])
def test_parts_of_fused_tensors(layout):
    flux, h = main_of("flux1", layout), WIDTH

    assert flux.parts("single_blocks.0.linear1.weight", "native") == (h, h, h, 4 * h)
    assert flux.parts("double_blocks.1.txt_attn.qkv.bias", "native") == (h, h, h)
    assert flux.parts("single_blocks.0.linear1_qkv.weight", "comfy") == (h, h, h)
    assert flux.parts("transformer_blocks.0.attn.to_k.weight", "diffusers") == (h,)
    assert flux.parts("norm_out.linear.weight", "diffusers") == (2 * h,)
    assert flux.parts("final_layer.adaLN_modulation.1.weight", "native") == (2 * h,)
    lumina = main_of("lumina2", layout)
    assert lumina.parts("layers.0.attention.qkv.weight", "native") == (48, 24, 24)


def test_only_input_layers_may_widen():
    for layout, key in (("native", "img_in.weight"), ("diffusers", "x_embedder.weight")):
        flux = main_of("flux1", layout)
        assert [each for each in flux.keys if flux.may_widen(each) and "bias" not in each] == [key]


def test_transposed_weights_are_the_conv1d_layers():
    module = build("gpt2")
    (gpt2,) = model_of(state_of(module)).components
    conv1d = {f"{n}.weight" for n, m in module.named_modules() if isinstance(m, models.Conv1D)}
    assert set(filter(gpt2.is_transposed, gpt2.keys)) == conv1d


@pytest.mark.parametrize("layout", ["native", "diffusers"])
def test_optional_groups(layout):
    text_model, image_model = main_of("wan", layout), main_of("wan-i2v", layout)
    for naming in ("native", "diffusers"):
        for name in image_model.view(naming).keys() - text_model.view(naming).keys():
            module = name.rpartition(".")[0]
            assert text_model.optional_group(module) == "image attention"
            assert text_model.optional_group(module.replace(".", "_")) == "image attention"
            assert image_model.optional_group(module) is None
    assert text_model.optional_group("blocks.0.cross_attn.k_imgg") is None
    schnell = main_of("flux1-schnell", layout)
    assert schnell.optional_group("guidance_in_in_layer") == "guidance embedder"


def narrowed(state):
    model = model_of(state)
    return {key for key, value in state.items() if not model.is_sensitive(key, value.shape)}


@pytest.mark.parametrize("name", models.DENOISERS)
def test_the_same_values_stay_wide_in_each_layout(name):
    state = state_of(build(name))
    native = in_layout(state, "native")
    view = model_of(state).components[0].view("native")

    narrow = narrowed(native)

    bare = [key.removeprefix("model.diffusion_model.") for key in narrow]
    assert {source for key in bare for source in view[key].sources} == narrowed(state)
    assert narrow and all(native[key].ndim > 1 and key.endswith(".weight") for key in narrow)


def test_what_stays_wide():
    flux = in_layout(state_of(build("flux1")), "native")
    assert narrowed(flux) == {k for k, v in flux.items() if "_blocks." in k and v.ndim == 2}
    experts = state_of(build("llama-mixtral"))
    assert narrowed(experts) == {key for key in experts if "_proj" in key}
    assert not narrowed(state_of(build("vae")))
    names = ["tok_embeddings", "b.0.attn.q", "b.0.norm", "lm_head", "patch_embed.proj", "b.0.ff"]
    unknown = {f"{name}.weight": torch.ones(4, 4) for name in names}
    assert narrowed(unknown) == {"b.0.attn.q.weight", "b.0.ff.weight"}


def modules_of(view, wanted=""):
    return {
        name.removesuffix(".weight"): tensor.shape[:2]
        for name, tensor in view.items()
        if name.endswith(".weight") and len(tensor.shape) > 1 and wanted in name
    }


@pytest.mark.parametrize("layout", ["native", "diffusers"])
@pytest.mark.parametrize("name", models.DENOISERS)
def test_guess_from_a_lora_on_every_layer(name, layout):
    component = main_of(name, layout)
    modules = modules_of(component.view(layout))
    underscored = {module.replace(".", "_"): size for module, size in modules.items()}

    assert likely_families(modules) == likely_families(underscored)
    assert component.family in likely_families(modules)
    # These differ from a relative only in their published widths.
    if name not in ("ltx_video", "lumina2", "z_image"):
        assert guess_family(modules) is component.family


@pytest.mark.parametrize("layout", ["native", "diffusers"])
@pytest.mark.parametrize("name", [each for each in LISTS if "transformers" not in each])
def test_a_lora_on_attention_alone_is_never_guessed_wrong(name, layout):
    component = models.model_of_shapes(models.key_list(name)).components[0]
    modules = modules_of(component.view(layout), "att")

    assert component.family in likely_families(modules)
    if name.startswith(("sd", "wan", "z-image", "lumina", "qwen", "ltx")):
        assert guess_family(modules) is component.family


@pytest.mark.parametrize("layout", ["native", "diffusers"])
@pytest.mark.parametrize("name", ["flux1-dev", "flux2-dev", "flux2-klein-4b", "hunyuanvideo"])
def test_guess_among_the_families_that_share_flux_blocks(name, layout):
    component = models.model_of_shapes(models.key_list(f"{name}-original")).components[0]
    modules = modules_of(component.view(layout), "_blocks.")
    assert guess_family(modules) is component.family


def test_no_guess_when_unsure():
    assert guess_family({}) is None
    assert guess_family({"encoder.fc": (4, 4)}) is None
    assert guess_family({"transformer_blocks.0.attn.to_q": (3072, 3072)}) is None
    assert guess_family({"mid_block_attentions_0_proj_in": (1280, 1280)}) is None
