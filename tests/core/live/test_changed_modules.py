"""Modules that are wrapped, or that their program changes while a handle holds them."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tensorweld.core import RefusalError, fuse_module, stream_blocks


def layers():
    return nn.ModuleDict({"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)})


def lora_on(name):
    up, down = torch.randn(8, 2), torch.randn(2, 8)
    return {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, up @ down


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
