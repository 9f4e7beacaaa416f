import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.app.cli.options import parse_lora
from tests.support.flux import exact_update
from tests.support.jobs import run_cli
from tests.support.measures import assert_accurate, assert_same_tensors, kept_and_noise, same_bits

WINDOWS_PATH = r"D:\模型\0.9(a) + b [v2].safetensors"


@pytest.mark.parametrize(
    ("text", "path", "strengths"),
    [
        ("a.safetensors", "a.safetensors", {}),
        (WINDOWS_PATH, WINDOWS_PATH, {}),
        (f"{WINDOWS_PATH}:-0.5", WINDOWS_PATH, {"*": -0.5}),
        ("runs/12:30:.0039", "runs/12:30", {"*": 0.0039}),
        ("a.sft:0.8:Text=0", "a.sft", {"*": 0.8, "text": 0.0}),
    ],
)
def test_lora_arguments(text, path, strengths):
    assert parse_lora(text) == (Path(path), strengths)


def test_fuse_writes_the_file_a_summary_and_a_report(job, capsys):
    report = job.out.with_suffix(".json")
    options = ["-o", job.out, "--dtype", "FP32", "--report", report]
    assert run_cli("fuse", job.model, "-l", f"{job.lora}:-3", "-l", job.lora, *options) == 0
    key = "double_blocks.1.txt_mlp.2.weight"
    exact = job.base[key].double() + exact_update(key, [(job.factors, -2)])
    assert_accurate(load_file(job.out)[key], exact)
    assert f"Wrote {job.out}" in capsys.readouterr().out
    loras = json.loads(report.read_text())["loras"]
    assert [(each["strength"], each["tensors_changed"]) for each in loras] == [(-3, 26), (1, 26)]


def test_a_dry_run_explains_and_writes_nothing(job, capsys):
    options = ["--layout", "diffusers", "--dry-run", "--explain"]
    assert run_cli("fuse", job.model, "-l", job.lora, "-o", job.out, *options) == 0
    expected = (
        "double_blocks.0.img_attn.qkv.weight[64:128, :] -> transformer_blocks.0.attn.to_k.weight"
    )
    assert expected in capsys.readouterr().out
    assert len(list(job.out.parent.iterdir())) == 2


def test_an_unmatched_layer_refuses_unless_skipped(job, capsys):
    stray = {f"diffusion_model.typo.lora_{part}.weight": torch.ones(4, 4) for part in "AB"}
    save_file(job.factors | stray, job.lora)
    arguments = ["fuse", job.model, "-l", job.lora, "-o", job.out]
    assert run_cli(*arguments) == 1
    assert "typo" in capsys.readouterr().err
    assert not job.out.exists()
    assert run_cli(*arguments, "--skip-unmatched") == 0
    assert "typo" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--dtype fp7", "no dtype 'fp7'"),
        ("--rounding up", "no rounding 'up'"),
        ("--device tpu", "no device 'tpu'"),
        ("--device tpu --dry-run", "no device 'tpu'"),
        ("--device cuda:99", "cuda:99"),
        ("--memory lots", "not a size"),
        ("--memory 1MB", "at least 64"),
        ("--max-shard-size 1GB", "written to a folder"),
        ("--shard-axis up", "PATTERN=AXIS"),
        ("--keep-wide nothing --dtype fp8", "no tensor matches"),
        ("--report {job.model}", "would destroy"),
        ("--report {job.out}", "name of its own"),
        ("-l {job.lora}:0,8", "not a strength"),
        ("-l ~nobody-at-all/a", "cannot open it"),
        (f"-l {'x' * 300}:a", "cannot open it"),
        ("-o {job.out}.ckpt", "does not write torch files"),
        ("-l {job.model}", "not a LoRA"),
        ("-l missing.safetensors:1", "missing.safetensors: cannot open it"),
    ],
)
def test_mistakes_get_a_short_message(job, capsys, options, cause):
    extra = [word.format(job=job) for word in options.split()]
    assert run_cli("fuse", job.model, "-l", job.lora, "-o", job.out, *extra) == 1
    assert cause in capsys.readouterr().err
    assert not job.out.exists()


def test_remap_lists_what_it_drops_and_reverses(job, capsys):
    program, back = job.out.with_suffix(".aoa"), job.out.with_name("back.safetensors")
    program.write_text("# Blocks\n\nsingle_blocks.$N.** -> s.$N.**\n", "utf-8-sig", newline="\r\n")
    assert run_cli("remap", job.model, "--aoa", program, "-o", job.out) == 0
    assert "s.1.linear2.bias" in load_file(job.out)
    assert run_cli("remap", job.out, "--aoa", program, "-o", back, "--reverse") == 0
    assert_same_tensors(load_file(back), job.base)
    program.write_text("img_in.bias -> _")
    assert run_cli("remap", job.model, "--aoa", program, "-o", job.out, "--force") == 0
    assert "Dropped (1):\n    img_in.bias" in capsys.readouterr().out


def test_inspect_describes_models_and_loras(job, capsys):
    assert run_cli("inspect", job.model, "--json") == 0
    model = json.loads(capsys.readouterr().out)
    assert (model["type"], model["layout"]) == ("model", "native")
    assert model["family"].startswith("Flux.1")
    assert {key: tuple(each["shape"]) for key, each in model["tensors"].items()} == job.shapes
    assert run_cli("inspect", job.lora) == 0
    assert "Rank           4" in capsys.readouterr().out


def test_a_files_text_cannot_steer_the_terminal(tmp_path, capsys):
    save_file({"\x1b[2J[bold]w": torch.ones(1)}, tmp_path / "m.sft", {"title": "\x1b]0;x\x07"})
    assert run_cli("inspect", tmp_path / "m.sft", "--keys") == 0
    shown = capsys.readouterr().out
    assert r"\x1b[2J[bold]w" in shown
    assert "\x1b" not in shown


def test_a_job_on_the_cpu_imports_neither_qt_nor_torch(job):
    arguments = ["fuse", job.model, "-l", job.lora, "-o", job.out, "--device", "cpu"]
    command = [sys.executable, "-X", "importtime", "-m", "tensorweld.app", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "numba" in imported
    assert imported.isdisjoint({"torch", "PySide6"})


@pytest.mark.parametrize("rounding", ["nearest", "auto"])
def test_smollm2_equals_pefts_merge_in_float64(smollm2, tmp_path, rounding):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loras = [word for lora in smollm2.loras for word in ("-l", lora)]
    assert (
        run_cli("fuse", smollm2.folder, *loras, "-o", tmp_path / "o", "--rounding", rounding) == 0
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "o")("Hello").input_ids
    fused = AutoModelForCausalLM.from_pretrained(tmp_path / "o").state_dict()
    exact = AutoModelForCausalLM.from_pretrained(smollm2.folder, dtype=torch.float64)
    for lora in smollm2.loras:
        exact = PeftModel.from_pretrained(exact, lora).merge_and_unload()
    exact = exact.state_dict()
    for key, base in load_file(smollm2.folder / "model.safetensors").items():
        if not any(name in key for name in ("q_proj", "v_proj", "o_proj", "down_proj")):
            assert same_bits(fused[key], base)
        elif rounding == "nearest":
            assert_accurate(fused[key], exact[key])
        else:
            assert 0.99 <= kept_and_noise(fused[key], base, exact[key] - base.double())[0] <= 1.01


def test_a_report_replaces_no_input_and_no_earlier_file(job, capsys):
    folder = job.lora.with_name("peft")
    folder.mkdir()
    job.lora.rename(folder / "adapter_model.safetensors")
    config = folder / "adapter_config.json"
    config.write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    job.out.with_suffix(".json").write_text("mine")
    arguments = ["fuse", job.model, "-l", folder, "-o", job.out, "--report"]
    assert run_cli(*arguments, config, "--force") == 1
    assert run_cli(*arguments, job.out.with_suffix(".json")) == 1
    assert re.search("would destroy.*already exists", capsys.readouterr().err, re.S)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_reaches_the_report(job):
    output, report = job.out.with_name("caf\udce9.safetensors"), job.out.with_suffix(".json")
    assert run_cli("convert", job.model, "-o", output, "--report", report) == 0
    assert json.loads(report.read_text())["output"] == "caf?.safetensors"


def test_layers_that_the_mapping_drops_refuse_unless_skipped(job, capsys):
    program = job.out.with_suffix(".aoa")
    arguments = ["fuse", job.model, "-l", job.lora, "-o", job.out, "--aoa", program]
    program.write_text("single_blocks.** -> _\ndouble_blocks.** -> _")
    assert run_cli(*arguments, "--skip-absent") == 1
    program.write_text("single_blocks.** -> _")
    assert run_cli(*arguments) == 1
    assert "6 of its layers" in capsys.readouterr().err
    assert run_cli(*arguments, "--skip-absent") == 0
    assert "6 of its layers" in capsys.readouterr().out


def test_json_stays_json_with_any_key_and_terminal(tmp_path):
    key = "模型\x7f\x9b"
    for name, value in (("a", 1.0), ("b", 2.0)):
        save_file({key: torch.full((2,), value)}, tmp_path / f"{name}.sft")
    command = [sys.executable, "-m", "tensorweld.app", "diff", "a.sft", "b.sft", "--json"]
    windows_pipe = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, cwd=tmp_path, env=windows_pipe, capture_output=True, check=False)
    assert list(json.loads(done.stdout)["tensors"]) == [key]


def test_diff_replaces_its_report_when_told(job, capsys):
    (report := job.out.with_suffix(".json")).write_text("mine")
    assert run_cli("diff", job.model, job.model, "--report", report) == 2
    assert "--force" in capsys.readouterr().err
    assert run_cli("diff", job.model, job.model, "--report", report, "--force") == 0
    assert json.loads(report.read_text())["tensors"].keys() == job.base.keys()


def test_a_lora_holding_nan_leaves_the_earlier_output_as_it_was(job, capsys):
    job.out.write_text("earlier")
    job.factors[max(job.factors)][-1, -1] = torch.nan
    save_file(job.factors, job.lora)
    assert run_cli("fuse", job.model, "-l", job.lora, "-o", job.out, "--force") == 1
    assert re.search("style.*NaN", capsys.readouterr().err)
    assert job.out.read_text() == "earlier" and len(list(job.out.parent.iterdir())) == 3


def test_fusing_a_lora_again_says_so(job, capsys):
    assert run_cli("fuse", job.model, "-l", f"{job.lora}:0.8", "-o", job.out) == 0
    assert "already" not in capsys.readouterr().out
    assert run_cli("fuse", job.out, "-l", job.lora, "-o", job.out.with_stem("twice")) == 0
    assert "style was already fused in at 0.8" in capsys.readouterr().out


@pytest.mark.parametrize("command", [["convert"], ["lora", "merge", "--to", "peft", "--model"]])
@pytest.mark.parametrize(("option", "suffix"), [("--report", ".json"), ("--save-recipe", ".toml")])
def test_a_side_file_that_cannot_be_written_refuses_before_the_job(job, command, option, suffix):
    (folder := job.out.with_name(f"folder{suffix}")).mkdir()
    output = job.out.with_suffix(suffix)
    inputs = [job.model, job.lora] if "lora" in command else [job.model]
    for path in (job.lora / f"in-a-file{suffix}", folder, output):
        assert run_cli(*command, *inputs, "-o", output, option, path, "--force") == 1
        assert not output.exists()
    assert run_cli(*command, *inputs, "-o", output, option, output.with_stem("side")) == 0


def test_both_kinds_of_shard_at_once_are_refused(job, capsys):
    options = ["--shards", "2", "--max-shard-size", "100KB"]
    assert run_cli("convert", job.model, "-o", job.out.with_suffix(""), *options) == 1
    assert "--max-shard-size" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_text_that_is_not_utf8_is_refused_or_tidied(job, capsys):
    for option in ("--metadata=title=caf\udce9", "--remove-metadata=caf\udce9"):
        assert run_cli("convert", job.model, "-o", job.out, option) == 1
        assert "not Unicode" in capsys.readouterr().err
    (program := job.out.with_name("caf\udce9.aoa")).write_text("img_in.bias -> bias")
    assert run_cli("remap", job.model, "-o", job.out, "--aoa", program) == 0
