import pytest
from PySide6.QtCore import QPoint

from tensorweld.core import run
from tensorweld.core.plan.recipe import LoraEntry, Recipe
from tensorweld.core.recipes import save_recipe
from tests.app.window.driving import click, command, drag, drop, page, run_tool, type_into
from tests.app.window.results import QKV, assert_fused, fuse


@pytest.fixture
def recipe(window, flux, tmp_path):
    style, detail = flux.loras
    loras = LoraEntry(style, 0.5), LoraEntry(style, 0.25), LoraEntry(detail)
    save_recipe(Recipe(flux.model, loras), path := tmp_path / "twice.toml")
    drop(window, path)
    return path


def strengths(recipe):
    return [entry.strength for entry in recipe.loras]


def test_the_window_writes_what_run_writes(window, flux, recipe, tmp_path):
    shown = page(window, "impact").map
    assert_fused(fused := fuse(window), flux, 0.75, 1)
    run(recipe, tmp_path / "run.safetensors")
    assert window.session.job.output.read_bytes() == (tmp_path / "run.safetensors").read_bytes()
    change = (fused[QKV] - flux.weights[QKV]).norm() / flux.weights[QKV].norm()
    assert shown.ratios[list(shown.keys).index(QKV)] == pytest.approx(float(change), rel=1e-4)


def test_each_use_has_its_own_card(window, flux, recipe):
    session, (first, second, _) = window.session, window.stack.cards.values()
    type_into(window, second.strength.box, "2")
    click(window, second.blocks)
    type_into(window, page(window, "blocks").text, "all=0")
    assert [bool(entry.block_weights) for entry in session.recipe.loras] == [False, True, False]
    drag(
        window,
        first,
        *(QPoint(150, 2 * first.height() - n) for n in (2 * first.height() - 20, 9, 8)),
    )
    assert strengths(session.recipe) == [2, 0.5, 1]
    click(window, first.remove)
    assert_fused(fuse(window), flux, 0.5, 1)
    command(window, "Undo")
    job = run_tool(window, "Sweep a strength", lora="style (2)", strengths="3")
    assert strengths(job.recipe) == [2, 3, 1]
