"""Adapters made by hand, by peft and by LyCORIS, and models to put them on."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tensorweld.core import fuse, fuse_state_dict
from tensorweld.core.adapters import open_adapter
from tensorweld.core.dtypes import DType
from tensorweld.core.families import Model
from tensorweld.core.plan.match import match_adapter
from tensorweld.core.storage import Checkpoint, FileTensor, InputFile
from tests.support.measures import assert_accurate, same_bits

KEYLISTS = Path(__file__).parents[2].parent / "shared" / "keylists"


def weights_of(module):
    return {key: value.detach().clone() for key, value in module.state_dict().items()}


def factors(module, outputs, inputs, rank=2, names=("lora_up.weight", "lora_down.weight")):
    """One layer's tensors, and their product."""
    up, down = torch.randn(outputs, rank), torch.randn(rank, inputs)
    return {f"{module}.{names[0]}": up, f"{module}.{names[1]}": down}, up.double() @ down.double()


def fused(base, *loras, **options):
    """Each LoRA is a source, or a source and a strength."""
    stack = [lora if isinstance(lora, tuple) else (lora, 1.0) for lora in loras]
    return fuse_state_dict(base, stack, rounding="nearest", **options)


def fused_folder(model, lora, output, strength=1.0, **options):
    fuse(model, [(lora, strength)], output, rounding="nearest", **options)
    return load_file(output / "model.safetensors")


def assert_fused(result, base, expected):
    """`expected` holds every tensor that should change, and all others keep their bits."""
    assert result.keys() == base.keys()
    changed = [key for key in expected if not torch.equal(expected[key].float(), base[key].float())]
    assert changed
    for key in changed:
        assert_accurate(result[key], expected[key])
    assert [
        key for key in base if key not in changed and not same_bits(result[key], base[key])
    ] == []


def matched(model, lora):
    if isinstance(model, dict):
        model = Model.of(Checkpoint.from_state_dict(model))
    return match_adapter(model, open_adapter(lora))


def train(parameters, size=0.1):
    """A new adapter changes nothing, so move it."""
    for parameter in parameters:
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)


def peft_adapter(model, config, folder, **save_options):
    """Saves a trained adapter, and returns a copy of the model that has it, not merged."""
    from peft import get_peft_model

    tuned = get_peft_model(deepcopy(model), config).eval()
    train(tuned.parameters())
    tuned.save_pretrained(folder, **save_options)
    return tuned


def lycoris_adapter(model, file, **options):
    """Saves a trained adapter, and returns the weights that its forward pass amounts to."""
    from lycoris import LycorisNetwork, create_lycoris

    model = deepcopy(model).requires_grad_(False)
    LycorisNetwork.apply_preset({"target_module": [type(model).__name__], "target_name": []})
    network = create_lycoris(model, 1.0, **options)
    network.apply_to()
    train(network.parameters())
    network.eval().save_weights(str(file), torch.float32, None)
    return {f"{name}.weight": _effective_weight(layer) for name, layer in model.named_children()}


def _effective_weight(layer):
    """The layer's answer to each one-hot input of its kernel's size."""
    shape = layer.weight.shape
    inputs = torch.eye(shape[1:].numel()).reshape(-1, *shape[1:])
    with torch.no_grad():
        return (layer(inputs) - layer(inputs[:1] * 0)).reshape(-1, shape[0]).T.reshape(shape)


def key_list(name):
    if not KEYLISTS.is_dir():
        pytest.skip("needs the key lists of real models")
    return json.loads((KEYLISTS / f"{name}.json").read_text())


def header_only(shapes):
    """A checkpoint of any size that can be matched but not read."""
    file = InputFile(Path("model.safetensors"), 0, 0, 0)
    tensors = {key: FileTensor(tuple(shape), DType.BF16, file, 0) for key, shape in shapes.items()}
    return Checkpoint(file.path, tensors)
