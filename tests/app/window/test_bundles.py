"""An LTX-2 file: its architecture is in the metadata, and it holds more than the denoiser."""

import json

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.app.window.driving import choose, click, drop
from tests.support import models
from tests.support.flux import random_lora, random_weights
from tests.support.jobs import run_cli

CONFIG = json.dumps({"transformer": {"num_layers": 2}, "vae": {"dims": 3}, "vocoder": {}})
PATCHED = "transformer_blocks.0.attn1.to_q.weight"
OTHER_SHAPES = {
    "vae.decoder.conv_in.conv.weight": (32, 32, 3, 3, 3),
    "vae.decoder.conv_out.conv.weight": (8, 32, 3, 3, 3),
    "vae.per_channel_statistics.std-of-means": (32,),
    "audio_vae.decoder.conv_in.conv.weight": (32, 8, 3, 3),
    "vocoder.conv_pre.weight": (64, 32, 7),
    "text_embedding_projection.aggregate_embed.weight": (64, 64),
}


@pytest.fixture(scope="module")
def denoiser():
    state = models.in_layout(models.state_of(models.build("ltx2")), "native")
    return {key: value.bfloat16() for key, value in state.items()}


def read(path):
    """The entry `config`, and the tensors as float32."""
    if path.suffix == ".gguf":
        file = gguf.GGUFReader(path)
        arrays = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in file.tensors}
        return file.fields["config"].contents(), {k: torch.tensor(v) for k, v in arrays.items()}
    with safe_open(path, "pt") as file:
        return file.metadata()["config"], {k: v.float() for k, v in load_file(path).items()}


@pytest.mark.parametrize("dtype", ["keep", "fp16", "fp8", "fp8-scaled", "q8_0"])
def test_the_header_and_the_other_parts_survive(window, save, denoiser, dtype):
    others = random_weights(OTHER_SHAPES)
    tensors = models.prefixed("model.diffusion_model.", denoiser) | others
    model = save("ltx-2", tensors, {"config": CONFIG})
    lora = save("motion", random_lora({PATCHED: denoiser[PATCHED].shape}, size=0.1))
    drop(window, model, lora)
    choose(window, window.output_bar.dtype, dtype)
    click(window, window.output_bar.start)
    output = window.session.job.output
    by_command = output.with_stem("by-command")
    assert run_cli("fuse", model, "-l", lora, "-o", by_command, "--dtype", dtype) == 0

    (config, written), (commands_config, commands) = read(output), read(by_command)
    assert config == commands_config == CONFIG
    torch.testing.assert_close(commands, written, rtol=0, atol=0)
    for key, value in others.items():
        torch.testing.assert_close(written[key], value.float(), rtol=0, atol=1e-7, msg=key)
    (patched,) = (value for key, value in written.items() if key.endswith(f".{PATCHED}"))
    assert not torch.allclose(patched, denoiser[PATCHED].float(), atol=0.05)
