import numpy as np
import pytest
import torch
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QColor
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QInputDialog

from tensorweld.app.window.theme import colours
from tests.app.window.driving import (
    LEFT,
    choose,
    click,
    drag,
    drop,
    page,
    pick,
    press,
    text_of,
    type_into,
)
from tests.app.window.results import QKV, changed_keys, fuse
from tests.support.flux import exact_update


def shown_ratios(panel):
    """By key, read back from the cells that are drawn."""
    return {
        f"{grid.columns[across]}.{grid.rows[down]}.weight": share * panel.map.top
        for grid in panel.grids
        for (down, across), share in np.ndenumerate(grid.shares)
        if not np.isnan(share)
    }


def test_the_map_follows_a_slider_and_equals_the_fused_file(window, flux):
    drop(window, flux.model, *flux.loras)
    panel, slider = page(window, "impact"), window.stack.cards[flux.loras[0]].strength.slider
    before = panel.grids[0].grab().toImage()
    QTest.keyClick(slider, Qt.Key.Key_PageDown)
    shown = shown_ratios(panel)  # with no turn of the event loop, and so no background work
    assert panel.grids[0].grab().toImage() != before

    fused = fuse(window)
    assert shown.keys() == changed_keys(fused, flux)
    for key, ratio in shown.items():
        base = flux.weights[key]
        assert ratio == pytest.approx(float((fused[key] - base).norm() / base.norm()), rel=1e-4)

    choose(window, page(window, "impact").subject, "detail")
    assert {key[:6] for key, ratio in shown_ratios(panel).items() if ratio} == {"single"}


def test_dora_after_a_lora_is_settled_in_the_background(window, flux, save):
    module = f"diffusion_model.{QKV.removesuffix('.weight')}"
    dora = {k: 3 * v for k, v in flux.tensors[0].items() if k.startswith(module)}
    dora[f"{module}.dora_scale"] = 1.1 * flux.weights[QKV].norm(dim=1, keepdim=True)
    drop(window, flux.model, flux.loras[0], save("dora", dora))
    type_into(window, window.stack.cards[flux.loras[0]].strength.box, "9")
    panel = page(window, "impact")
    assert "approximate" not in text_of(panel)
    shown, base = shown_ratios(panel)[QKV], flux.weights[QKV]
    assert shown == pytest.approx(float((fuse(window)[QKV] - base).norm() / base.norm()), rel=1e-4)


def test_a_cell_selects_its_tensor_and_the_view_zooms_to_single_values(window, flux):
    drop(window, flux.model, flux.loras[0])
    grid = page(window, "impact").grids[0]
    cell = grid.rows.index("img_attn.qkv"), 0
    QTest.mouseClick(grid, LEFT, pos=grid.area_of(cell).center().toPoint())
    assert window.key_tree.view.selected_nodes[0].path == QKV and grid.marked == [cell]

    choose(window, window.output_bar.dtype, "bf16")
    panel = page(window, "tensor")
    update = exact_update(QKV, [(flux.tensors[0], 1)]).numpy()
    press(window, "Update")
    np.testing.assert_allclose(panel.picture.values, update, atol=1e-7)
    assert f"{update.max():.4g}" in text_of(panel)
    for _ in range(6):
        QTest.keyClick(panel.picture, Qt.Key.Key_Plus)
    drag(window, panel.picture, panel.picture.rect().center(), QPoint(1, 1))
    press(window, "After")
    _, rows, columns = panel.picture.part
    assert len(rows) == len(columns) == 6 and rows.start > 94
    after = panel.picture.values
    np.testing.assert_array_equal(after, fuse(window)[QKV].float().numpy()[rows][:, columns])


def test_values_that_are_not_finite_or_in_range_are_counted(window, save):
    values = torch.ones(64, 64)
    values[0, :4] = torch.tensor([torch.nan, torch.nan, torch.inf, 70000])
    drop(window, save("odd", {"layer.weight": values}))
    choose(window, window.output_bar.dtype, "fp16")
    view = window.key_tree.view
    view.setCurrentIndex(view.keys.find("layer.weight"))
    said = text_of(page(window, "tensor"))
    assert "2 values NaN, 1 value infinite, 1 value beyond the range of fp16" in said


def test_overlap_finds_a_lora_that_cancels_and_the_rank_in_use(window, flux, save):
    opposite = {k: -v if "lora_B" in k else v for k, v in flux.tensors[0].items()}
    thin = {k: v.clone() for k, v in flux.tensors[1].items()}
    for factor in (v for k, v in thin.items() if "lora_A" in k):
        factor[1] = factor[0]
    drop(window, flux.model, flux.loras[0], save("undo", opposite), save("thin", thin))
    panel = page(window, "overlap")
    assert "style and undo partly cancel (-1.00)" in text_of(panel)
    assert "thin uses rank 1 of 2" in text_of(panel)
    np.testing.assert_allclose(panel.grid.shares[0], -1, atol=1e-5)
    type_into(window, window.stack.cards[flux.loras[0]].strength.box, "-1")
    assert "pull the same way (+1.00)" in text_of(panel)


def test_drawn_blocks_and_a_layer_type_reach_the_output(window, flux):
    drop(window, flux.model, flux.loras[1], flux.loras[0])
    click(window, window.stack.cards[flux.loras[1]].switch)
    click(window, window.stack.cards[flux.loras[0]].blocks)
    panel = window.tabs.blocks.panel
    press(window, "All off")
    drag(window, panel.equaliser, panel.equaliser.point_of(1, 0.97), panel.equaliser.point_of(2, 1))
    type_into(window, panel.boxes["modulation"], "0")

    kept = ("double_blocks.1.", "single_blocks.0.")
    expected = {k for k, s in flux.shapes.items() if k.startswith(kept) and len(s) == 2}
    assert changed_keys(fuse(window), flux) == {key for key in expected if "mod" not in key}


def test_a_pasted_list_is_checked_and_kept_as_a_preset(window, flux, monkeypatch):
    drop(window, flux.model, flux.loras[0])
    panel = page(window, "blocks")
    type_into(window, panel.text, "1,0,0")
    assert "has 3 block weights" in text_of(panel) and "4, 5 or 8" in text_of(panel)
    type_into(window, panel.text, "0.5,0,0,0")
    assert list(panel.equaliser.curve.values()) == [0.5, 0, 0, 0]
    monkeypatch.setattr(QInputDialog, "getText", lambda *_: ("Mine", True))
    pick(window, panel.presets.menu(), "Save as")
    press(window, "Reset")
    assert not window.session.recipe.loras[0].block_weights and not panel.text.text()
    pick(window, panel.presets.menu(), "Mine")

    fused = fuse(window)
    assert {key[:15] for key in changed_keys(fused, flux)} == {"double_blocks.0"}
    update = exact_update(QKV, [(flux.tensors[0], 0.5)])
    torch.testing.assert_close(fused[QKV], (flux.weights[QKV] + update).float())


def test_a_value_beyond_the_types_range_is_marked(window, save):
    weight = torch.linspace(-1, 1, 16).reshape(4, 4)
    weight[1, 2] = 1e5
    drop(window, save("wide", {"layer.weight": weight}))
    choose(window, window.output_bar.dtype, "fp16")
    window.session.select(window.session.preview.slices.around_sources(["layer.weight"], None))
    picture = page(window, "tensor").picture
    image = picture.grab().toImage()
    marked = [
        (i, j)
        for i, j in np.ndindex(4, 4)
        if image.pixelColor(j * image.width() // 4 + 4, i * image.height() // 4 + 4)
        == QColor(colours().fault)
    ]
    assert marked == [(1, 2)]
