"""Modules that are wrapped, or that their program changes while a handle holds them."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tensorweld.core import RefusalError, fuse_module, stream_blocks
from tensorweld.core.adapters import COMPONENT_TITLES
from tests.support.measures import assert_same_tensors


def layers():
    return nn.ModuleDict({"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)})


def lora_on(name):
    up, down = torch.randn(8, 2), torch.randn(2, 8)
    return {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, up @ down


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def test_the_handle_follows_tensors_that_were_replaced():
    module, (lora, update) = layers(), lora_on("a")
    before = module.a.weight.detach().clone()
    handle = fuse_module(module, [lora])

    def reload():
        module.load_state_dict({k: t.clone() for k, t in module.state_dict().items()}, assign=True)

    reload()
    handle.set_strengths([0.5])
    torch.testing.assert_close(module.a.weight.detach(), before + 0.5 * update)
    reload()
    handle.restore()
    assert torch.equal(module.a.weight, before)


@pytest.mark.parametrize("change", [torch.float16, "meta"])
def test_a_module_that_was_cast_or_offloaded_is_refused(change):
    module = layers()
    handle = fuse_module(module, [lora_on("a")[0]])
    module.to(change)
    for call in (handle.restore, lambda: handle.set_strengths([2])):
        with pytest.raises(RefusalError, match=r"a\.weight was cast"):
            call()
    assert module.a.weight.dtype == module.a.bias.dtype


def test_one_layer_under_two_names_cannot_take_two_updates():
    module = layers()
    module["b"] = module["a"]
    with pytest.raises(RefusalError, match="used twice"):
        fuse_module(module, [lora_on("a")[0] | lora_on("b")[0]])


@pytest.mark.parametrize("wrapper", ["_orig_mod", "module"])
def test_wrappers_and_extra_state_are_no_obstacle(wrapper):
    class Stateful(nn.Module):
        def get_extra_state(self):
            return {"calls": 1}

    module, (lora, update) = layers(), lora_on("a")
    module["c"] = Stateful()
    expected = module.a.weight.detach() + update
    fuse_module(nn.ModuleDict({wrapper: module}), [lora])
    torch.testing.assert_close(module.a.weight.detach(), expected)


def test_restoring_finds_its_checkpoint_from_another_working_folder(tmp_path, monkeypatch):
    module = layers()
    before = module.a.weight.detach().clone()
    monkeypatch.chdir(tmp_path)
    save_file(module.state_dict(), "m.safetensors")
    with fuse_module(module, [lora_on("a")[0]], checkpoint="m.safetensors"):
        monkeypatch.chdir(tmp_path.parent)
    assert torch.equal(module.a.weight, before)


def test_streaming_needs_a_block_list():
    with pytest.raises(RefusalError, match="no block list"):
        stream_blocks(layers().state_dict(), [], device="cpu")


@pytest.mark.parametrize("lost", ["a", "b", "model"])
def test_a_file_that_has_gone_is_refused_before_any_weight_changes(tmp_path, device, lost):
    module, started = layers().to(device), []
    save_file(module.state_dict(), tmp_path / "model.sft")
    for name in "ab":
        save_file(lora_on(name)[0], tmp_path / f"{name}.sft")
    loras = [tmp_path / "a.sft", tmp_path / "b.sft"]
    handle = fuse_module(module, loras, checkpoint=tmp_path / "model.sft", progress=started.append)
    fused = snapshot(module)
    started.clear()
    (tmp_path / f"{lost}.sft").unlink()
    with pytest.raises(RefusalError, match=rf"{lost}\.sft"):
        handle.set_strengths([2, 2])
    assert not started
    assert_same_tensors(module.state_dict(), fused)


def test_a_lora_that_can_no_longer_be_fused_leaves_the_original_weights(device):
    module, loras = layers().to(device), [lora_on("a")[0], lora_on("b")[0]]
    original, handle = snapshot(module), fuse_module(module, loras)
    loras[1]["b.lora_A.weight"][0, 0] = torch.nan
    with pytest.raises(RefusalError, match="NaN") as refusal:
        handle.set_strengths([2, 2])
    assert_same_tensors(module.state_dict(), original)
    assert "original weights" in refusal.value.__notes__[0]


def test_restoring_again_leaves_later_changes_alone():
    module = layers()
    with fuse_module(module, [lora_on("a")[0]]) as handle:
        handle.restore()
        fuse_module(module, [lora_on("a")[0]])
        later = snapshot(module)
    assert_same_tensors(module.state_dict(), later)


def test_loras_and_streamed_models_are_found_from_another_working_folder(tmp_path, monkeypatch):
    module, (lora, update) = (
        nn.ModuleDict({"blocks": nn.ModuleList([layers()])}),
        lora_on("blocks.0.a"),
    )
    weight = module.blocks[0].a.weight.detach()
    expected = weight + 2 * update
    monkeypatch.chdir(tmp_path)
    save_file(module.state_dict(), "m.sft")
    save_file(lora, "l.sft")
    stream = stream_blocks("m.sft", "blocks", [("l.sft", 2)], "cpu")
    handle = fuse_module(module, ["l.sft"])
    monkeypatch.chdir(tmp_path.parent)
    handle.set_strengths([2])
    torch.testing.assert_close(weight, expected)
    torch.testing.assert_close(dict(stream)[0]["a.weight"], expected)


def test_a_new_strength_replaces_those_by_component():
    module, (lora, update) = layers(), lora_on("a")
    before = module.a.weight.detach().clone()
    everywhere = dict.fromkeys(COMPONENT_TITLES, 0.5)
    handle = fuse_module(module, [(lora, everywhere)])
    for strength, size in ((2, 2), ({"*": 3} | everywhere, 0.5), (0, 0)):
        handle.set_strengths([strength])
        torch.testing.assert_close(module.a.weight.detach(), before + size * update)
        assert handle.strengths == (strength,)


@pytest.mark.parametrize(
    "hook",
    [
        lambda state: {key: tensor.detach().clone() for key, tensor in state.items()},
        lambda state: {key.replace("b.", "c."): tensor for key, tensor in state.items()},
    ],
)
def test_a_state_dict_that_is_not_the_modules_own_weights_is_refused(hook):
    module = layers()
    module._register_state_dict_hook(lambda _, state, *__: hook(state))
    name = list(module.state_dict())[-1].removesuffix(".bias")
    with pytest.raises(RefusalError, match=rf"{name}\.weight is in the module's state dict"):
        fuse_module(module, [lora_on(name)[0]])


def test_autocast_and_autograd_notice_the_new_weights():
    module, inputs = layers(), torch.ones(8, requires_grad=True)
    stale = module.a(inputs).sum()
    with torch.autocast("cpu"):
        before = module.a(inputs)
        with fuse_module(module, [lora_on("a")[0]]):
            assert not torch.equal(module.a(inputs), before)
        assert torch.equal(module.a(inputs), before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.cuda
def test_weights_that_were_set_aside_follow_the_module_to_another_device():
    module = layers()
    module.b.weight = module.a.weight
    original = snapshot(module)
    with fuse_module(module, [lora_on("a")[0], lora_on("b")[0]]):
        module.cuda()
    assert all(parameter.is_cuda for parameter in module.parameters())
    assert_same_tensors(module.cpu().state_dict(), original)
