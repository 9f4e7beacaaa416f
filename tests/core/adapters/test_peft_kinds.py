"""Each kind and option as peft saves it, against peft's own merge."""

import json

import peft
import pytest
import torch
from peft import BOFTConfig, IA3Config, LoHaConfig, LoKrConfig, LoraConfig, OFTConfig
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import GPT2Config, GPT2Model

from tensorweld.core import RefusalError, fuse
from tests.support.adapters import assert_fused, fused, matched, peft_adapter, train, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 16)
        self.wide = nn.Linear(48, 32)
        self.square = nn.Linear(32, 32)
        self.norm = nn.LayerNorm(32)
        self.conv_1d = nn.Conv1d(8, 16, 3)
        self.conv_2d = nn.Conv2d(16, 16, 3)
        self.conv_3d = nn.Conv3d(8, 12, 2)


LINEAR = ["wide", "square"]
FLAT = [*LINEAR, "conv_2d"]
EVERY = [*FLAT, "conv_1d", "conv_3d", "table"]


def lora(targets=LINEAR, **options):
    return LoraConfig(r=4, lora_alpha=12, target_modules=targets, **options)


CONFIGS = {
    "lora": lora(EVERY),
    "rslora": lora(EVERY, use_rslora=True),
    "dora": lora(EVERY, use_dora=True),
    "mica": lora(init_lora_weights="mica"),
    "nora": lora(init_lora_weights="nora"),
    "patterns": lora(
        FLAT,
        rank_pattern={"wide": 2, "^conv.*": 6},
        alpha_pattern={"sq.*e": 1, "square": 50, "ide": 3},
    ),
    "lora_bias": lora(FLAT, lora_bias=True),
    "bias all": lora(bias="all"),
    "bias lora_only": lora(bias="lora_only"),
    "modules_to_save": lora(modules_to_save=["norm", "conv_2d"]),
    "tokens": lora(trainable_token_indices={"table": [9, 5]}),
    "tokens alone": peft.TrainableTokensConfig(target_modules=["table"], token_indices=[0, 39, 7]),
    "loha": LoHaConfig(r=4, alpha=1, target_modules=[*FLAT, "conv_1d"], alpha_pattern={"wide": 9}),
    "loha tucker": LoHaConfig(r=4, alpha=1, target_modules=FLAT, use_effective_conv2d=True),
    "lokr": LoKrConfig(r=2, alpha=1, target_modules=[*FLAT, "conv_1d"], decompose_factor=2),
    "lokr both": LoKrConfig(r=1, alpha=3, target_modules=FLAT, decompose_both=True),
    "lokr tucker": LoKrConfig(r=1, alpha=3, target_modules=FLAT, use_effective_conv2d=True),
    "lokr full": LoKrConfig(r=16, alpha=4, target_modules=FLAT, rank_pattern={"wide": 32}),
    "ia3": IA3Config(target_modules=[*FLAT, "conv_3d"], feedforward_modules=["wide"]),
    "ia3 inputs": IA3Config(target_modules="square|conv_2d", feedforward_modules="sq.*|conv.*"),
    "oft": OFTConfig(oft_block_size=8, target_modules=[*FLAT, "table"]),
    "oft exact": OFTConfig(oft_block_size=8, target_modules=FLAT, use_cayley_neumann=False),
    "oft shared": OFTConfig(oft_block_size=4, target_modules=FLAT, block_share=True),
    "oft capped": OFTConfig(oft_block_size=8, target_modules=FLAT, coft=True, eps=0.5),
    "oft 3 terms": OFTConfig(oft_block_size=8, target_modules=FLAT, num_cayley_neumann_terms=3),
    "boft": BOFTConfig(boft_block_size=4, target_modules=FLAT),
    "boft 3 stages": BOFTConfig(boft_block_size=4, boft_n_butterfly_factor=3, target_modules=FLAT),
}


@pytest.fixture(autouse=True)
def butterflies_without_cuda(monkeypatch):
    """peft builds block diagonals with a CUDA extension, and drops to one stage without it."""

    class Extension:
        @staticmethod
        def forward(stages):
            return [torch.stack([torch.block_diag(*blocks) for blocks in stages])]

    monkeypatch.setattr("peft.tuners.boft.layer.get_fbd_cuda", lambda: Extension)


@pytest.mark.parametrize("name", CONFIGS)
def test_kind_equals_the_merge(tmp_path, name, device):
    model = Layers()
    base, model_file, out = (
        weights_of(model),
        tmp_path / "m.safetensors",
        tmp_path / "o.safetensors",
    )
    save_file(base, model_file)
    expected = peft_adapter(model, CONFIGS[name], tmp_path / "lora").merge_and_unload().state_dict()

    fuse(model_file, [(tmp_path / "lora", 1.0)], out, device=device)

    assert_fused(load_file(out), base, expected)


@pytest.mark.parametrize("known_family", [True, False])
@pytest.mark.parametrize("kind", ["lora", "dora", "ia3"])
def test_transposed_layers(tmp_path, kind, known_family):
    model = GPT2Model(GPT2Config(n_layer=1, n_embd=24, n_head=2, vocab_size=50, n_positions=8))
    targets = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
    config = LoraConfig(r=4, lora_alpha=12, use_dora=kind == "dora", **targets)
    if kind == "ia3":
        config = IA3Config(feedforward_modules=["c_proj"], **targets)
    base = {key: value for key, value in weights_of(model).items() if known_family or "h." in key}
    expected = peft_adapter(model, config, tmp_path).merge_and_unload().state_dict()

    assert_fused(fused(base, tmp_path), base, {key: expected[key] for key in base})


@pytest.mark.parametrize("name", ["modules_to_save", "tokens", "dora", "oft", "ia3"])
def test_strength_interpolates(tmp_path, name):
    model = Layers()
    base = weights_of(model)
    merged = peft_adapter(model, CONFIGS[name], tmp_path).merge_and_unload().state_dict()
    expected = {key: torch.lerp(base[key], merged[key], 0.3) for key in base}
    assert_fused(fused(base, (tmp_path, 0.3)), base, expected)


def test_strength_interpolates_to_a_saved_table_with_dora(tmp_path):
    model = Layers()
    tuned = peft_adapter(model, lora(["table"], use_dora=True), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    saved = {"base_model.model.table.base_layer.weight": model.table.weight.detach()}
    save_file({key: value.clone() for key, value in (load_file(file) | saved).items()}, file)
    base = {"table.weight": torch.randn(40, 16)}
    expected = torch.lerp(base["table.weight"], tuned.merge_and_unload().table.weight, 0.3)
    assert_fused(fused(base, (tmp_path, 0.3)), base, {"table.weight": expected})


def edit_config(folder, **fields):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lora(init_lora_weights="pissa"), "pissa"),
        (lora(init_lora_weights="olora"), "olora"),
        (peft.AdaLoraConfig(target_modules=LINEAR, total_step=1), "ADALORA"),
        (peft.VeraConfig(r=2, target_modules=LINEAR), "VERA"),
    ],
)
def test_what_cannot_be_added_is_refused_by_name(tmp_path, config, named):
    model = Layers()
    peft_adapter(model, config, tmp_path)
    with pytest.raises(RefusalError, match=named):
        fused(weights_of(model), tmp_path, skip_unmatched=True)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"alora_invocation_tokens": [1, 2]}, "depends on the input .alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"lora_alpha": "16"}, "lora_alpha is '16'"),
        ({"alpha_pattern": {"(a+)+$": 1}}, "too complex"),
        ({"alpha_pattern": {"wide[": 1}}, "not a regular expression"),
    ],
)
def test_configurations_that_are_refused(tmp_path, fields, named):
    model = Layers()
    peft_adapter(model, lora(), tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(RefusalError, match=named):
        fused(weights_of(model), tmp_path, skip_unmatched=True)


def test_pissa_saved_as_a_plain_lora(tmp_path):
    model = Layers()
    base = weights_of(model)
    tuned = peft.get_peft_model(model, lora(init_lora_weights="pissa"))
    tuned.peft_config["default"].init_lora_weights = True
    tuned.save_pretrained(tmp_path / "start")
    tuned.peft_config["default"].init_lora_weights = "pissa"
    tuned.base_model.model.wide.lora_B["default"].weight.data += 0.1
    tuned.save_pretrained(
        tmp_path / "plain", path_initial_model_for_weight_conversion=tmp_path / "start"
    )
    expected = tuned.merge_and_unload().state_dict()
    torch.testing.assert_close(fused(base, tmp_path / "plain"), dict(expected))


def test_weights_without_their_configuration_are_refused(tmp_path):
    model = Layers()
    peft_adapter(model, lora(), tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(RefusalError, match=r"adapter_config\.json is missing"):
        fused(weights_of(model), tmp_path / "adapter_model.safetensors")


@pytest.mark.parametrize("inside", ["", "adapter_model.bin", "adapter_config.json"])
def test_a_pickled_adapter_by_any_of_its_names(tmp_path, inside):
    model = Layers()
    tuned = peft_adapter(model, lora(), tmp_path, safe_serialization=False)
    base = weights_of(model)
    assert_fused(fused(base, tmp_path / inside), base, tuned.merge_and_unload().state_dict())


def test_a_live_adapter_under_its_own_name():
    model = Layers()
    base = weights_of(model)
    config = LoraConfig(r=4, lora_alpha=4, target_modules=["wide", "table"], use_dora=True)
    tuned = peft.get_peft_model(model, config, adapter_name="style")
    train(tuned.parameters())
    live = {key: value for key, value in weights_of(tuned).items() if "lora_" in key}

    assert_fused(fused(base, live), base, tuned.merge_and_unload().state_dict())
    assert "no adapter_config.json" in str(matched(base, live).warnings)


def test_oft_from_before_peft_signed_its_files_doubles_the_last_term(tmp_path):
    model = Layers()
    tuned = peft_adapter(model, OFTConfig(oft_block_size=32, target_modules=["square"]), tmp_path)
    edit_config(tmp_path, peft_version=None)
    module = tuned.base_model.model.square.oft_R["default"]
    skew = module._pytorch_skew_symmetric(module.weight, 32)[0]
    base, rotation = weights_of(model), module.get_weight() + skew.matrix_power(4)
    assert_fused(fused(base, tmp_path), base, {"square.weight": base["square.weight"] @ rotation.T})


def test_onetrainers_scaled_oft():
    base, triangles = {"x.weight": torch.randn(6, 10)}, torch.randn(2, 10)
    scaled = {"x.oft_R.weight": triangles, "x.oft_R.scaled_oft": torch.tensor(True)}
    assert_fused(fused(base, scaled), base, fused(base, {"x.oft_R.weight": triangles / 4}))


def test_lora_bias_under_the_names_that_diffusers_saves():
    from diffusers.utils import convert_state_dict_to_diffusers

    base = {f"attn.{name}.weight": torch.randn(6, 4) for name in ("to_q", "q_proj")}
    base |= {key.replace("weight", "bias"): torch.randn(6) for key in base}
    lora, expected = {}, {}
    for module in ("attn.to_q", "attn.q_proj"):
        up, down, bias = torch.randn(6, 2), torch.randn(2, 4), torch.randn(6)
        parts = {"lora_A.weight": down, "lora_B.weight": up, "lora_B.bias": bias}
        lora |= {f"{module}.{name}": each for name, each in parts.items()}
        expected[f"{module}.weight"] = base[f"{module}.weight"] + up @ down
        expected[f"{module}.bias"] = base[f"{module}.bias"] + bias
    assert_fused(fused(base, convert_state_dict_to_diffusers(lora)), base, expected)
