"""Each kind as LyCORIS saves it, against its forward pass: its merge scales LoHa and LoKr twice."""

import json

import pytest
import torch
from lycoris import LycorisNetwork, create_lycoris
from lycoris.functional import boft
from lycoris.modules.glora import GLoRAModule
from lycoris.modules.ia3 import IA3Module
from lycoris.modules.locon import LoConModule
from lycoris.modules.lokr import LokrModule
from lycoris.modules.tlora import TLoraModule
from safetensors.torch import load_file, save_file
from torch import nn

from tensorweld.core import RefusalError, fuse
from tensorweld.core.adapters import open_adapter
from tensorweld.core.adapters.kinds import rotated_rows
from tests.support.adapters import (
    assert_fused,
    fused,
    lycoris_adapter,
    matched,
    train,
    weights_of,
)
from tests.support.measures import assert_accurate


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(48, 32)
        self.square = nn.Linear(32, 32)
        self.conv_1d = nn.Conv1d(24, 32, 3)
        self.conv_2d = nn.Conv2d(24, 48, (3, 2))
        self.conv_3d = nn.Conv3d(24, 32, (1, 2, 2))
        self.point = nn.Conv2d(32, 32, 1)


class Large(nn.Module):
    """Several tiles, whose edges fall inside the kinds' blocks."""

    def __init__(self):
        super().__init__()
        self.tall = nn.Linear(700, 3072)


KINDS = {
    "LoCon": {"algo": "lora"},
    "LoCon tucker": {"algo": "lora", "use_tucker": True},
    "LoHa": {"algo": "loha"},
    "LoHa tucker": {"algo": "loha", "use_tucker": True},
    "LoKr": {"algo": "lokr", "factor": 2},
    "LoKr tucker": {"algo": "lokr", "factor": 2, "use_tucker": True},
    "LoKr both": {"algo": "lokr", "decompose_both": True, "linear_dim": 1, "conv_dim": 1},
    "LoKr full": {"algo": "lokr", "full_matrix": True},
    "DoRA rows": {"algo": "lora", "dora_wd": True},
    "DoRA inputs": {"algo": "lora", "dora_wd": True, "wd_on_output": False},
    "DoRA loha": {"algo": "loha", "dora_wd": True},
    "DoRA lokr": {"algo": "lokr", "factor": 2, "dora_wd": True, "wd_on_output": False},
    "OFT": {"algo": "diag-oft"},
    "OFT capped": {"algo": "diag-oft", "constraint": 0.01, "rescaled": True},
    "BOFT": {"algo": "boft", "linear_dim": 6, "conv_dim": 6},
    "BOFT capped": {
        "algo": "boft",
        "linear_dim": 8,
        "conv_dim": 8,
        "constraint": 0.01,
        "rescaled": True,
    },
    "GLoRA": {"algo": "glora"},
}
USUAL = {"linear_dim": 4, "linear_alpha": 1, "conv_dim": 3, "conv_alpha": 2}


@pytest.mark.parametrize("kind", KINDS)
def test_kind_equals_the_forward_pass(tmp_path, kind, device):
    model, file = Layers(), tmp_path / "adapter.safetensors"
    expected = lycoris_adapter(model, file, **USUAL | KINDS[kind])
    base, model_file, out = (
        weights_of(model),
        tmp_path / "m.safetensors",
        tmp_path / "o.safetensors",
    )
    save_file(base, model_file)

    fuse(model_file, [(file, 1.0)], out, device=device)

    assert_fused(load_file(out), base, expected)
    assert not any(torch.allclose(expected[key], base[key], atol=1e-5) for key in expected)
    assert open_adapter(file).kinds[0] == kind.split()[0]


@pytest.mark.parametrize(
    "kind", ["LoHa", "LoKr", "LoKr full", "DoRA rows", "DoRA inputs", "OFT", "BOFT", "GLoRA"]
)
def test_strength_interpolates_across_tiles(tmp_path, kind):
    model, file = Large(), tmp_path / "adapter.safetensors"
    trained = lycoris_adapter(model, file, **USUAL | KINDS[kind])["tall.weight"]
    base = weights_of(model)

    result = fused(base, (file, -0.5))

    assert_fused(result, base, {"tall.weight": torch.lerp(base["tall.weight"], trained, -0.5)})


@pytest.mark.parametrize("at_once", [1, 400, 1600, 3200, 10_000])
def test_boft_in_any_number_of_passes(monkeypatch, at_once):
    monkeypatch.setattr(rotated_rows, "SMALL_GROUP", 0)
    monkeypatch.setattr(rotated_rows, "AT_ONCE", at_once)
    base, blocks = {"x.weight": torch.randn(384, 50)}, 0.2 * torch.randn(6, 96, 4, 4)
    change = boft.diff_weight(base["x.weight"], blocks, None, constraint=0)

    result = fused(base, {"x.oft_blocks": blocks})

    assert_fused(result, base, {"x.weight": base["x.weight"] + change})


def test_boft_on_a_large_weight_keeps_to_the_budget(tmp_path, device):
    weight, blocks = torch.randn(8192, 2560).bfloat16(), 0.02 * torch.randn(11, 1024, 8, 8)
    model, out = tmp_path / "m.safetensors", tmp_path / "o.safetensors"
    save_file({"x.weight": weight}, model)
    budget = 64_000_000 if device == "cpu" else 200_000_000

    report = fuse(model, [({"x.oft_blocks": blocks}, 1)], out, memory=budget, device=device)

    assert max(report.memory.peak.values()) <= budget
    some = weight[:, :16].float()
    expected = some + boft.diff_weight(some, blocks, None, constraint=0)
    assert_accurate(load_file(out)["x.weight"][:, :16], expected)


@pytest.mark.parametrize("on_input", [False, True])
def test_ia3(on_input):
    layer = nn.Linear(12, 12)
    module = IA3Module("lycoris_x", layer, train_on_input=on_input)
    train(module.parameters())
    base = {f"x.{key}": value for key, value in weights_of(layer).items()}

    result = fused(base, module.state_dict(prefix="lycoris_x."))

    assert_fused(result, base, {"x.weight": module.get_merged_weight()[0]})


def test_full_differences_and_norms(tmp_path):
    model = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.Conv2d(6, 4, 3), nn.GroupNorm(2, 4))
    base = weights_of(model)
    LycorisNetwork.apply_preset({"target_module": ["Sequential"], "target_name": []})
    network = create_lycoris(model, 1.0, algo="full", train_norm=True)
    network.apply_to()
    train(network.parameters())
    network.save_weights(str(tmp_path / "full.safetensors"), torch.float32, None)
    expected = {}
    for index, module in enumerate(network.loras):
        trained = (module.weight, module.bias) if index % 2 == 0 else module.get_merged_weight()
        expected |= dict(zip((f"{index}.weight", f"{index}.bias"), trained, strict=True))

    assert_fused(fused(base, tmp_path / "full.safetensors"), base, expected)


def test_kinds_that_read_the_weight_see_earlier_loras(tmp_path):
    model = Layers()
    base, stack = weights_of(model), []
    for kind in ("LoHa", "DoRA inputs", "OFT", "LoCon", "GLoRA", "DoRA rows"):
        stack.append(tmp_path / f"{kind}.safetensors")
        expected = lycoris_adapter(model, stack[-1], **USUAL | KINDS[kind])
        model.load_state_dict(expected, strict=False)

    assert_fused(fused(base, *stack), base, expected)
    assert not torch.allclose(fused(base, *stack[::-1])["wide.weight"], expected["wide.weight"])


def test_full_lokr_ignores_alpha():
    w1, w2, base = torch.randn(4, 4), torch.randn(8, 8), {"x.weight": torch.randn(32, 32)}
    lora = {"x.lokr_w1": w1, "x.lokr_w2": w2, "x.alpha": torch.tensor(10000.0)}
    assert_fused(fused(base, lora), base, {"x.weight": base["x.weight"] + torch.kron(w1, w2)})


@pytest.mark.parametrize(
    ("kind", "options"), [(LoConModule, {}), (LokrModule, {"full_matrix": True}), (GLoRAModule, {})]
)
def test_rs_lora(tmp_path, kind, options):
    layer, file = nn.Linear(12, 12, bias=False), tmp_path / "adapter.safetensors"
    base = {"x.weight": layer.weight.detach().clone()}
    module = kind("lycoris_x", layer, lora_dim=4, alpha=1, rs_lora=True, **options)
    module.apply_to()
    train(module.parameters())
    metadata = {"ss_network_dim": "4", "ss_network_args": json.dumps({"rs_lora": "True"})}
    save_file(module.state_dict(prefix="lycoris_x."), file, metadata)

    assert_fused(fused(base, file), base, {"x.weight": layer(torch.eye(12)).T})
    assert ("ComfyUI" in str(matched(base, file).warnings)) == (kind is not LoConModule)


def test_lokr_with_a_side_larger_than_a_tile():
    w1, w2, base = torch.randn(2, 1), torch.randn(1100, 1000), {"x.weight": torch.randn(2200, 1000)}
    result = fused(base, {"x.lokr_w1": w1, "x.lokr_w2": w2})
    assert_fused(result, base, {"x.weight": base["x.weight"] + torch.kron(w1, w2)})


def test_old_glora_has_its_factors_the_other_way_round():
    weight, a1, a2 = torch.randn(6, 8), torch.randn(2, 8), torch.randn(8, 2)
    b1, b2 = torch.randn(2, 8), torch.randn(6, 2)
    lora = {"x.a1.weight": a1, "x.a2.weight": a2, "x.b1.weight": b1, "x.b2.weight": b2}
    base = {"x.weight": weight}
    assert_fused(fused(base, lora), base, {"x.weight": weight + weight @ a2 @ a1 + b2 @ b1})


@pytest.mark.parametrize(
    ("magnitude", "strength", "expected"),
    [
        ([[10.0], [2.0]], 1, [[6, 8], [0, 2]]),
        ([[10.0], [2.0]], 0, [[3, 0], [0, 3]]),
        ([[10.0], [2.0]], 0.5, [[4.5, 4], [0, 2.5]]),
        ([[6.0, 10.0]], 1, [[6, 8], [0, 6]]),
    ],
)
def test_dora_by_hand(magnitude, strength, expected):
    lora = {
        "x.lora_up.weight": torch.tensor([[1.0], [0.0]]),
        "x.lora_down.weight": torch.tensor([[0.0, 4.0]]),
        "x.dora_scale": torch.tensor(magnitude),
    }
    result = fused({"x.weight": 3 * torch.eye(2)}, (lora, strength))
    torch.testing.assert_close(result["x.weight"], torch.tensor(expected).float())


@pytest.mark.parametrize("kind", ["LoHa", "LoKr", "DoRA rows", "DoRA inputs", "BOFT", "GLoRA"])
def test_a_result_that_is_written_transposed(tmp_path, kind):
    model, file, out = Large(), tmp_path / "adapter.safetensors", tmp_path / "out.safetensors"
    trained = lycoris_adapter(model, file, **USUAL | KINDS[kind])["tall.weight"]
    save_file(weights_of(model), tmp_path / "model.safetensors")
    (tmp_path / "turn.aoa").write_text("tall.weight^T -> turned")

    fuse(tmp_path / "model.safetensors", [(file, 1.0)], out, aoa=tmp_path / "turn.aoa")

    assert_accurate(load_file(out)["turned"], trained.T)


def test_t_lora_is_refused_by_name():
    layer = nn.Linear(8, 8)
    lora = TLoraModule("lycoris_x", layer).state_dict(prefix="lycoris_x.")
    with pytest.raises(RefusalError, match="does not know what lycoris_x"):
        fused({"x.weight": layer.weight}, lora, skip_unmatched=True)
