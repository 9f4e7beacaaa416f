import csv
import json
from xml.etree import ElementTree

import pytest
import torch
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QImage
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QFileDialog
from safetensors.torch import load_file

from tests.app.window.driving import (
    LEFT,
    choose,
    click,
    drop,
    page,
    pick,
    press,
    settle,
    text_of,
    type_into,
)
from tests.support.measures import assert_same_tensors

QKV = "double_blocks.1.img_attn.qkv.weight"
PROGRAM = "qkv -> q, k, v, axis=0\nw^T -> t\njunk -> _\n"


@pytest.fixture
def window(window):
    window.mapping = page(window, "mapping")
    return window


@pytest.fixture
def small(window, save, tmp_path):
    tensors = {"qkv": torch.randn(12, 4), "w": torch.randn(2, 6), "junk": torch.ones(1)}
    tensors["=SUM(A1)<b>"] = torch.ones(2)
    program = tmp_path / "split.aoa"
    program.write_bytes(b"\xef\xbb\xbf" + PROGRAM.replace("\n", "\r\n").encode())
    drop(window, save("small", tensors), program)
    return tensors


def start_from(window, ending):
    pick(window, window.mapping.start_from.menu(), ending)


def convert(window):
    press(window, "Convert")
    return window.session.job.outcome.output


def figure_of(window, key):
    slices = window.session.preview.slices
    return window.mapping.diagram.figure(slices.first_cluster(slices.around_sources([key], None)))


def test_a_dropped_program_is_drawn_listed_and_run(window, small):
    assert window.mapping.editor.toPlainText() == PROGRAM
    source, *parts = figure_of(window, "qkv").blocks
    assert source.rect.height == pytest.approx(3 * source.rect.width)
    assert [part.rect.height for part in parts] == pytest.approx([source.rect.width] * 3)
    assert [r.text for r in figure_of(window, "qkv").ribbons] == [
        "[0:4, :]",
        "[4:8, :]",
        "[8:12, :]",
    ]
    assert figure_of(window, "w").ribbons[0].text == "transpose"
    fates = window.mapping.fates.rows
    listed = [tuple(fates.cells(n)) for n in range(fates.count)]
    assert listed == [("Dropped", "junk"), ("Passed through", "=SUM(A1)<b>")]

    written = load_file(convert(window))
    assert torch.equal(written["k"], small["qkv"][4:8]) and torch.equal(written["t"], small["w"].T)
    assert "Dropped 1 tensor\njunk" in text_of(window.job_panel)


def test_views_follow_each_other(window, small):
    panel, tree, session = window.mapping, window.key_tree.view, window.session

    def marked_lines():
        marks = panel.editor.extraSelections()
        return {each.cursor.selectedText().strip() for each in marks}

    QTest.mouseClick(tree.viewport(), LEFT, pos=tree.visualRect(tree.keys.find("qkv")).center())
    assert session.selection.outputs == {"q", "k", "v"}
    assert marked_lines() == {"qkv -> q, k, v, axis=0"}

    ribbon = figure_of(window, "qkv").ribbons[1]
    top = panel.diagram._tops[session.preview.slices.first_cluster(session.selection)]
    y = top - panel.diagram.verticalScrollBar().value() + ribbon.end.middle
    point = QPoint(round(ribbon.right) - 3, round(y))
    QTest.mouseMove(panel.diagram.viewport(), point)
    assert session.hover.outputs == {"k"}
    QTest.mouseClick(panel.diagram.viewport(), LEFT, pos=point)
    shaded = [
        panel.table.rows.cells(n) for n in range(panel.table.rows.count) if panel.table.shade(n)
    ]
    assert shaded == [["qkv[4:8, :]", "k", ""]]

    panel.editor.setFocus()
    QTest.keyClick(panel.editor, Qt.Key.Key_Down)
    assert session.selection.outputs == {"t"}
    assert tree.currentIndex().data() == "w"


def test_errors_are_marked_as_you_type_and_keys_complete(window, flux):
    drop(window, flux.model)
    editor = window.mapping.editor
    type_into(window, editor, "img_inn.weight -> x")
    (mark,) = editor.extraSelections()
    assert mark.cursor.selectedText() == "img_inn.weight"
    assert "img_in.weight" in text_of(window.mapping.problems)
    assert window.mapping.diagram.is_stale and not window.output_bar.start.isEnabled()

    type_into(window, editor, "double_blocks.$N.img_at")
    QTest.keyClick(editor.completer.popup(), Qt.Key.Key_Return)
    assert editor.toPlainText() == "double_blocks.$N.img_attn."


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_the_familys_program_equals_the_layout_choice_and_goes_back(window, flux, save, prefix):
    drop(window, save("prefixed", {prefix + key: value for key, value in flux.weights.items()}))
    choose(window, window.output_bar.layout_choice, "diffusers")
    by_layout = load_file(convert(window))
    start_from(window, "→ diffusers")
    by_program = convert(window)
    assert_same_tensors(load_file(by_program), by_layout)
    assert torch.equal(
        by_layout["transformer_blocks.1.attn.to_k.weight"], flux.weights[QKV][64:128]
    )

    drop(window, by_program)
    start_from(window, "→ native")
    assert_same_tensors(load_file(convert(window)), flux.weights)


def test_reverse_takes_its_sizes_from_the_model_to_imitate(window, save, monkeypatch):
    parts = {"a": torch.randn(1, 3), "b": torch.randn(4, 3)}
    like = save("like", parts)
    drop(window, save("joined", {"ab": torch.cat(list(parts.values()))}))
    type_into(window, window.mapping.editor, "a, b -> ab, axis=0")
    click(window, window.mapping.reverse)
    assert not window.output_bar.start.isEnabled()
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(like), ""))
    click(window, window.mapping.like)
    assert_same_tensors(load_file(convert(window)), parts)


def test_a_patch_is_drawn_on_its_rows_and_follows_them(window, flux, save):
    layer = "transformer.transformer_blocks.1.attn.to_k"
    lora = {
        f"{layer}.lora_A.weight": torch.ones(2, 64),
        f"{layer}.lora_B.weight": torch.ones(64, 2),
    }
    drop(window, flux.model, save("k-only", lora))
    choose(window, window.output_bar.layout_choice, "diffusers")
    source, q, k, v = figure_of(window, QKV).blocks
    (overlay,) = source.overlays
    assert overlay.rect.middle == pytest.approx(source.rect.middle)
    assert overlay.rect.height == pytest.approx(source.rect.height / 3)
    assert (q.overlays, [each.rect for each in k.overlays], v.overlays) == ([], [k.rect], [])


def test_exports(window, small, tmp_path):
    paths = {suffix: tmp_path / f"out{suffix}" for suffix in (".csv", ".json", ".svg", ".png")}
    for suffix, path in paths.items():
        window.mapping.export(path, suffix)
    model = window.session.recipe.model
    settle(window)
    window.mapping.export(model, ".csv")
    settle(window)

    rows = {
        row["destination"]: row for row in csv.DictReader(paths[".csv"].read_text().splitlines())
    }
    assert rows["k"]["source_slice"] == "[4:8, :]" and rows[""]["operations"] == "dropped"
    assert rows["'=SUM(A1)<b>"]["source"] == "'=SUM(A1)<b>"
    table = json.loads(paths[".json"].read_text())
    slices = {each["destination"]: each for each in table["slices"]}
    assert slices["v"]["source_slice"] == [[8, 12], [0, 4]] and table["dropped"] == ["junk"]
    assert "=SUM(A1)<b>" in "".join(ElementTree.parse(paths[".svg"]).getroot().itertext())
    image = QImage(str(paths[".png"]))
    assert len({image.pixel(x, 76) for x in range(image.width())}) > 3
    assert_same_tensors(load_file(model), small)
    assert "would destroy the input" in text_of(window.notices)
