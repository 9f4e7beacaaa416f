import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file

from tensorweld.core import RefusalError
from tensorweld.core.plan.recipe import LoraEntry
from tensorweld.core.tools import Combine, ConvertLora, combine, convert_lora
from tests.support.adapters import factors, peft_adapter
from tests.support.models import build, merged


def trained(files, name, **settings):
    config, folder = LoraConfig(r=2, lora_alpha=3, **settings), files.home / "lora"
    return peft_adapter(build(name), config, folder, save_embedding_layers=False), folder


@pytest.mark.parametrize("name", ["llama", "llama-bare", "llava", "qwen_vl", "phi3"])
def test_peft_loads_a_language_models_merged_lora(files, name):
    tuned, lora = trained(files, name, target_modules=["q_proj", "qkv_proj", "qkv", "down_proj"])
    halves = (LoraEntry(lora, 0.25), LoraEntry(lora, 0.75))
    combine(Combine(loras=halves, output=files.home / "both"))
    again = PeftModel.from_pretrained(build(name), files.home / "both")
    torch.testing.assert_close(merged(again), merged(tuned))


@pytest.mark.parametrize(
    ("old", "tower"),
    [
        ("model.layers", "visual.blocks.0.attn.qkv"),
        ("language_model.model.layers", "vision_tower.encoder.layers.0.mlp.fc1"),
    ],
)
def test_loras_from_two_versions_of_transformers_get_the_newer_names(files, old, tower):
    names = [(f"{old}.0.mlp.down_proj", tower)]
    names.append(("model.language_model.layers.0.mlp.down_proj", f"model.{tower}"))
    loras = (factors(text, 8, 8)[0] | factors(vision, 8, 8)[0] for text, vision in names)
    entries = tuple(LoraEntry(files.save(str(n), each)) for n, each in enumerate(loras))
    combine(Combine(loras=entries, to="peft", output=files.out))
    found = {key.rsplit(".", 2)[0] for key in load_file(files.out)}
    assert found == {f"base_model.model.{name}" for name in names[1]}


def test_stacked_experts_need_the_model(files):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    _, lora = trained(files, "llama-mixtral", **targets)
    with pytest.raises(RefusalError, match=r"experts.*--model"):
        combine(Combine(loras=(LoraEntry(lora),), output=files.out))


@pytest.mark.parametrize(("name", "layer"), [("t5", "q"), ("clip_l", "fc1")])
def test_a_lone_text_encoder_is_not_named_as_a_unet(files, name, layer):
    _, lora = trained(files, name, target_modules=[layer])
    with pytest.raises(RefusalError, match=r"text encoder.*--model"):
        convert_lora(ConvertLora(lora=lora, to="kohya", output=files.out))


@pytest.mark.parametrize(
    ("family", "block"), [("hunyuan_video", "transformer_blocks.1"), ("lumina2", "layers.1")]
)
def test_a_lone_part_of_a_fused_layer_does_not_keep_its_old_name(files, family, block):
    lora = files.save("a", factors(f"transformer.{block}.attn.to_v", 8, 8)[0])
    with pytest.raises(RefusalError, match=r"only part of a layer.*--model"):
        convert_lora(ConvertLora(lora=lora, to="comfy", family=family, output=files.out))


@pytest.mark.parametrize(
    "slots",
    [{"oft_blocks": torch.ones(2, 4, 4)}, {"weight": torch.ones(8), "on_input": torch.tensor(0)}],
)
def test_kinds_that_show_no_shape_ask_for_the_model(files, slots):
    lora = files.save("a", {f"lycoris_fc.{slot}": each for slot, each in slots.items()})
    with pytest.raises(RefusalError, match="--model"):
        combine(Combine(loras=(LoraEntry(lora),), output=files.out))
    with pytest.raises(RefusalError, match="--model"):
        convert_lora(ConvertLora(lora=lora, to="kohya", output=files.out))
