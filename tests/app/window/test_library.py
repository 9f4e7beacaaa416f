import json
import shutil

import pytest
import torch
from PySide6.QtCore import Qt
from PySide6.QtGui import QImage
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QFileDialog
from safetensors.torch import save_file

from tensorweld.app.window.widgets.thumbnails import read_thumbnail
from tests.app.window.driving import (
    PATIENCE,
    click,
    command,
    drop,
    press,
    settle,
    text_of,
    type_into,
)
from tests.app.window.results import assert_fused, fuse


def picture(path, width, height, colour="red", kind=QImage.Format.Format_RGB32):
    image = QImage(width, height, kind)
    image.fill(colour)
    assert image.save(str(path), "PNG")
    return path


@pytest.fixture
def library(window, flux, tmp_path):
    layer = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k"
    down, up = torch.zeros(2, 2048), torch.zeros(640, 2)
    save_file(
        {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up},
        tmp_path / "xl.safetensors",
    )
    (tmp_path / "style.json").write_text(json.dumps({"activation text": "ink wash"}))
    picture(tmp_path / "style.png", 300, 200)
    click(window, window.library_switch)
    drop(window, tmp_path, onto=window.library)
    return window.library.panel


def names(library):
    return [item.name for item in library.view.rows.items]


def test_search_preview_dimming_and_adding(window, flux, library, tmp_path):
    assert names(library) == ["detail", "flux", "style", "xl"]
    (dragged,) = library.view.rows.mimeData([library.view.rows.index(1)]).urls()
    drop(window, dragged.toLocalFile())
    assert list(map(library.view.fit_of, library.view.rows.items)) == [True, None, True, False]
    assert (
        library.view.thumbnails.images[tmp_path / "style.png"].pixelColor(9, 9).name() == "#ff0000"
    )

    type_into(window, library.search, "WASH")
    assert names(library) == ["style"]
    QTest.keyClick(library.search, Qt.Key.Key_Return)
    settle(window)
    assert_fused(fuse(window), flux, 1)


def test_a_new_file_is_noticed(flux, library, tmp_path, qtbot):
    shutil.copy(flux.loras[0], tmp_path / "arrived.safetensors")
    qtbot.waitUntil(lambda: "arrived" in names(library), timeout=1000 * PATIENCE)


def test_a_preview_that_is_huge_or_no_picture_is_not_decoded(themed, tmp_path):
    (drawing := tmp_path / "drawing.png").write_text("<svg width='9' height='9'/>")
    huge = picture(tmp_path / "huge.png", 6000, 6000, 1, QImage.Format.Format_Mono)
    assert read_thumbnail(huge).isNull() and read_thumbnail(drawing).isNull()


def test_a_pasted_prompt_fills_the_stack_and_names_the_rest(window, flux, library, monkeypatch):
    drop(window, flux.model)
    QApplication.clipboard().setText("a fox <lora:gone:-0.5>, <lora:style:0.8>")
    command(window, "Paste a prompt or workflow")
    assert "Not in the library: gone" in text_of(window.notices)
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(flux.loras[1]), ""))
    press(window, "Find gone…")
    assert not window.notices.isVisible()
    assert [entry.strength for entry in window.session.recipe.loras] == [-0.5, 0.8]
    assert_fused(fuse(window), flux, 0.8, -0.5)


def test_a_lora_that_a_mix_names_twice_applies_twice(window, flux, library):
    drop(window, flux.model)
    QApplication.clipboard().setText("<lora:style:0.5> <lora:detail:1> <lora:style:0.25>")
    command(window, "Paste a prompt or workflow")
    assert_fused(fuse(window), flux, 0.75, 1)


def test_a_dropped_workflow_brings_its_model_and_loras(window, flux, library, tmp_path):
    lora = {"model": ["1", 0], "lora_name": "style.safetensors", "strength_model": 0.6}
    graph = {
        "1": {"class_type": "UNETLoader", "inputs": {"unet_name": "flux.safetensors"}},
        "2": {"class_type": "LoraLoaderModelOnly", "inputs": lora},
        "3": {"class_type": "KSampler", "inputs": {"model": ["2", 0]}},
    }
    image = QImage(8, 8, QImage.Format.Format_RGB32)
    image.setText("prompt", json.dumps(graph))
    image.save(str(tmp_path / "made.png"))
    drop(window, tmp_path / "made.png")
    assert_fused(fuse(window), flux, 0.6)

    drop(window, tmp_path / "style.png")
    assert "holds no workflow" in text_of(window.notices) and window.session.recipe.loras


def test_a_mix_finds_a_file_that_the_library_has_not_listed_yet(window, flux, library, tmp_path):
    drop(window, flux.model)
    shutil.copy(flux.loras[0], tmp_path / "fresh.safetensors")
    QApplication.clipboard().setText("<lora:fresh:0.5>")
    command(window, "Paste a prompt or workflow")
    assert_fused(fuse(window), flux, 0.5)


def test_a_file_that_arrives_before_its_folder_is_watched_is_noticed(window, flux, tmp_path):
    click(window, window.library_switch)
    window.session.shelf.change_folders(add=[tmp_path])
    assert window.session.requests.wait(PATIENCE)
    shutil.copy(flux.loras[0], tmp_path / "between.safetensors")
    settle(window)
    assert "between" in names(window.library.panel)
