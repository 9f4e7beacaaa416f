import copy
import gc
import random
import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from tensorweld.core import CancelledError, RefusalError, convert, fuse_module, fuse_state_dict
from tensorweld.core.live import originals
from tests.support.flux import exact_update, random_lora
from tests.support.measures import assert_same_tensors, kept_and_noise

TOKENS = torch.tensor([[1, 5, 9, 33, 2]])


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes, **options)
    return AutoModelForCausalLM.from_config(config).eval()


def trained(model, folder, **options):
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    tuned = get_peft_model(copy.deepcopy(model), config)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_a_transformers_model_equals_pefts_merge_in_place(tmp_path, device, options):
    model = llama()
    expected = trained(model, tmp_path, **options).merge_and_unload()(TOKENS).logits
    model, tokens = model.to(device), TOKENS.to(device)
    before, addresses = model(tokens).logits, [p.data_ptr() for p in model.parameters()]
    with fuse_module(model, [tmp_path]):
        torch.testing.assert_close(model(tokens).logits.cpu(), expected)
        assert [p.data_ptr() for p in model.parameters()] == addresses
    assert torch.equal(model(tokens).logits, before)
    assert not torch.allclose(before.cpu(), expected, atol=1e-2)


def test_a_flux_model_equals_pefts_merge_and_restores_from_the_other_layout(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, 16, 2, 8, 8, False, (4, 4, 8))
    ids = torch.zeros(3, 3)
    inputs = (
        torch.randn(1, 3, 4),
        torch.randn(1, 3, 8),
        torch.randn(1, 8),
        torch.ones(1),
        ids,
        ids,
    )
    expected = trained(model, tmp_path / "lora").merge_and_unload()(*inputs).sample
    save_file(model.state_dict(), tmp_path / "diffusers.safetensors")
    convert(tmp_path / "diffusers.safetensors", tmp_path / "native.safetensors", layout="native")
    original = snapshot(model)
    handle = fuse_module(model, [tmp_path / "lora"], checkpoint=tmp_path / "native.safetensors")
    torch.testing.assert_close(model(*inputs).sample, expected)
    handle.restore()
    assert_same_tensors(model.state_dict(), original)
    (tmp_path / "native.safetensors").unlink()
    with pytest.raises(RefusalError, match=r"native\.safetensors"):
        handle.set_strengths([1])  # so the originals really came from the file


def test_originals_kept_on_the_device_restore_the_module(tmp_path, device):
    model = llama()
    trained(model, tmp_path)
    original = snapshot(model.to(device))
    with fuse_module(model, [tmp_path], keep_on_device=True) as handle:
        handle.set_strengths([0.3])
        assert_same_tensors(model.state_dict(), fuse_state_dict(original, [(tmp_path, 0.3)]))
    assert_same_tensors(model.state_dict(), original)


def test_a_hundred_strength_changes_do_not_drift(tmp_path, device):
    model = llama()
    loras = [tmp_path / "a", tmp_path / "b"]
    trained(model, loras[0])
    trained(model, loras[1], target_modules=["q_proj"])
    original = snapshot(model.to(device, torch.float16))
    handle, rng = fuse_module(model, [(loras[0], 0), loras[1]]), random.Random(0)
    for _ in range(100):
        handle.set_strengths([rng.uniform(-2, 2), rng.uniform(-2, 2)])
    handle.set_strengths([0, 0.7])
    assert_same_tensors(model.state_dict(), fuse_state_dict(original, [(loras[1], 0.7)]))
    handle.restore()
    assert_same_tensors(model.state_dict(), original)


def test_a_module_changed_since_it_was_loaded_still_restores_exactly(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "base")
    trained(model, tmp_path / "lora")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    original = snapshot(model)
    fuse_module(model, [tmp_path / "lora"], checkpoint=tmp_path / "base").restore()
    assert_same_tensors(model.state_dict(), original)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tied_head_is_untied_and_tied_again(tmp_path):
    model = llama(tie_word_embeddings=True)
    expected = trained(model, tmp_path, target_modules=["lm_head"])(TOKENS).logits
    original = snapshot(model)
    with fuse_module(model, [tmp_path]):
        torch.testing.assert_close(model(TOKENS).logits, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_tensors(model.state_dict(), original)


def test_a_failure_midway_leaves_the_module_as_it_was(tmp_path, device):
    model = llama()
    trained(model, tmp_path)
    original, cancel = snapshot(model.to(device)), threading.Event()

    def cancel_once_changed(progress):
        if progress.done and armed:
            cancel.set()

    armed = True
    with pytest.raises(CancelledError):
        fuse_module(model, [tmp_path], progress=cancel_once_changed, cancel=cancel)
    assert_same_tensors(model.state_dict(), original)

    armed = False
    cancel.clear()
    handle = fuse_module(model, [tmp_path], progress=cancel_once_changed, cancel=cancel)
    fused, armed = snapshot(model), True
    with pytest.raises(CancelledError):
        handle.set_strengths([2])
    assert handle.strengths == (1,)
    assert_same_tensors(model.state_dict(), fused)


def test_nan_is_refused_before_any_weight_changes():
    model, started = llama(), []
    name = "model.layers.1.mlp.up_proj"
    lora = {f"{name}.lora_A.weight": torch.ones(2, 32), f"{name}.lora_B.weight": torch.ones(48, 2)}
    lora[f"{name}.lora_B.weight"][-1] = float("nan")
    with pytest.raises(RefusalError, match="NaN"):
        fuse_module(model, [lora], progress=started.append)
    assert not started


@pytest.mark.parametrize("strength", [0, 1])
def test_nan_is_refused_at_any_strength_and_leaves_the_module_as_it_was(device, strength):
    model = llama().to(device)
    original = snapshot(model)
    lora = random_lora({key: each.shape for key, each in original.items()}, where="layers.")
    lora = {key.removeprefix("diffusion_model."): factor for key, factor in lora.items()}
    lora["model.layers.1.mlp.up_proj.lora_B.weight"][-1] = torch.nan
    with pytest.raises(RefusalError, match=r"up_proj\.lora_B\.weight holds NaN"):
        fuse_module(model, [(lora, strength)])
    assert_same_tensors(model.state_dict(), original)


@pytest.mark.cuda
@pytest.mark.parametrize("where", ["roomy", "tight", "kept"])
def test_originals_leave_the_card_and_give_the_same_bits_from_the_host(where, monkeypatch):
    model = torch.nn.ModuleDict({"blocks": torch.nn.Linear(4096, 4096)}).to("cuda", torch.bfloat16)
    lora = random_lora({"blocks.weight": (4096, 4096)}, size=1e-5)  # so it is calibrated
    original, size = snapshot(model), model["blocks"].weight.nbytes
    if where == "tight":
        monkeypatch.setattr(originals, "_free", lambda _: 2 * size - 1)
    gc.collect()
    before, seen = torch.cuda.memory_allocated(), []
    handle = fuse_module(
        model,
        [lora],
        keep_on_device=where == "kept",
        progress=lambda _: seen.append(torch.cuda.memory_allocated()),
    )
    handle.wait()
    assert (seen[0] - before >= size) == (where != "tight")
    assert torch.cuda.memory_allocated() - before == (size if where == "kept" else 0)
    fused = snapshot(model)
    handle.set_strengths([3])
    handle.set_strengths([1])
    assert_same_tensors(model.state_dict(), fused)
    handle.restore()
    assert_same_tensors(model.state_dict(), original)
    assert not torch.equal(fused["blocks.weight"], original["blocks.weight"])


def test_channels_last_convolutions_keep_their_memory_format(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3))
    expected = trained(model, tmp_path, target_modules=["0"]).merge_and_unload().state_dict()
    original = snapshot(model.to(memory_format=torch.channels_last))
    with fuse_module(model, [tmp_path]):
        torch.testing.assert_close(model.state_dict(), expected)
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_same_tensors(model.state_dict(), original)


class Fp8Linear(torch.nn.Module):
    """Holds its weight as flux-fp8-api's layers do."""

    def __init__(self, weight):
        super().__init__()
        scale = (448 / weight.abs().max()).clamp(max=448)
        self.weight = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("float8_data", (weight * scale).to(torch.float8_e4m3fn))
        self.register_buffer("scale", scale)
        self.register_buffer("scale_reciprocal", 1 / scale)

    def value(self):
        return self.float8_data.double() * self.scale_reciprocal


@pytest.mark.parametrize("size", [0.005, 2.0])
def test_fp8_layers_keep_the_update_and_restore(size, device):
    shapes = {"blocks.weight": (1024, 1024)}
    model = torch.nn.ModuleDict({"blocks": Fp8Linear(torch.randn(1024, 1024))}).to(device)
    layer, stack = model["blocks"], [(random_lora(shapes, size=size), 1)]
    original, before = snapshot(model), layer.value()
    with fuse_module(model, stack):
        kept, _ = kept_and_noise(layer.value(), before, exact_update("blocks.weight", stack))
        assert 0.99 <= kept <= 1.01
        assert (layer.scale * layer.scale_reciprocal).item() == pytest.approx(1)
        assert_same_tensors(model.state_dict(), fuse_state_dict(original, stack))
    assert_same_tensors(model.state_dict(), original)
