"""Tied heads, added tokens and experts, judged by the logits of the unfused adapter."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tensorweld.core import RefusalError, fuse
from tests.support.adapters import assert_fused, fused, fused_folder, peft_adapter, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def saved_model(folder, kind="llama", **fields):
    config = transformers.AutoConfig.for_model(kind, **SMALL | fields)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder / "base")
    return model


def lora(targets=("q_proj",), **options):
    return LoraConfig(r=2, lora_alpha=6, target_modules=list(targets), **options)


def fuse_and_compare(folder, tuned):
    tensors = fused_folder(folder / "base", folder / "lora", folder / "out")
    loaded, loading = AutoModelForCausalLM.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(loading.values())
    tokens = torch.arange(loaded.config.vocab_size)[None]
    logits = tuned(input_ids=tokens).logits
    torch.testing.assert_close(loaded(tokens).logits, logits, atol=2e-5, rtol=1e-4)
    original = AutoModelForCausalLM.from_pretrained(folder / "base")(tokens[:, :50]).logits
    assert not torch.allclose(original, logits[:, :50, :50], atol=1e-4)
    return tensors, loaded.config


def test_a_lora_on_a_tied_head_unties_it(tmp_path):
    model = saved_model(tmp_path, tie_word_embeddings=True)
    tuned = peft_adapter(model, lora(["lm_head"]), tmp_path / "lora", save_embedding_layers=False)

    tensors, config = fuse_and_compare(tmp_path, tuned)

    assert torch.equal(tensors[EMBEDDING], model.model.embed_tokens.weight)
    assert config.tie_word_embeddings is False
    report = fuse(tmp_path / "base", [(tmp_path / "lora", 1)], tmp_path / "again")
    assert any("tie_word_embeddings is false" in note for note in report.notes)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("config", "stays_tied"),
    [
        (lora(["lm_head"]), False),
        (lora(["embed_tokens"]), False),
        (lora(["embed_tokens", "lm_head"]), False),
        (lora(["embed_tokens"], ensure_weight_tying=True), None),
        (lora(modules_to_save=["embed_tokens"]), False),
        (lora(modules_to_save=["lm_head"]), False),
        (lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), True),
        (lora(trainable_token_indices=[5, 9]), True),
        (lora(trainable_token_indices={"embed_tokens": [5], "lm_head": [9]}), False),
    ],
)
def test_embedding_and_head(tmp_path, config, stays_tied, tied):
    model = saved_model(tmp_path, tie_word_embeddings=tied)
    tuned = peft_adapter(model, config, tmp_path / "lora")

    tensors, written = fuse_and_compare(tmp_path, tuned)

    assert written.tie_word_embeddings == (HEAD not in tensors)
    if stays_tied is not None:
        assert written.tie_word_embeddings == (tied and stays_tied)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(["embed_tokens", "lm_head"]),
        lora(modules_to_save=["embed_tokens", "lm_head"]),
        lora(trainable_token_indices=[50, 53]),
    ],
)
def test_added_tokens(tmp_path, config, tied):
    model = saved_model(tmp_path, tie_word_embeddings=tied)
    for name in ("tokenizer.json", "tokenizer.model", "chat_template.jinja"):
        (tmp_path / "base" / name).write_text("old")
    model.resize_token_embeddings(54, mean_resizing=False)
    tuned = peft_adapter(model, config, tmp_path / "lora", save_embedding_layers=True)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (tmp_path / "lora" / name).write_text("new")

    tensors, written = fuse_and_compare(tmp_path, tuned)

    assert written.vocab_size == len(tensors[EMBEDDING]) == 54
    texts = [path for path in (tmp_path / "out").iterdir() if path.name.startswith(("tok", "chat"))]
    assert {path.name: path.read_text() for path in texts} == {
        "tokenizer.json": "new",
        "chat_template.jinja": "new",
    }


def test_factors_for_added_tokens_need_their_rows(tmp_path):
    model = saved_model(tmp_path)
    model.resize_token_embeddings(54, mean_resizing=False)
    peft_adapter(model, lora(["lm_head", "q_proj"]), tmp_path / "lora", save_embedding_layers=False)
    with pytest.raises(RefusalError, match=r"\[54, 16\].*\[50, 16\]"):
        fused_folder(tmp_path / "base", tmp_path / "lora", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_added_tokens_need_rows_in_the_head_too(tmp_path):
    model = saved_model(tmp_path)
    model.resize_token_embeddings(54, mean_resizing=False)
    config = lora(modules_to_save=["embed_tokens"])
    peft_adapter(model, config, tmp_path / "lora", save_embedding_layers=False)
    with pytest.raises(RefusalError, match=r"\[54, 16\].*\[50, 16\]"):
        fused_folder(tmp_path / "base", tmp_path / "lora", tmp_path / "out")


def test_fewer_tokens_keep_the_padding_rows(tmp_path):
    model = saved_model(tmp_path)
    base = weights_of(model)
    model.resize_token_embeddings(47)
    tuned = peft_adapter(model, lora(["embed_tokens", "lm_head"]), tmp_path / "lora")
    merged = tuned.merge_and_unload().state_dict()
    expected = {key: torch.cat([merged[key], base[key][47:]]) for key in (EMBEDDING, HEAD)}
    assert_fused(fused(base, tmp_path / "lora"), base, expected)


MIXTURES = {
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "square": ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 8}),
    "transposed": (
        "gpt_oss",
        {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 16, "head_dim": 4},
    ),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts(tmp_path, name):
    kind, fields = MIXTURES[name]
    model = saved_model(tmp_path, kind, **fields)
    config = lora(
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        rank_pattern={"experts.down_proj": 3},
        alpha_pattern={"experts.down_proj": 1},
    )
    tuned = peft_adapter(model, config, tmp_path / "lora")

    fuse_and_compare(tmp_path, tuned)
    base = weights_of(model)
    assert_fused(fused(base, tmp_path / "lora"), base, tuned.merge_and_unload().state_dict())


def test_separate_projections_on_a_fused_model(tmp_path):
    def joined(tensors):
        layer, out = "model.layers.0.", dict(tensors)
        for whole, parts in (("self_attn.qkv", "q k v"), ("mlp.gate_up", "gate up")):
            keys = [f"{layer}{whole.split('.')[0]}.{part}_proj.weight" for part in parts.split()]
            out[f"{layer}{whole}_proj.weight"] = torch.cat([out.pop(key) for key in keys])
        return out

    model = saved_model(tmp_path)
    tuned = peft_adapter(model, lora(["k_proj", "up_proj"], use_dora=True), tmp_path / "lora")
    base = joined(weights_of(model))
    assert_fused(
        fused(base, tmp_path / "lora"), base, joined(tuned.merge_and_unload().state_dict())
    )


def test_run_time_names_reach_both_towers(tmp_path):
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=SMALL | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 16},
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "base")
    tuned = peft_adapter(model, lora(["q_proj", "qkv"]), tmp_path / "lora")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    base, expected = (
        load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged")
    )

    result = fused_folder(tmp_path / "base", tmp_path / "lora", tmp_path / "out")

    assert_fused(result, base, expected)
    for key in ("visual.blocks.0.attn.qkv.weight", "model.layers.0.self_attn.q_proj.weight"):
        assert not torch.equal(result[key], base[key])
    assert (
        json.loads((tmp_path / "out" / "config.json").read_text())["text_config"]["vocab_size"]
        == 50
    )


@pytest.mark.parametrize("width", [8, 24])
def test_experts_from_before_peft_told_their_inputs_from_their_outputs(tmp_path, width):
    model = saved_model(tmp_path, "mixtral", num_local_experts=2, intermediate_size=width)
    base, module = weights_of(model), "model.layers.0.mlp.experts"
    down, up = torch.randn(2 * 3, 2 * width), torch.randn(16, 3 * 2)
    config = {"peft_type": "LORA", "lora_alpha": 3, "target_parameters": ["experts.gate_up_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"peft_version": "0.18.1"}))
    tensors = {f"base_model.model.{module}.lora_{n}.weight": t for n, t in (("A", down), ("B", up))}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    update = torch.einsum("ore,eri->eio", up.reshape(16, 3, 2), down.reshape(2, 3, -1))
    key = f"{module}.gate_up_proj"
    assert_fused(fused(base, tmp_path), base, {key: base[key] + update})


def test_two_adapters_with_different_tokenizers_are_refused(tmp_path):
    model = saved_model(tmp_path)
    model.resize_token_embeddings(54, mean_resizing=False)
    for name in ("first", "second"):
        peft_adapter(model, lora(), tmp_path / name, save_embedding_layers=True)
        (tmp_path / name / "tokenizer.json").write_text(name)
    with pytest.raises(RefusalError, match="first has rows for a different one"):
        fuse(tmp_path / "base", [(tmp_path / "first", 1), (tmp_path / "second", 1)], tmp_path / "o")


def test_a_renamed_adapter_needs_its_configuration(tmp_path):
    tuned = peft_adapter(saved_model(tmp_path), lora(), tmp_path / "lora")
    file = (tmp_path / "lora" / "adapter_model.safetensors").rename(tmp_path / "chat.safetensors")
    with pytest.raises(RefusalError, match="scale is unknown"):
        fused_folder(tmp_path / "base", file, tmp_path / "out")

    (tmp_path / "lora" / "adapter_config.json").rename(tmp_path / "adapter_config.json")
    result = fused_folder(tmp_path / "base", file, tmp_path / "out")
    base = load_file(tmp_path / "base" / "model.safetensors")
    assert_fused(result, base, tuned.merge_and_unload().state_dict())


def test_a_configuration_without_an_alpha_has_pefts_default(tmp_path):
    model = saved_model(tmp_path)
    peft_adapter(model, lora(), tmp_path / "lora")
    config = {"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"]}
    (tmp_path / "lora" / "adapter_config.json").write_text(json.dumps(config))
    fuse_and_compare(tmp_path, PeftModel.from_pretrained(model, tmp_path / "lora"))


@pytest.mark.parametrize("is_turned", [True, False])
def test_qwen3_vl_experts_stored_either_way_round(tmp_path, is_turned):
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "rope_theta": 1e4}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
    config = transformers.Qwen3VLMoeConfig(
        text_config=SMALL | experts | {"rope_parameters": rope, "head_dim": 4},
        vision_config=vision | {"out_hidden_size": 16, "deepstack_visual_indexes": [0]},
    )
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    config.save_pretrained(tmp_path / "base")
    base = weights_of(model)
    # The published files have [experts, in, out], and transformers turns them as it loads.
    turned = {k: v.mT.contiguous() for k, v in base.items() if is_turned and ".experts." in k}
    save_file(base | turned, tmp_path / "base" / "model.safetensors")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    tuned = peft_adapter(model, lora(target_parameters=targets), tmp_path / "lora")

    fused_folder(tmp_path / "base", tmp_path / "lora", tmp_path / "out")

    loaded = type(model).from_pretrained(tmp_path / "out")
    assert_fused(weights_of(loaded), base, tuned.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["c_attn", "wte"]},
        {"targets": ["c_attn"], "modules_to_save": ["wte"]},
        {"targets": ["c_attn"], "modules_to_save": ["wte", "lm_head"]},
    ],
)
def test_peft_ties_only_the_names_that_it_knows(tmp_path, options):
    model = saved_model(tmp_path, "gpt2")
    tuned = peft_adapter(model, lora(**options, ensure_weight_tying=True), tmp_path / "lora")
    fuse_and_compare(tmp_path, tuned)


@pytest.mark.parametrize(
    ("kind", "table"), [("BertForMaskedLM", "word_embeddings"), ("MambaForCausalLM", "embeddings")]
)
def test_a_table_that_cannot_be_untied_from_its_head_is_refused(tmp_path, kind, table):
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**SMALL))
    model.save_pretrained(tmp_path / "base")
    peft_adapter(model, lora([table]), tmp_path / "lora")
    with pytest.raises(RefusalError, match="also the model's head"):
        fused_folder(tmp_path / "base", tmp_path / "lora", tmp_path / "out")


def test_a_table_with_no_head_is_fused(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    model.save_pretrained(tmp_path / "base")
    tuned = peft_adapter(model, lora(["word_embeddings"]), tmp_path / "lora")
    result = fused_folder(tmp_path / "base", tmp_path / "lora", tmp_path / "out")
    assert_fused(result, weights_of(model), weights_of(tuned.merge_and_unload()))
