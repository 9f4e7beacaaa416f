import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tensorweld.core import RefusalError, convert, fuse
from tensorweld.core.api import run
from tensorweld.core.library import save_folders
from tensorweld.core.recipes import baked_in, files, open_recipe
from tensorweld.core.storage import open_checkpoint
from tests.support.flux import random_lora
from tests.support.jobs import make_job, run_cli
from tests.support.models import build, save_pipeline


def contents(path):
    return {p.name: p.read_bytes() for p in path.iterdir()} if path.is_dir() else path.read_bytes()


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".safetensors", ["--dtype", "fp8", "--rounding", "stochastic", "--seed", "3"]),
        (".safetensors", ["--metadata", "b=1", "--metadata", "a=2", "--dtype", "fp8-scaled"]),
        ("", ["--max-shard-size", "300KB", "--layout", "diffusers"]),
        ("", ["--shards", "2", "--shard-axis", "linear2.weight=1"]),
    ],
)
def test_run_repeats_a_job_byte_for_byte(job, tmp_path, suffix, options):
    first, second, third = (tmp_path / f"{name}{suffix}" for name in ("first", "second", "third"))
    recipe = tmp_path / "recipes" / "r.toml"
    lora = f"{job.lora}:0.8:blocks=double_blocks.1=0.5,mlp=2:text=0"
    assert (
        run_cli("fuse", job.model, "-l", lora, "-o", first, *options, "--save-recipe", recipe) == 0
    )

    assert run_cli("run", first, "-o", second, "--threads", "1", "--memory", "100MB") == 0
    run(recipe, third)

    assert contents(first) == contents(second) == contents(third)
    assert run_cli("run", recipe) == 1  # its own output exists
    assert run_cli("run", recipe, "--force") == 0


def test_output_names_no_place_and_carries_its_program(job, tmp_path):
    (program := tmp_path / "p.aoa").write_text("img_in.bias -> renamed.bias\n")
    fuse(job.model, [job.lora], job.out, aoa=program, threads=1)
    record = metadata_of(job.out)["tensorweld.recipe"]
    assert all(word not in record for word in (tmp_path.name, job.out.name, "threads"))
    program.unlink()
    assert run(job.out).output.read_bytes() == job.out.read_bytes()


def test_inputs_are_found_in_the_current_folder_and_the_library(job, tmp_path, monkeypatch):
    fuse(job.model, [job.lora], job.out)
    here, shelf = tmp_path / "here", tmp_path / "shelf" / "styles"
    for folder, file in ((here, job.model), (shelf, job.lora)):
        folder.mkdir(parents=True)
        shutil.move(file, folder)
    assert [str(each) for each in open_recipe(job.out).problems] == [
        f"{file.name} was not found." for file in (job.model, job.lora)
    ]
    save_file(random_lora(job.shapes, seed=9), job.lora)
    monkeypatch.chdir(here)
    opened = open_recipe(job.out)
    [problem] = opened.problems
    assert (problem.state, opened.recipe.model) == ("changed", here / job.model.name)
    assert opened.with_input(problem, shelf / job.lora.name).problems == ()
    with pytest.raises(RefusalError, match="not the file that the recipe was made with"):
        run(job.out)
    assert contents(run(job.out, "a.sft", allow_changed=True).output) != contents(job.out)

    assert contents(run(job.out, "b.sft", search=[shelf]).output) == contents(job.out)
    save_folders([shelf.parent])
    assert contents(run(job.out, "c.sft").output) == contents(job.out)


def test_output_with_its_models_name_is_not_taken_for_the_model(job, tmp_path):
    out = tmp_path / "elsewhere" / job.model.name
    fuse(job.model, [job.lora], out)
    assert [each.state for each in open_recipe(out, [out, job.lora]).problems] == ["missing"]
    assert open_recipe(out, [out, job.model, job.lora]).recipe.model == job.model


def test_retrained_large_model_with_the_same_header_is_noticed(tmp_path):
    job = make_job(tmp_path, hidden=256)
    fuse(job.model, [job.lora], job.out)
    key = "single_blocks.1.linear1.weight"
    save_file(job.base | {key: torch.zeros_like(job.base[key])}, job.model)
    assert [(p.state, p.path) for p in open_recipe(job.out).problems] == [("changed", job.model)]


def test_earlier_fusions_stay_known(job, tmp_path):
    other, renamed = tmp_path / "other.safetensors", tmp_path / "renamed.safetensors"
    save_file(random_lora(job.shapes, seed=2), other)
    steps = [tmp_path / f"{n}.safetensors" for n in range(3)]
    fuse(job.model, [(job.lora, 0.8), (other, 0)], steps[0])
    convert(steps[0], steps[1], dtype="fp16")
    fuse(steps[1], [(job.lora, 0.25, "mlp=0")], steps[2])
    job.lora.rename(renamed)

    model = open_checkpoint(steps[2])
    found = [(b.name, b.strength) for b in baked_in(model, open_checkpoint(renamed))]
    assert found == [(job.lora.name, 0.8), (job.lora.name, 0.25)]
    assert baked_in(model, open_checkpoint(other)) == ()


@pytest.mark.parametrize(
    "change",
    [
        *({"model": {"path": p}} for p in ("../m.sft", "/m.sft", "..", "C:m.sft", "a\\m.sft", "")),
        {"output": {"path": "out.safetensors"}},
        {"aoa": {"path": "notes.txt"}},
    ],
)
def test_embedded_recipe_may_hold_only_bare_names(job, change):
    record = json.dumps({"version": 1, "job": "fuse"} | change)
    save_file(job.base, job.out, {"tensorweld.recipe": record})
    with pytest.raises(RefusalError, match="may name only"):
        open_recipe(job.out)


def test_damaged_recipe_does_not_stop_the_model_being_used(job):
    save_file(job.base, job.model, {"tensorweld.recipe": "{", "tensorweld.history": "[1]"})
    with pytest.raises(RefusalError, match="damaged"):
        open_recipe(job.model)
    fuse(job.model, [job.lora], job.out)
    assert open_recipe(job.out).problems == ()


def test_metadata_edits(tmp_path):
    job = make_job(tmp_path, metadata={"author": "A", "title": "Old", "config": "{}"})
    convert(
        job.model, job.out, metadata={"author": None, "title": "New", "tensorweld.recipe": None}
    )
    assert metadata_of(job.out) == {"title": "New", "config": "{}"}
    with pytest.raises(RefusalError, match="_quantization_metadata"):
        convert(job.model, job.out, metadata={"_quantization_metadata": None}, force=True)


def test_a_gguf_knows_its_loras_and_can_be_made_again(job, tmp_path):
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    fuse(job.model, [(job.lora, 0.5)], first, dtype="q8_0")
    fuse(first, [job.lora], second)

    found = baked_in(open_checkpoint(second), open_checkpoint(job.lora))

    assert [each.strength for each in found] == [0.5, 1]
    for path in (first, second):
        assert contents(run(path).output) == contents(path)


def test_defaults_that_are_spelled_out_give_the_same_file(job, tmp_path):
    fuse(job.model, [job.lora], implied := tmp_path / "implied.safetensors")
    spelled = ["-l", f"{job.lora}:1", "--rounding", "".join("auto"), "--dtype", "".join("keep")]
    assert run_cli("fuse", job.model, *spelled, "-o", out := tmp_path / "spelled.safetensors") == 0
    assert contents(out) == contents(implied)
    assert "rounding" not in metadata_of(out)["tensorweld.recipe"]


def as_peft_folder(job, folder, name="adapter_model.safetensors", alpha=4):
    folder.mkdir(exist_ok=True)
    keys = {key: key.replace("diffusion_model.", "base_model.model.") for key in job.factors}
    save_file({keys[key]: value for key, value in job.factors.items()}, folder / name)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": alpha}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder / name


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "renamed.safetensors"])
def test_another_alpha_in_a_peft_config_is_noticed(job, tmp_path, name):
    lora = as_peft_folder(job, tmp_path / "ink", name)
    fuse(job.model, [lora], job.out)
    assert open_recipe(job.out, [lora]).problems == ()
    as_peft_folder(job, lora.parent, name, alpha=8)
    assert [each.state for each in open_recipe(job.out, [lora]).problems] == ["changed"]


def test_a_peft_folder_is_recorded_by_its_name_however_it_was_given(job, tmp_path):
    lora = as_peft_folder(job, tmp_path / "ink")
    fuse(job.model, [lora], job.out)
    fuse(job.model, [lora.parent], other := tmp_path / "other.safetensors")
    assert contents(job.out) == contents(other)


def test_the_home_folders_name_stays_out_of_the_output(job, tmp_path, monkeypatch):
    lora = as_peft_folder(job, home := tmp_path / "alice")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    fuse(job.model, [home], job.out)
    assert "alice" not in metadata_of(job.out)["tensorweld.recipe"]
    assert open_recipe(job.out, [lora]).problems == ()


def test_each_input_is_fingerprinted_once(job, monkeypatch):
    fuse(job.model, [job.lora, job.lora], job.out)
    save_file(random_lora(job.shapes, seed=9), job.lora)
    seen, fingerprint_at = [], files.fingerprint_at
    monkeypatch.setattr(files, "fingerprint_at", lambda p: seen.append(p) or fingerprint_at(p))
    assert [each.state for each in open_recipe(job.out, [job.lora]).problems] == ["changed"]
    assert seen == [job.model, job.lora]


@pytest.mark.parametrize("is_one_near", [False, True])
def test_two_inputs_of_one_name_stay_two(job, tmp_path, is_one_near):
    loras = [tmp_path / folder / "lora.safetensors" for folder in "ab"]
    for seed, lora in enumerate(loras):
        lora.parent.mkdir()
        save_file(random_lora(job.shapes, seed=seed), lora)
    fuse(job.model, loras, job.out)
    if is_one_near:
        loras[1] = loras[1].rename(tmp_path / loras[1].name)
    with pytest.raises(RefusalError, match="not found"):
        run(job.out, allow_changed=True)

    opened = open_recipe(job.out)
    for problem, lora in zip(opened.problems, loras, strict=False):
        opened = opened.with_input(problem, lora)

    assert ([each.path for each in opened.recipe.loras], opened.problems) == (loras, ())


def test_search_finds_folders_that_the_library_does_not_list(job, tmp_path):
    shelf = tmp_path / "shelf"
    model, lora = shelf / "pipeline" / "transformer", shelf / "styles" / "ink"
    convert(job.model, model, layout="diffusers")
    (model.parent / "model_index.json").write_text('{"transformer": ["diffusers", "Flux"]}')
    lora.mkdir(parents=True)
    job.lora.rename(lora / "pytorch_lora_weights.safetensors")
    fuse(model, [lora], job.out)
    assert contents(run(job.out, search=[shelf]).output) == contents(job.out)


@pytest.mark.parametrize("part", ["vae", "transformer/diffusion_pytorch_model.safetensors"])
def test_a_part_of_a_pipeline_repeats_the_whole_beside_it(tmp_path, part):
    base = save_pipeline(tmp_path / "base", transformer=build("flux1"), vae=build("vae"))
    convert(base, tmp_path / "out", dtype="bf16")
    assert run(tmp_path / "out" / part, search=[tmp_path]).output == tmp_path / "out-again"
    assert run(tmp_path / "out" / part, tmp_path / "found-beside").tensors


def test_a_part_written_into_a_pipeline_repeats_only_itself(tmp_path):
    base = save_pipeline(tmp_path / "base", transformer=build("flux1"), vae=build("vae"))
    (base / "vae").rename(base / "first")
    convert(base / "first", base / "vae", dtype="bf16")
    assert run(base / "vae").output == base / "vae-again"
