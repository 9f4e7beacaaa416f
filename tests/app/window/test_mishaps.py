import gc
import json
import threading

import psutil
import pytest
from PySide6.QtCore import QEvent
from PySide6.QtWidgets import QApplication, QWidget
from safetensors.torch import load_file, save_file

from tensorweld.app.window import menus
from tensorweld.core.plan.plan import Plan
from tensorweld.core.plan.recipe import LoraEntry, Recipe
from tensorweld.core.recipes import save_recipe
from tensorweld.core.user_files import config_folder
from tests.app.window.driving import (
    PATIENCE,
    click,
    command,
    drop,
    send_drop,
    settle,
    text_of,
    type_into,
)
from tests.app.window.results import assert_fused, fuse


def test_a_job_has_the_edits_before_it_and_none_after(window, flux):
    drop(window, flux.model, flux.loras[0])
    window.session.edit_lora(flux.loras[0], strength=0.5)
    window.output_bar.start_job()
    window.session.edit_lora(flux.loras[0], strength=2)
    settle(window)
    assert_fused(load_file(window.session.job.output), flux, 0.5)


def test_a_lora_replaced_on_disk_is_read_again(window, flux, save):
    drop(window, flux.model, save("changing", flux.tensors[1]))
    save("changing", flux.tensors[0])
    assert_fused(fuse(window), flux, 1)


def test_undo_brings_back_the_earlier_model(window, flux, save):
    drop(window, flux.model, flux.loras[0])
    drop(window, save("other", {key: 2 * value for key, value in flux.weights.items()}))
    command(window, "Undo")
    assert_fused(fuse(window), flux, 1)


def test_undoing_an_open_does_not_save_over_that_recipe(window, flux, tmp_path, monkeypatch):
    save_recipe(Recipe(flux.model, dtype="fp16"), opened := tmp_path / "opened.toml")
    before = opened.read_bytes()
    drop(window, flux.model, flux.loras[0])
    drop(window, opened)
    command(window, "Undo")
    monkeypatch.setattr(menus, "ask_where_to_save", lambda *_: tmp_path / "new.toml")
    command(window, "Save recipe")
    assert opened.read_bytes() == before and "style" in (tmp_path / "new.toml").read_text()


@pytest.mark.parametrize(
    "content",
    [b"\xff\x00[", b"theme = 3", b"version = 99", b'recent = ["\\u0000"]\n[layout]\nwindow = [-5]'],
)
def test_damaged_or_newer_settings_stop_nothing(open_window, content):
    config_folder().mkdir(parents=True, exist_ok=True)
    (path := config_folder() / "window.toml").write_bytes(content)
    window = open_window()
    window.menus.recent.parent().aboutToShow.emit()
    assert window.close()
    assert (path.read_bytes() == content) == (b"99" in content)


def test_cancelling_and_restarting_leaves_nothing_behind(window, flux, tmp_path, gate):
    def held_after(rounds):
        for _ in range(rounds):
            gate.clear()
            window.output_bar.start_job()
            window.session.cancel()
            gate.set()
            settle(window)
            window.session.edit(seed=window.session.recipe.seed + 1)
            settle(window)
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        for thread in set(threading.enumerate()) - earlier_threads:
            thread.join(PATIENCE)  # one whose work is over takes a moment to end
        gc.collect()
        files = len(psutil.Process().open_files())
        plans = sum(type(each) is Plan for each in gc.get_objects())
        return files, plans, threading.active_count(), len(window.findChildren(QWidget))

    drop(window, flux.model, flux.loras[0])
    earlier_threads = set(threading.enumerate())
    files, before = set(tmp_path.iterdir()), held_after(3)
    assert all(now <= then for now, then in zip(held_after(10), before, strict=True))
    assert set(tmp_path.iterdir()) == files
    assert_fused(fuse(window), flux, 1)


def test_a_job_does_not_start_without_a_file_that_is_still_being_read(window, flux):
    drop(window, flux.model, flux.loras[0])
    send_drop(window, [flux.loras[1]])
    window.output_bar.start_job()
    assert not window.session.queue.jobs and "Reading" in text_of(window.output_bar)
    settle(window)
    assert_fused(fuse(window), flux, 1, 1)


def test_the_last_models_plan_does_not_start_a_job_on_the_next(window, flux, save):
    drop(window, flux.model, flux.loras[0])
    window.session.edit(model=save("other", flux.weights))
    window.output_bar.start_job()
    assert not window.session.queue.jobs


def test_files_beside_the_weights_are_read_as_they_are_when_the_job_starts(window, flux, tmp_path):
    model, lora = tmp_path / "model", tmp_path / "ink"
    model.mkdir(), lora.mkdir()
    flux.model.rename(model / "model.safetensors")
    (model / "config.json").write_text("{}")
    factors = {
        k.replace("diffusion_model.", "base_model.model."): v for k, v in flux.tensors[0].items()
    }
    save_file(factors, lora / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4}
    (lora / "adapter_config.json").write_text(json.dumps(config))
    drop(window, model, lora)

    (lora / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 12}))
    (model / "tokenizer.json").write_text("{}")
    click(window, window.output_bar.start)

    assert_fused(load_file(window.session.job.output / "model.safetensors"), flux, 3)
    assert (window.session.job.output / "tokenizer.json").exists()


def test_a_bare_name_goes_beside_the_model_of_an_opened_recipe(window, flux, tmp_path):
    save_recipe(Recipe(flux.model, output=tmp_path / "a" / "b.sft"), path := tmp_path / "r.toml")
    drop(window, path)
    type_into(window, window.output_bar.path, "mix.sft")
    assert window.session.recipe.output == flux.model.with_name("mix.sft")


def test_cards_are_read_though_the_model_is_missing(window, flux, tmp_path):
    recipe = Recipe(tmp_path / "gone.safetensors", (LoraEntry(flux.loras[0]),))
    save_recipe(recipe, path := tmp_path / "r.toml")
    drop(window, path)
    assert "26 layers" in text_of(window.stack)
    assert not window.output_bar.start.isEnabled()
