"""What the window shows is what a job would use, whatever changed it."""

import pytest
import torch
from PySide6.QtCore import Qt
from PySide6.QtGui import QImage
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QLabel, QWidget

from tensorweld.app.window.state.summary import job_table
from tensorweld.core.plan.model_edits import Merge, MergeEntry
from tests.app.window.driving import (
    PATIENCE,
    choose,
    click,
    command,
    drop,
    fill_in,
    page,
    press,
    run_tool,
    settle,
    text_of,
    type_into,
)
from tests.app.window.results import QKV, fuse


def test_the_output_box_gives_way_to_other_edits(window, flux, save):
    drop(window, flux.model, flux.loras[0])
    box = window.output_bar.path
    suggested = box.text()
    type_into(window, box, taken := save("taken", {}).name)
    assert box.text() == taken
    press(window, "Use a new name")
    assert box.text() == suggested == str(window.session.recipe.output)
    type_into(window, box, "mine.safetensors")
    command(window, "Undo")
    assert box.text() == str(window.session.recipe.output) == suggested


@pytest.mark.parametrize("way", ["reset", "reset a faulty list", "undo", "remove"])
def test_typed_block_weights_give_way_to_other_edits(window, flux, way):
    drop(window, flux.model, *flux.loras)
    panel = page(window, "blocks")
    type_into(window, panel.text, typed := "?" if "faulty" in way else "0.5, 0,0,0")
    assert panel.text.text() == typed
    if way == "undo":
        command(window, "Undo")
    elif way == "remove":
        window.session.remove_lora(flux.loras[0])
    else:
        press(window, "Reset")
    assert not window.session.recipe.loras[0].block_weights
    assert not panel.text.text() and not panel.problems.messages


def test_a_merges_typed_block_weights_give_way_to_undo(window, flux, save, clock):
    drop(window, flux.model)
    window.session.edit(merge=Merge(models=(MergeEntry(save("other", flux.weights)),)))
    clock.seconds += 5
    box = page(window, "merge").rows[0].blocks
    type_into(window, box, "mlp=0.50")
    assert box.text() == "mlp=0.50"
    command(window, "Undo")
    assert not window.session.recipe.merge.models[0].blocks and not box.text()


def test_a_job_that_cannot_run_has_no_result_to_show(window, flux):
    drop(window, flux.model, flux.loras[0])
    choose(window, window.output_bar.dtype, "fp8")
    window.session.select(window.session.preview.slices.around_sources([QKV], None))
    panel = page(window, "tensor")
    press(window, "After")
    after = torch.tensor(panel.picture.values)

    type_into(window, window.output_bar.path, "wrong.gguf")
    assert torch.equal(torch.tensor(panel.picture.values), flux.weights[QKV])
    assert [each.text() for each in panel.switches.buttons() if each.isEnabled()] == ["Before"]
    assert panel.switches.checkedButton().text() == "Before" and "cannot run" in text_of(panel)

    type_into(window, window.output_bar.path, "right.safetensors")
    assert torch.equal(torch.tensor(panel.picture.values), after)
    assert torch.equal(fuse(window)[QKV].float(), after)

    window.session.edit_program(text="a -> ->")
    assert "Select a tensor" not in text_of(page(window, "tensor"))


def test_the_overall_change_ignores_loras_that_are_not_counted(window, flux):
    drop(window, flux.model, flux.loras[1])
    panel = page(window, "impact")
    alone = panel.map.text
    drop(window, flux.loras[0])
    assert panel.map.text != alone
    choose(window, panel.subject, "detail")
    assert panel.map.text == alone
    choose(window, panel.subject, "Whole stack")
    click(window, window.stack.cards[flux.loras[0]].switch)
    assert panel.map.text == alone


def test_a_lora_that_cannot_be_measured_spoils_only_the_maps_it_is_in(window, flux, save):
    drop(window, flux.model, *flux.loras)
    impact, overlap = page(window, "impact"), page(window, "overlap")
    without = impact.map.text, overlap.map.text, overlap.map.pairs
    drop(window, faulty := save("faulty", {k: v / 0 for k, v in flux.tensors[0].items()}))
    assert "holds NaN" in overlap.map.text and "holds NaN" in page(window, "impact").map.text
    click(window, window.stack.cards[faulty].switch)
    page(window, "overlap")
    assert (impact.map.text, overlap.map.text, overlap.map.pairs) == without


def test_a_lora_at_no_strength_is_not_called_unrelated(window, flux, save):
    drop(window, flux.model, flux.loras[0], twin := save("twin", flux.tensors[0]))
    type_into(window, window.stack.cards[twin].strength.box, "0")
    shown = page(window, "overlap").map
    assert "unrelated" not in shown.text and not shown.pairs


@pytest.fixture
def dora(flux, save):
    """On q, k and v apart, which are one tensor in the model."""
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for part, rows in zip("qkv", flux.weights[QKV].chunk(3), strict=True):
        module = f"transformer.transformer_blocks.0.attn.to_{part}"
        tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(2, 64, generator=generator)
        tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(64, 2, generator=generator)
        tensors[f"{module}.lora_magnitude_vector"] = 1.1 * rows.norm(dim=1)
    return save("dora", tensors)


def test_the_map_settles_though_a_superseded_request_did_the_work(window, flux, dora):
    drop(window, flux.model, flux.loras[0], dora)
    panel, session = page(window, "impact"), window.session
    session.edit_lora(flux.loras[0], strength=9.0)
    assert panel.map.is_approximate
    session.analysis.survey.measure_exactly(session.recipe.loras)
    settle(window)
    assert not panel.map.is_approximate


def test_the_map_of_one_lora_settles(window, flux, dora):
    drop(window, flux.model, flux.loras[0], dora)
    panel = page(window, "impact")
    choose(window, panel.subject, "dora")
    assert not panel.map.is_approximate
    shown, base = panel.map.ratios[panel.map.keys.index(QKV)], flux.weights[QKV]
    click(window, window.stack.cards[flux.loras[0]].switch)
    assert shown == pytest.approx(float((fuse(window)[QKV] - base).norm() / base.norm()), rel=1e-4)


def test_a_merge_is_measured_again_once_its_model_has_changed(window, flux, save):
    drop(window, flux.model)
    other = save("other", {key: 2 * value for key, value in flux.weights.items()})
    window.session.edit(merge=Merge(models=(MergeEntry(other, 0.5),)), dtype="fp8")
    panel = page(window, "impact")
    assert panel.map.ratios[0] == pytest.approx(0.5)
    save("other", {key: 1.1 * value for key, value in flux.weights.items()}, {"version": "2"})
    type_into(window, window.output_bar.path, "merged.safetensors")
    assert panel.map.ratios[0] == pytest.approx(0.05, rel=1e-4)
    predicted = window.session.forecasts.by_dtype["fp8"].noise
    fuse(window)
    assert predicted == pytest.approx(window.session.job.outcome.fidelity.noise, rel=0.05)


@pytest.fixture
def come_back(window, qtbot):
    """Visit another window, and return."""
    qtbot.addWidget(other := QWidget())

    def visit():
        for each in (other, window):
            with qtbot.waitActive(each, timeout=1000 * PATIENCE):
                each.show()
                each.activateWindow()
            settle(window)

    return visit


def test_files_that_changed_meanwhile_are_noticed_on_coming_back(window, flux, save, come_back):
    drop(window, flux.model, flux.loras[0])
    panel, base = page(window, "impact"), flux.weights[QKV]
    for version in (2, 3):  # the second time, the same recipe has just been fused
        save(
            "style", {k: version * v for k, v in flux.tensors[0].items()}, {"v": "v" * 9 * version}
        )
        come_back()
        if window.output_bar.status.replaces:
            press(window, "Use a new name")
        shown = page(window, "impact").map.ratios[panel.map.keys.index(QKV)]
        assert shown == pytest.approx(float((fuse(window)[QKV] - base).norm() / base.norm()), 1e-4)

    window.session.job.output.unlink()
    come_back()
    assert window.output_bar.status.can_start and "Wrote" not in text_of(window.output_bar)
    flux.model.unlink()
    come_back()
    assert not window.output_bar.status.can_start


def test_coming_back_to_the_same_files_disturbs_nothing(window, flux, save, come_back):
    drop(window, flux.model, *flux.loras)
    click(window, window.stack.cards[flux.loras[1]].switch)
    flux.loras[1].unlink()
    fuse(window)
    preview = window.session.preview
    come_back()
    assert window.session.preview is preview and "Wrote" in text_of(window.output_bar)


def test_a_comparison_shows_nan_and_tensors_without_a_partner(window, flux, save):
    drop(window, flux.model)
    spoilt = flux.weights | {QKV: flux.weights[QKV] * torch.nan, "extra": torch.ones(1)}
    job = run_tool(window, "Compare models", second=save("spoilt", spoilt))
    panel = page(window, "impact")
    assert panel.map.ratios[panel.map.keys.index(QKV)] >= panel.map.top
    assert "1 with NaN or infinity" in panel.map.text and "1 not compared" in panel.map.text
    assert "0% overall" not in panel.map.text
    command(window, "Jobs")
    assert "NaN or infinity" in text_of(window.job_panel)
    assert job_table(job)[1][0][:2] == (QKV, "NaN or ∞")

    drop(window, flux.loras[0])
    assert page(window, "impact").subject.currentText() == "Whole stack"


def test_a_replaced_preview_is_read_again(window, flux, tmp_path):
    click(window, window.library_switch)
    view, image = window.library.panel.view, QImage(8, 8, QImage.Format.Format_RGB32)
    for side, colour in ((8, "#ff0000"), (80, "#0000ff")):
        image.fill(colour)
        image.scaled(side, side).save(str(path := tmp_path / "style.png"))
        drop(window, tmp_path, onto=window.library)
        assert view.thumbnails.images[path].pixelColor(9, 9).name() == colour


def test_names_and_cells_keep_their_room_in_a_narrow_window(window, flux, save):
    drop(window, flux.model, flux.loras[0], save("a long name " * 5, flux.tensors[1]))
    click(window, window.library_switch)
    grid, tree = page(window, "overlap").grid, window.key_tree.view
    for width in (1040, 960, 1):
        window.resize(width, 720)
        settle(window)
        assert tree.columnWidth(0) >= 200 and not tree.horizontalScrollBar().maximum()
        assert grid.area_of((0, 0)).width() > 5
    window.resize(1600, 720)
    settle(window)
    assert not tree.header().hiddenSectionCount()


def test_a_form_grows_to_hold_what_it_says(window, flux):
    drop(window, flux.model, flux.loras[0])
    dialog = fill_in(window, "Sweep a strength", strengths="1 2 3 4 5 6 7")
    labels = [each for each in dialog.status.findChildren(QLabel) if each.isVisible()]
    assert len(labels) > 6
    assert all(each.height() >= each.fontMetrics().height() for each in labels)
    dialog.reject()


def test_the_tensor_view_follows_its_tensor_through_the_mapping(window, flux, clock):
    drop(window, flux.model)
    session = window.session
    session.select(session.preview.slices.around_sources([QKV], None))
    session.edit_program(text=f"{QKV} -> moved\nimg_in.weight -> {QKV}\n")
    panel = page(window, "tensor")
    assert torch.equal(torch.tensor(panel.picture.values), flux.weights[QKV])
    clock.seconds += 5
    session.edit_program(text=f"{QKV} -> _\n")
    assert "not in the output" in text_of(page(window, "tensor"))
    command(window, "Undo")
    assert panel.picture.isVisible() and panel.picture.view.key == "moved"


def test_the_tab_key_reaches_the_map_from_its_heading(window, flux):
    drop(window, flux.model, flux.loras[0])
    panel = page(window, "impact")
    panel.subject.setFocus()
    QTest.keyClick(panel.subject, Qt.Key.Key_Tab)
    assert panel.grids[0].hasFocus()
