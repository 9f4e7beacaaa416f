"""A Wan 2.2 pipeline, whose two denoisers have the same keys and shapes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import RefusalError, fuse
from tests.support.flux import random_weights
from tests.support.jobs import run_cli

KEY, WEIGHTS = "blocks.0.attn1.to_q.weight", "diffusion_pytorch_model.safetensors"
FOLDERS = ("transformer", "transformer_2")
SHAPES = {
    KEY: (8, 8),
    "condition_embedder.time_proj.weight": (48, 8),
    "patch_embedding.weight": (8, 16, 1, 2, 2),
    "scale_shift_table": (1, 2, 8),
}
COMFY, DIFFUSERS = "diffusion_model.blocks.0.self_attn.q", "transformer.blocks.0.attn1.to_q"


@pytest.fixture
def pipeline(tmp_path):
    for seed, name in enumerate(FOLDERS):
        (folder := tmp_path / "wan" / name).mkdir(parents=True)
        save_file(random_weights(SHAPES, torch.float32, seed), folder / WEIGHTS)
        (folder / "config.json").write_text('{"_class_name": "WanTransformer3DModel"}')
    (tmp_path / "wan/model_index.json").write_text(json.dumps(dict.fromkeys(FOLDERS)))
    return tmp_path / "wan"


def lora(folder, name, module):
    factors = {"A": torch.ones(1, 8), "B": torch.ones(8, 1)}
    path = folder / f"{name}.safetensors"
    save_file({f"{module}.lora_{part}.weight": each for part, each in factors.items()}, path)
    return path


@pytest.mark.parametrize(
    ("name", "module", "changed"),
    [
        ("high_noise_model", COMFY, "transformer"),
        ("low_noise_model", COMFY, "transformer_2"),
        ("Motion-LowNoise", DIFFUSERS, "transformer_2"),
        ("low_poly", DIFFUSERS, "transformer"),
        ("high_noise", "transformer_2.blocks.0.attn1.to_q", "transformer_2"),
    ],
)
def test_a_lora_goes_to_the_twin_that_it_names(pipeline, tmp_path, name, module, changed):
    report = fuse(pipeline, [lora(tmp_path, name, module)], tmp_path / "out")
    for folder in FOLDERS:
        before, after = (load_file(p / folder / WEIGHTS)[KEY] for p in (pipeline, tmp_path / "out"))
        torch.testing.assert_close(after, before + (folder == changed))
    assert f"({changed})" in report.notes[0]


def test_a_lora_that_names_neither_is_refused(pipeline, tmp_path):
    with pytest.raises(RefusalError, match="two places"):
        fuse(pipeline, [lora(tmp_path, "motion", COMFY)], tmp_path / "out")


@pytest.mark.parametrize("inside", ["", WEIGHTS])
@pytest.mark.parametrize("folder", FOLDERS)
def test_one_twins_folder_warns_of_the_others_lora(pipeline, tmp_path, folder, inside):
    high = lora(tmp_path, "high_noise", COMFY)
    report = fuse(pipeline / folder / inside, [high], tmp_path / "out", dry_run=True)
    assert ("the model's says low noise" in str(report.notes)) == (folder == "transformer_2")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("command", ["merge", "diff", "extract"])
def test_one_twin_is_not_set_against_both(pipeline, tmp_path, capsys, command, order):
    out = tmp_path / "out"
    options = {"merge": ["-o", out], "diff": [], "extract": ["-o", out, "--rank", 1]}[command]
    assert run_cli(command, *[pipeline / "transformer_2", pipeline][::order], *options)
    assert "transformer or transformer_2" in " ".join(capsys.readouterr().err.split())
    assert not out.exists()


def test_two_pipelines_are_paired_by_folder(pipeline):
    assert run_cli("diff", pipeline, pipeline) == 0
