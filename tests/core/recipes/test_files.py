import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from tensorweld.core import RefusalError
from tensorweld.core.plan.block_weights import BlockWeights
from tensorweld.core.plan.fingerprints import fingerprint
from tensorweld.core.plan.mapping import read_program
from tensorweld.core.plan.recipe import AoaSource, LoraEntry, Recipe, Resources, Sharding
from tensorweld.core.recipes import open_recipe, save_recipe
from tensorweld.core.storage import Checkpoint, InputFile
from tests.support.flux import random_lora
from tests.support.jobs import run_cli

SAMPLE = Path(__file__).with_name("version-1.toml").resolve()


def sample_recipe(home):
    rules = (("all", 0), ("double_blocks.3-7", 1), ("mlp", 0.5))
    return Recipe(
        home.parent / "models/flux.safetensors",
        (
            LoraEntry(
                home / "style.safetensors",
                0.0039,
                skip_absent=True,
                component_strengths={"text": 0.5},
                block_weights=BlockWeights(rules=rules),
            ),
            LoraEntry(
                home / "people/anna.safetensors",
                -5,
                enabled=False,
                skip_unmatched=True,
                block_weights=BlockWeights((1, 0, 0.5)),
            ),
        ),
        home / "out/fused",
        layout="diffusers",
        aoa=AoaSource("a -> b\n", "rename.aoa", True, home / "like.safetensors"),
        dtype="fp8",
        keep_wide=("modulation",),
        rounding="stochastic",
        seed=7,
        max_shard_size=5_000_000_000,
        sharding=Sharding(2, (("proj", 1), ("embed", None))),
        metadata={"modelspec.author": None, "modelspec.title": "Ink"},
        resources=Resources("cpu", 256_000_000, 300_000_000, 2),
    )


def test_version_1_keeps_its_meaning():
    assert open_recipe(SAMPLE).recipe == sample_recipe(SAMPLE.parent)


def test_version_1_fingerprints_keep_their_values(tmp_path):
    found = []
    for count in (1, 40_000):
        (path := tmp_path / str(count)).write_bytes(bytes(range(251)) * count)
        found.append(fingerprint(Checkpoint(path, {}, files=(InputFile.at(path),))))
    assert found == ["4530d4c57923c970423f2ceeea51bfa1", "b1d64aa5ee15e1024e7a69bc94158f9b"]


def test_saved_recipe_moves_with_its_folder(tmp_path):
    home = tmp_path / "old" / "recipes"
    save_recipe(sample_recipe(home), home / "ink.toml")
    shutil.move(tmp_path / "old", tmp_path / "new")
    home = tmp_path / "new" / "recipes"
    assert open_recipe(home / "ink.toml").recipe == sample_recipe(home)


def test_recipe_in_a_linked_folder_still_finds_its_model(job, tmp_path):
    (real := tmp_path / "deep" / "down").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(real)
    save_recipe(Recipe(job.model), link / "r.toml")
    for folder in (link, real):
        opened = open_recipe(folder / "r.toml")
        assert (opened.recipe.model, opened.problems) == (job.model, ())


@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.text("a\"'\\\n\r\t\x00\x1b\x7f é"), st.floats(allow_nan=False, allow_infinity=False))
def test_any_text_and_strength_survive(tmp_path, text, number):
    entry = LoraEntry(tmp_path / "~é #1.sft", number, block_weights=BlockWeights((number,)))
    recipe = Recipe(loras=(entry,), aoa=AoaSource(text), metadata={text: text})
    save_recipe(recipe, tmp_path / "r.toml")
    assert open_recipe(tmp_path / "r.toml").recipe == recipe


def test_program_stays_in_its_file_until_it_is_edited(tmp_path):
    (program := tmp_path / "p.aoa").write_text("a -> b")
    source, path = read_program(program), tmp_path / "r.toml"
    save_recipe(Recipe(aoa=source), path)
    program.write_text("a -> c")
    assert open_recipe(path).recipe.aoa.text == "a -> c"
    save_recipe(Recipe(aoa=source), path)
    assert open_recipe(path).recipe.aoa == replace(source, path=None)


def test_file_saved_on_windows(tmp_path):
    text = SAMPLE.read_text().replace('"people/anna.safetensors"', r"'people\anna.safetensors'")
    text = text.replace('"fp8"', '"FP8"').replace("\n", "\r\n")
    (path := tmp_path / "R.TOML").write_bytes(text.encode("utf-8-sig"))
    assert open_recipe(path).recipe == sample_recipe(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2\nnovel = 1", "version 2.*Update"),
        ("version = 1", "", "no version"),
        ('job = "fuse"', 'job = "distil"', "no job 'distil'"),
        ("strength = -5", "strenght = -5", "lora 2 has an unknown key 'strenght'.*mean strength"),
        ("[resources]", "[budget]", "the recipe has an unknown key 'budget'"),
        ("strength = -5", 'strength = "a"', "lora 2 → strength: expected number, got text"),
        ("strength = -5", "strength = 0,8", "TOML.*line 19"),
        ("strength = -5", "strength = nan", "must be a number"),
        ('path = "style.safetensors"', "", "lora 1 needs the key path"),
        ('"style.safetensors"', r'"loras\new.safetensors"', "with / between"),
        ('"style.safetensors"', r'"C:\Users\a.safetensors"', "with / between"),
        ('"fp8"', '"fp9"', "no dtype 'fp9'"),
    ],
)
def test_mistakes_are_explained(tmp_path, old, new, message):
    (path := tmp_path / "r.toml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(RefusalError, match=f"r.toml: .*{message}|safetensors: .*{message}"):
        open_recipe(path)


@pytest.mark.parametrize("keeps_fingerprint", [True, False])
def test_an_edited_path_is_never_swapped_for_a_namesake(job, tmp_path, keeps_fingerprint):
    save_recipe(Recipe(job.model, (LoraEntry(job.lora),)), path := tmp_path / "r.toml")
    text = path.read_text().replace(job.lora.name, f"v2/{job.lora.name}")
    path.write_text(text if keeps_fingerprint else text.replace("fingerprint", "#"))
    (meant := tmp_path / "v2" / job.lora.name).parent.mkdir()
    if keeps_fingerprint:
        save_file(random_lora(job.shapes, seed=9), meant)

    opened = open_recipe(path)

    assert opened.recipe.loras[0].path == meant
    assert [each.state for each in opened.problems] == [
        "changed" if keeps_fingerprint else "missing"
    ]


def test_a_bare_name_with_no_fingerprint_is_found_in_the_library(job, tmp_path):
    (path := tmp_path / "recipes" / "r.toml").parent.mkdir()
    path.write_text(f'version = 1\njob = "fuse"\nmodel = {{ path = "{job.model.name}" }}')
    opened = open_recipe(path, [job.model])
    assert (opened.recipe.model, opened.problems) == (job.model, ())


def test_run_keeps_and_guards_a_lora_that_is_off(job, tmp_path):
    off = shutil.copy(job.lora, tmp_path / "off.safetensors")
    recipe = Recipe(job.model, (LoraEntry(off, 0.3, enabled=False), LoraEntry(job.lora)), job.out)
    save_recipe(recipe, path := tmp_path / "r.toml")
    assert run_cli("run", path, "--save-recipe", path, "--force") == 0
    assert open_recipe(path).recipe == recipe
    assert run_cli("run", path, "-o", off, "--force") == 1


def test_a_recipe_outside_the_home_folder_does_not_name_the_user(tmp_path, monkeypatch):
    home = tmp_path / "alice"
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    recipe = Recipe(home / "models" / "flux.sft", output=home / "out.sft")
    for folder, model in ((tmp_path, "~/models"), (tmp_path / "usb", "~/models"), (home, "models")):
        save_recipe(recipe, path := folder / "r.toml")
        assert f'"{model}/flux.sft"' in path.read_text() and "alice" not in path.read_text()
        assert open_recipe(path).recipe == recipe
