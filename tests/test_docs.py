"""The manual's examples run as they are written, on small files that have their names."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from typer.main import get_command

from tensorweld.app.cli.commands import cli
from tensorweld.core import convert, fuse
from tests.support import models
from tests.support.flux import flux_shapes, random_lora, random_weights
from tests.support.jobs import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These change the machine or take minutes. .ci/run and packaging/ have their checks.
NOT_RUN = re.compile(
    r"python3 -m venv|uv tool install|tensorweld (desktop install|--install-completion)"
    r"|python (packaging/|-m tests\.)"
)
OTHER_PROGRAMS_OPTIONS = {"--nproc-per-node", "--plot"}


def examples(page, language):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    return [text for marked, text in blocks if marked == language]


def pages_with(language):
    pages = [page for page in PAGES if examples(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")

    def save(tensors, *names):
        for name in names:
            save_file(tensors, folder / f"{name}.safetensors")
        return folder / f"{names[0]}.safetensors"

    shapes = flux_shapes(doubles=1, singles=38, hidden=32)
    flux = save(random_weights(shapes), "flux", "flux1-dev", "flux-bf16", "base", "a")
    style = save(random_lora(shapes), "style", "ink", "anna", "big")
    save(random_lora(shapes, seed=2), "detail")
    for name in ("tuned", "b"):
        fuse(flux, [style], folder / f"{name}.safetensors")
    convert(flux, folder / "flux-diffusers", layout="diffusers")
    convert(flux, folder / "flux-fp8-scaled.safetensors", dtype="fp8-scaled")
    convert(flux, folder / "flux-Q4_K_S.gguf", dtype="q4_k")

    vae = models.in_layout(models.state_of(models.build("vae")), "native")
    save({key: 2 * value for key, value in vae.items()}, "fixed-vae")
    unet = models.in_layout(models.state_of(models.build("sdxl")), "native")
    ema = {"model_ema.decay": torch.ones(1)}
    save(unet | models.prefixed("first_stage_model.", vae) | ema, "sdxl")

    llama = models.build("llama")
    llama.save_pretrained(folder / "model")
    models.peft_lora(llama).save_pretrained(folder / "lora")
    return folder


@pytest.fixture
def folder(stock, tmp_path, monkeypatch):
    monkeypatch.chdir(made := shutil.copytree(stock, tmp_path / "work"))
    return made


@pages_with("sh")
def test_the_commands_run(page, folder):
    for line in "".join(examples(page, "sh")).splitlines():
        if NOT_RUN.match(line):
            continue
        program, *arguments = shlex.split(line, comments=True)
        if program == "torchrun":
            # Two ranks and a free port suit any machine.
            arguments[arguments.index("--nproc-per-node") + 1] = "2"
            command = [sys.executable, "-m", "torch.distributed.run", "--standalone", *arguments]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
        else:
            assert (program, run_cli(*arguments)) == ("tensorweld", 0), line
        if "-o" in arguments:
            assert Path(arguments[arguments.index("-o") + 1]).exists(), line


@pages_with("python")
def test_the_python_examples_run(page, folder):
    exec("\n".join(examples(page, "python")), {})


def test_the_recipe_runs(folder):
    (folder / "ink.toml").write_text(examples(ROOT / "docs/recipes.md", "toml")[0])
    (folder.parent / "models").mkdir()
    (folder / "flux.safetensors").rename(folder.parent / "models/flux.safetensors")
    assert run_cli("run", "ink.toml") == 0 and (folder / "ink-flux.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_escapes_the_test(page):
    assert not re.search(r"^(tensorweld|torchrun) ", "".join(examples(page, "")), re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_scripts_exist(page):
    text = page.read_text("utf-8")
    modules = re.findall(r"python -m (tests\.[\w.]*[a-z])\b(?!\.[A-Z])", text)
    scripts = re.findall(r"python (\S+\.py)", text)
    for path in scripts:
        assert (ROOT / path).exists(), path
    for name in modules:
        path = ROOT / name.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), name


def options_of(command):
    own = {name for each in command.params for name in each.opts if name.startswith("--")}
    return own.union(*map(options_of, getattr(command, "commands", {}).values()))


def test_the_manual_names_every_option_and_no_other():
    real = options_of(get_command(cli))
    text = "".join(page.read_text("utf-8") for page in PAGES if page.name != "performance.md")
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text))
    building = set(re.findall(r'"(--[a-z-]+)"', (ROOT / "packaging/build.py").read_text("utf-8")))
    assert named - building - OTHER_PROGRAMS_OPTIONS == real


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{name}#{anchor}"
