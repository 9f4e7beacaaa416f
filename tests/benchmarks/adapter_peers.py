"""Load, merge and save with diffusers, peft or LyCORIS: `PEER MODEL ADAPTER OUTPUT`."""

import os
import sys

import torch
from safetensors.torch import load_file, save_file
from torch import nn


class Layers(nn.Module):
    """A linear layer for each weight, so that no model library's time is counted."""

    def __init__(self, weights):
        super().__init__()
        for key, weight in weights.items():
            layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
            layer.weight = nn.Parameter(weight, requires_grad=False)
            self.add_module(key.removesuffix(".weight"), layer)


def with_diffusers(model, adapter):
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel.from_pretrained(model, dtype=torch.float16)
    unet.load_lora_adapter(load_file(adapter), prefix="unet")
    unet.fuse_lora()
    unet.unload_lora()
    return unet


def with_peft(model, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(Layers(load_file(model)), adapter).merge_and_unload()


def with_lycoris(model, adapter):
    from lycoris import create_lycoris_from_weights

    layers = Layers(load_file(model))
    network, _ = create_lycoris_from_weights(1.0, adapter, layers)
    if len(network.loras) != len(layers.state_dict()):
        raise SystemExit("LyCORIS did not load every layer")
    network.merge_to(1.0)
    return layers


def with_lycoris_modules(model, adapter):
    """For DoRA on the inputs, which LyCORIS saves but its loader cannot read."""
    from lycoris.modules import LoConModule

    layers, tensors = Layers(load_file(model)), load_file(adapter)
    for name, layer in layers.named_children():
        start = f"lycoris_{name}."
        own = {key.removeprefix(start): tensors[key] for key in tensors if key.startswith(start)}
        rank = len(own["lora_down.weight"])
        module = LoConModule(name, layer, 1.0, rank, rank, weight_decompose=True, wd_on_out=False)
        module.load_state_dict(own)
        module.merge_to(1.0)
    return layers


if __name__ == "__main__":
    peer, model, adapter, output = sys.argv[1:]
    with torch.no_grad():
        merged = globals()[f"with_{peer}"](model, adapter)
    save_file({key: value.contiguous() for key, value in merged.state_dict().items()}, output)
    os.fsync(os.open(output, os.O_RDONLY))
