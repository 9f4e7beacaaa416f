"""Small models of each family, built by diffusers and transformers, in each layout.

    model = build("flux1")                     # a diffusers module with random weights
    native = in_layout(state_of(model), "native")
    lora = peft_lora(model)                    # a PeftModel; `model` itself is left alone
    expected = merged(lora)

Native tensors come from our own `convert`. The family tests hold that to diffusers' converters.
"""

# ruff: noqa: E501
import copy
import inspect
import json
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.loaders import single_file_utils
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from tensorweld.core.dtypes import DType
from tensorweld.core.families import Model, convert
from tensorweld.core.geometry import Mosaic, row_major_strides
from tensorweld.core.storage import Checkpoint

KEY_LISTS = Path(__file__).parents[3] / "shared" / "keylists"
WIDTH = 32
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_FLUX = _HEADS | {"num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 24}
_UNET = {"block_out_channels": (8, 16, 24, 24), "norm_num_groups": 4, "attention_head_dim": 2}
_XL = _UNET | {
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 40,
}
_DOWN, _UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"
_WAN = _HEADS | {"num_layers": 2, "text_dim": 24, "freq_dim": 8, "ffn_dim": 40, "in_channels": 4}
_LTX = _HEADS | {"num_layers": 2, "cross_attention_dim": WIDTH, "caption_channels": 24}
_IDEOGRAM = _HEADS | {
    **{"num_layers": 2, "intermediate_size": 40, "adaln_dim": 8, "llm_features_dim": 24},
    "mrope_section": (4, 2, 2),
}

# The part of a name before a dash is its family's.
# fmt: off
DENOISERS = {
    "flux1": ("FluxTransformer2DModel", _FLUX | {"guidance_embeds": True, "pooled_projection_dim": 12, "axes_dims_rope": (4, 6, 6)}),
    "flux1-schnell": ("FluxTransformer2DModel", _FLUX | {"pooled_projection_dim": 12}),
    "chroma": ("ChromaTransformer2DModel", _FLUX | {"approximator_hidden_dim": 24, "approximator_layers": 2}),
    "flux2": ("Flux2Transformer2DModel", _FLUX),
    "flux3": ("Flux3Transformer2DModel", _FLUX | {"flow_map": True, "axes_dims_rope": (4, 4, 4, 4)}),
    "sd1": ("UNet2DConditionModel", _UNET | {"cross_attention_dim": 768}),
    "sd2": ("UNet2DConditionModel", _UNET | {"cross_attention_dim": 1024, "use_linear_projection": True}),
    "sdxl": ("UNet2DConditionModel", _XL | {
        "block_out_channels": (8, 16, 24), "cross_attention_dim": 2048,
        "transformer_layers_per_block": (1, 1, 2),
        "down_block_types": ("DownBlock2D", _DOWN, _DOWN), "up_block_types": (_UP, _UP, "UpBlock2D"),
    }),
    "sdxl_refiner": ("UNet2DConditionModel", _XL | {
        "cross_attention_dim": 1280,
        "down_block_types": ("DownBlock2D", _DOWN, _DOWN, "DownBlock2D"),
        "up_block_types": ("UpBlock2D", _UP, _UP, "UpBlock2D"),
    }),
    "sd3": ("SD3Transformer2DModel", _HEADS | {
        "num_layers": 3, "joint_attention_dim": 24, "caption_projection_dim": WIDTH,
        "pooled_projection_dim": 12, "pos_embed_max_size": 4, "sample_size": 8,
        "dual_attention_layers": (0,), "qk_norm": "rms_norm",
    }),
    "wan": ("WanTransformer3DModel", _WAN),
    "wan-i2v": ("WanTransformer3DModel", _WAN | {"image_dim": 12, "added_kv_proj_dim": WIDTH}),
    "wan-vace": ("WanVACETransformer3DModel", _WAN | {"vace_layers": [0, 1], "vace_in_channels": 6}),
    "hunyuan_video": ("HunyuanVideoTransformer3DModel", _HEADS | {
        "num_layers": 2, "num_single_layers": 2, "text_embed_dim": 24, "pooled_projection_dim": 12,
    }),
    "ltx_video": ("LTXVideoTransformer3DModel", _LTX),
    "ltx2": ("LTX2VideoTransformer3DModel", _LTX | {
        "audio_num_attention_heads": 2, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 16,
    }),
    "qwen_image": ("QwenImageTransformer2DModel", _HEADS | {"num_layers": 2, "joint_attention_dim": 24}),
    "qwen_image21": ("QwenImage21Transformer2DModel", _HEADS | {"num_layers": 2, "context_in_dim": 24, "axes_dims_rope": (4, 6, 6)}),
    "lumina2": ("Lumina2Transformer2DModel", {
        "hidden_size": 48, "num_attention_heads": 4, "num_kv_heads": 2, "num_layers": 2,
        "multiple_of": 8, "axes_dim_rope": (4, 4, 4), "cap_feat_dim": 24,
    }),
    "z_image": ("ZImageTransformer2DModel", {
        "dim": WIDTH, "n_heads": 2, "n_kv_heads": 2, "n_layers": 2, "n_refiner_layers": 1,
        "cap_feat_dim": 24, "axes_dims": [4, 6, 6],
    }),
    "krea2": ("Krea2Transformer2DModel", _HEADS | {
        "num_layers": 2, "num_key_value_heads": 1, "intermediate_size": 40, "text_hidden_dim": 24,
        "num_text_layers": 3, "text_num_attention_heads": 2, "text_num_key_value_heads": 2,
        "text_intermediate_size": 20, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1,
        "axes_dims_rope": (4, 6, 6),
    }),
    "ideogram4": ("Ideogram46Transformer2DModel", _IDEOGRAM),
    "ernie_image": ("ErnieImageTransformer2DModel", {
        "hidden_size": WIDTH, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 40,
        "text_in_dim": 24, "rope_axes_dim": (4, 6, 6),
    }),
    "hidream": ("HiDreamImageTransformer2DModel", _HEADS | {
        "patch_size": 2, "in_channels": 4, "num_layers": 1, "num_single_layers": 1,
        "caption_channels": [24, 12], "text_emb_dim": 12, "llama_layers": (0, 1),
        "num_routed_experts": 2,
    }),
    "cosmos2": ("CosmosTransformer3DModel", _HEADS | {
        "num_layers": 2, "text_embed_dim": 24, "adaln_lora_dim": 8, "extra_pos_embed_type": None,
    }),
}
VAE = ("AutoencoderKL", {
    "block_out_channels": (8, 8, 16, 16), "norm_num_groups": 4,
    "down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4,
})

_TEXT = {
    "vocab_size": 50, "hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 2,
    "num_attention_heads": 4, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}
_LLAMA = _TEXT | {"num_key_value_heads": 2, "tie_word_embeddings": False}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": WIDTH, "patch_size": 2}
TEXT_MODELS = {
    "clip_l": ("CLIPTextModel", _TEXT),
    "clip_g": ("CLIPTextModelWithProjection", _TEXT | {"projection_dim": WIDTH}),
    "t5": ("T5EncoderModel", {"vocab_size": 50, "d_model": WIDTH, "d_kv": 4, "d_ff": 40, "num_layers": 2, "num_heads": 4, "feed_forward_proj": "gated-gelu"}),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "llama-bare": ("LlamaModel", _LLAMA),
    "llama-mixtral": ("MixtralForCausalLM", _LLAMA | {"num_local_experts": 3}),
    "llama-qwen3_moe": ("Qwen3MoeForCausalLM", _LLAMA | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 8}),
    "phi3": ("Phi3ForCausalLM", _LLAMA),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 50, "n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 2}),
    "qwen_vl": ("Qwen2_5_VLForConditionalGeneration", {"text_config": _LLAMA | _MROPE, "vision_config": _QWEN_TOWER}),
    "qwen_vl-3": ("Qwen3VLForConditionalGeneration", {
        "text_config": _LLAMA | _MROPE | {"head_dim": 8},
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    }),
    "llava": ("LlavaForConditionalGeneration", {"text_config": _LLAMA | {"model_type": "llama"}, "vision_config": _TOWER | {"model_type": "clip_vision_model"}}),
    "llava-gemma3": ("Gemma3ForConditionalGeneration", {"text_config": _LLAMA | {"head_dim": 8}, "vision_config": _TOWER, "mm_tokens_per_image": 4, "tie_word_embeddings": False}),
}
# fmt: on

_CONVERTERS = {
    "flux1": "flux_transformer_checkpoint_to_diffusers",
    "chroma": "chroma_transformer_checkpoint_to_diffusers",
    "flux2": "flux2_transformer_checkpoint_to_diffusers",
    "flux3": "flux3_transformer_checkpoint_to_diffusers",
    **dict.fromkeys(("sd1", "sd2", "sdxl", "sdxl_refiner"), "ldm_unet_checkpoint"),
    "sd3": "sd3_transformer_checkpoint_to_diffusers",
    "wan": "wan_transformer_to_diffusers",
    "hunyuan_video": "hunyuan_video_transformer_to_diffusers",
    "ltx_video": "ltx_transformer_checkpoint_to_diffusers",
    "ltx2": "ltx2_transformer_to_diffusers",
    "qwen_image": "hidream_transformer_to_diffusers",  # removes the prefix, and nothing else
    "qwen_image21": "qwen_image21_transformer_checkpoint_to_diffusers",
    "lumina2": "lumina2_to_diffusers",
    "z_image": "z_image_transformer_checkpoint_to_diffusers",
    "krea2": "krea2_transformer_checkpoint_to_diffusers",
    "ideogram4": "ideogram4_6_transformer_checkpoint_to_diffusers",
    "ernie_image": "ernie_image_transformer_checkpoint_to_diffusers",
    "hidream": "hidream_transformer_to_diffusers",
    "cosmos2": "cosmos_transformer_checkpoint_to_diffusers",
    "vae": "ldm_vae_checkpoint",
}
_PUBLISHED_WIDTHS = {"3072": str(WIDTH), "2304": "48", "768": "24"}


def family_of(name):
    return name.partition("-")[0]


def build(name, seed=0, **changes):
    """The model called `name` in DENOISERS or TEXT_MODELS, or "vae", with no constant tensor."""
    torch.manual_seed(seed)
    if name in TEXT_MODELS:
        class_name, options = TEXT_MODELS[name]
        kind = getattr(transformers, class_name)
        model = kind(kind.config_class(**copy.deepcopy(options | changes)))
    else:
        class_name, options = VAE if name == "vae" else DENOISERS[name]
        model = getattr(diffusers, class_name)(**options | changes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1)
    return model.eval()


def state_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def model_of(state):
    return Model.of(Checkpoint.from_state_dict(state))


def model_of_shapes(shapes):
    """A model with no values, from names and shapes."""
    tensors = {key: Mosaic.whole(key, tuple(shape), DType.BF16) for key, shape in shapes.items()}
    return Model.of(Checkpoint(None, tensors))


def key_list(name):
    """A published model's names and shapes. The test is skipped where the lists are absent."""
    if not KEY_LISTS.is_dir():
        pytest.skip("the published key lists are not here")
    lists = json.loads((KEY_LISTS / f"{name}.json").read_text())
    return {key: tuple(shape) for key, shape in lists.items()}


def shapes_of(tensors):
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


def gathered(mosaics, state):
    """The mosaics' values, by torch's own striding."""
    result = {}
    for name, mosaic in mosaics.items():
        out = result[name] = torch.zeros(
            mosaic.shape, dtype=getattr(torch, mosaic.dtype.torch_name)
        )
        strides = row_major_strides(mosaic.shape)
        for piece in mosaic.pieces:
            lengths = [run.length for run in piece.runs]
            source = state[piece.source].flatten().clone()
            values = source.as_strided(lengths, [run.stride for run in piece.runs], piece.offset)
            steps = [run.step * strides[run.axis] for run in piece.runs]
            out.as_strided(lengths, steps, int(np.dot(piece.start, strides))).copy_(values)
    return result


def in_layout(state, layout):
    """What `convert` makes of a state dict. SD's native keys have their usual prefix."""
    return gathered(convert(model_of(state), layout).tensors, state)


def converted_by_diffusers(name, native, config):
    """diffusers' own converter, with the published width it spells out changed to ours."""
    function = getattr(single_file_utils, "convert_" + _CONVERTERS[family_of(name)])
    source = re.sub(
        r"\b(3072|2304|768)\b", lambda n: _PUBLISHED_WIDTHS[n[0]], inspect.getsource(function)
    )
    scope = dict(vars(single_file_utils))
    exec(source, scope)
    return scope[function.__name__](dict(native), config=config)


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def peft_lora(model, seed=1, **options):
    """A copy of the model with a non-zero LoRA on every linear and convolution layer."""
    kinds = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, Conv1D)
    targets = [name for name, each in model.named_modules() if isinstance(each, kinds)]
    if is_gpt2 := isinstance(model, transformers.GPT2LMHeadModel):
        targets.remove("lm_head")
    settings = {"r": 2, "lora_alpha": 3, "fan_in_fan_out": is_gpt2}
    settings["target_modules"] = "|".join(map(re.escape, targets))
    torch.manual_seed(seed)
    tuned = get_peft_model(copy.deepcopy(model), LoraConfig(**settings | options))
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.2)
    return tuned


def merged(tuned):
    """peft's own fusion. It takes the adapter out of `tuned`, so save that first."""
    return state_of(tuned.merge_and_unload())


def save_pipeline(folder, **modules):
    """A diffusers pipeline's folder with these sub-folders and no others."""
    for name, module in modules.items():
        module.save_pretrained(folder / name)
    index = {
        name: [type(m).__module__.split(".")[0], type(m).__name__] for name, m in modules.items()
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def clip_state(model):
    """A CLIP text encoder's tensors as files hold them, with `text_model.` in front."""
    state = state_of(model)
    return state if hasattr(model, "text_model") else prefixed("text_model.", state)


def open_clip_state(model):
    return in_layout(state_of(model), "native")


def sdxl_all_in_one(unet, clip_l, clip_g, vae):
    return (
        in_layout(state_of(unet), "native")
        | prefixed("conditioner.embedders.0.transformer.", clip_state(clip_l))
        | prefixed("conditioner.embedders.1.model.", open_clip_state(clip_g))
        | prefixed("first_stage_model.", in_layout(state_of(vae), "native"))
    )
