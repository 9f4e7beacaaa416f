"""An LTX-2 file keeps its architecture in its metadata, and holds a VAE and audio models too."""

import json

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tensorweld.core import fuse, inspect
from tests.core.quantised.gguf_files import read_gguf, values_of
from tests.support.flux import random_lora, random_weights

PREFIX = "model.diffusion_model."
DENOISER = {
    "patchify_proj.weight": (256, 128),
    "av_ca_a2v_gate_adaln_single.linear.weight": (256, 256),
    "transformer_blocks.0.attn1.to_q.weight": (256, 256),
    "transformer_blocks.0.scale_shift_table": (6, 256),
}
EXTRAS = {
    "vae.decoder.conv_in.conv.weight": (8, 8, 3, 3, 3),
    "audio_vae.decoder.mid.proj.weight": (64, 256),
    "vocoder.resblocks.0.convs1.0.weight": (32, 32, 3),
    "text_embedding_projection.aggregate_embed.weight": (64, 256),
}
CONFIG = json.dumps({"transformer": {"num_layers": 1}, "vae": {"name": "模型"}}, ensure_ascii=False)


def written(path):
    """The entry `config`, and the tensors."""
    if path.suffix == ".gguf":
        tensors = {name: values_of(tensor) for name, tensor in read_gguf(path).items()}
        return gguf.GGUFReader(path).fields["config"].contents(), tensors
    with safe_open(path, "pt") as file:
        return file.metadata()["config"], load_file(path)


@pytest.mark.parametrize(
    ("dtype", "name", "stored"),
    [
        ("keep", "out.sft", "bf16"),
        ("fp32", "out.sft", "fp32"),
        ("fp8", "out.sft", "fp8"),
        ("fp8-scaled", "out.sft", "fp8 scaled"),
        ("q4_k", "out.gguf", "q4_k"),
    ],
)
def test_the_config_and_the_other_models_survive(tmp_path, dtype, name, stored):
    model = random_weights({PREFIX + key: shape for key, shape in DENOISER.items()} | EXTRAS)
    save_file(model, tmp_path / "ltx.sft", {"config": CONFIG})
    lora = random_lora(DENOISER, where="to_q")

    report = fuse(tmp_path / "ltx.sft", [lora], tmp_path / name, dtype=dtype)

    config, tensors = written(tmp_path / name)
    found = inspect(tmp_path / name)
    assert (config, found.family, report.tensors_changed) == (CONFIG, "LTX-2", 1)
    assert found.tensors[f"{PREFIX}transformer_blocks.0.attn1.to_q.weight"].dtype == stored
    for key in EXTRAS:
        assert torch.equal(tensors[key].float(), model[key].float()), key
