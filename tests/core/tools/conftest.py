from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import fuse


@pytest.fixture
def files(tmp_path):
    """`save` writes a state dict, and `fused` gives a model with LoRAs baked in, in fp32."""

    def save(name, state, metadata=None):
        path = tmp_path / f"{name}.safetensors"
        save_file({key: value.contiguous() for key, value in state.items()}, path, metadata)
        return path

    def fused(model, *loras):
        output = tmp_path / "fused.safetensors"
        fuse(model, list(loras), output, dtype="fp32", force=True)
        return {key: value.clone() for key, value in load_file(output).items()}

    torch.manual_seed(0)
    return SimpleNamespace(save=save, fused=fused, out=tmp_path / "out.safetensors", home=tmp_path)
