import json
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tensorweld.core import RefusalError
from tensorweld.core.recipes import open_recipe
from tests.support.flux import exact_update
from tests.support.jobs import run_cli

JOBS = {
    "extract": "extract model-v1.safetensors tuned.sft --rank 4 --differences",
    "combine": "lora merge style.safetensors:0.8:blocks=single_blocks=0.5 style.safetensors:-2",
    "compress": "lora merge style.safetensors --model tuned.sft --rank 2 --to KOHYA --dtype fp32",
    "resize": "lora resize style.safetensors --share 0.7",
    "convert": "lora convert style.safetensors --to peft --family flux1",
    "merge": "merge model-v1.safetensors tuned.sft:0.3:blocks=double_blocks=0 -l style.safetensors",
    "dare": "merge tuned.sft:0.5 tuned.sft --base model-v1.safetensors --method dare --seed 3",
    "components": "convert tuned.sft --only denoiser --strip EMA --component-dtype denoiser=fp16",
}


@pytest.fixture
def folder(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli("fuse", job.model, "-l", job.lora, "-o", "tuned.sft", "--dtype", "fp32") == 0
    return tmp_path


@pytest.mark.parametrize("name", JOBS)
def test_every_job_is_repeated_from_its_recipe_and_its_output(folder, name):
    command, first = JOBS[name].split(), folder / "first.sft"

    assert run_cli(*command, "-o", first, "--dry-run", "--save-recipe", "job.toml") == 0
    assert not first.exists()
    assert run_cli(*command, "-o", first, "--report", "report.json") == 0
    assert run_cli(*command, "-o", first) == 1
    assert run_cli("run", "job.toml", "-o", "second.sft", "--threads", "1") == 0
    assert run_cli("run", first) == 0

    for again in ("second.sft", "first-again.sft"):
        assert (folder / again).read_bytes() == first.read_bytes()
    assert json.loads((folder / "report.json").read_text())["size"] == first.stat().st_size
    assert folder.name not in json.dumps(safe_open(first, "pt").metadata())
    assert not list(folder.glob(".*"))


def test_combining_applies_strengths_and_block_weights(folder, job):
    run_cli(*JOBS["combine"].split(), "-o", "both.sft")
    run_cli("fuse", job.model, "-l", "both.sft", "-o", job.out, "--dtype", "fp32")

    for key, value in load_file(job.out).items():
        strength = -1.6 if "single_blocks" in key else -1.2
        expected = job.base[key].double() + exact_update(key, [(job.factors, strength)])
        torch.testing.assert_close(value, expected.float())


def test_a_changed_input_of_a_merge_is_noticed(folder, job, capsys):
    run_cli("merge", job.model, "tuned.sft", "-o", job.out)
    save_file(job.base, "tuned.sft")

    assert run_cli("run", job.out) == 1
    assert "tuned.sft is not the file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('job = "lora-resize"\n[tool]\nrank = 2', "lacks an input"),
        ('job = "lora-resize"\nlora = [{path = "style.safetensors", strength = 2}]', "ignores"),
        ('job = "fuse"\n[tool]\nrank = 2', "no use for the key rank"),
        ('job = "extract"\n[tool]\nrnak = 2', "Did you mean rank"),
    ],
)
def test_recipes_with_keys_out_of_place_are_refused(folder, capsys, text, message):
    (folder / "job.toml").write_text(f"version = 1\n{text}")

    assert run_cli("run", "job.toml", "-o", "x.sft") == 1
    assert message in capsys.readouterr().err


def test_a_tools_recipe_is_not_taken_for_a_fuse(folder):
    run_cli(*JOBS["compress"].split(), "-o", "x.sft")

    with pytest.raises(RefusalError, match="tensorweld run"):
        open_recipe(folder / "x.sft")


def test_diff_exits_as_diff_does(folder, job, capsys):
    run_cli("convert", job.model, "-o", "split", "--layout", "diffusers")
    assert run_cli("diff", job.model, "split") == 0
    assert run_cli("diff", job.model, "tuned.sft", "--tolerance", "0.1") == 0
    assert run_cli("diff", job.model, "missing.sft") == 2
    assert run_cli("diff", job.model, "tuned.sft") == 1
    assert "single_blocks.0.linear1.weight: error 0.0" in capsys.readouterr().out

    assert run_cli("diff", "split", "tuned.sft", "--json") == 1
    assert "transformer_blocks.0.attn.to_k.weight" in json.loads(capsys.readouterr().out)["changed"]


def test_resize_shows_its_curve(folder, capsys):
    capsys.readouterr()
    assert run_cli("lora", "resize", "style.safetensors") == 0

    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines[:4]] == ["1", "2", "4", "0.5"]
    assert lines[2].endswith("error 0.00%")


def test_the_tools_run_without_torch(folder):
    commands = [
        [*JOBS[name].split(), "-o", f"{name}.sft"] for name in ("extract", "resize", "dare")
    ]
    program = (
        "import sys; from tensorweld.app.cli.commands import cli\n"
        f"for words in {commands}: cli(words, standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
