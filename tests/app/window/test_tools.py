import pytest
import torch
from PySide6.QtCore import QPointF
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QFileDialog, QMessageBox
from safetensors.torch import load_file

from tensorweld.app.window.widgets import tool_dialog
from tensorweld.core.plan.recipe import LoraEntry
from tensorweld.core.plan.tool_jobs import Combine
from tensorweld.core.recipes import save_recipe
from tests.app.window.driving import (
    LEFT,
    click,
    command,
    drop,
    fill_in,
    press,
    run_tool,
    settle,
    text_of,
    type_into,
)
from tests.app.window.results import QKV, fuse
from tests.support.flux import exact_update


def tuned_weights(flux, *strengths):
    stack = list(zip(flux.tensors, strengths, strict=False))
    return {key: (base + exact_update(key, stack)).float() for key, base in flux.weights.items()}


def fused_with(window, flux, lora):
    command(window, "New")
    drop(window, flux.model, lora)
    return fuse(window)


def assert_same_change(fused, expected):
    torch.testing.assert_close(fused, expected, atol=2e-5, rtol=0)


def test_extract_from_an_empty_window(window, flux, save):
    tuned = tuned_weights(flux, 1)
    job = run_tool(window, "Extract a LoRA", base=flux.model, tuned=save("tuned", tuned), rank=4)
    assert window.job_panel.figures["Captured"].text() == "100%"
    assert f"Wrote {job.output}" in text_of(window.output_bar)
    assert_same_change(fused_with(window, flux, job.output), tuned)


def test_export_stack_as_lora(window, flux):
    drop(window, flux.model, *flux.loras)
    type_into(window, window.stack.cards[flux.loras[1]].strength.box, "-2")
    job = run_tool(window, "Export stack as LoRA")
    assert_same_change(fused_with(window, flux, job.output), tuned_weights(flux, 1, -2))


def test_resize_shows_the_curve_first_and_takes_a_rank_from_it(window, flux):
    drop(window, flux.loras[0])
    dialog = fill_in(window, "Resize a LoRA")
    plot, point = dialog.curve.plot, dialog.curve.points[1]
    assert not dialog.start.isEnabled() and not window.session.queue.jobs
    place = plot.getViewBox().mapViewToScene(QPointF(point.size, 0.5))
    QTest.mouseClick(plot.viewport(), LEFT, pos=plot.mapFromScene(place))
    settle(window)
    click(window, dialog.start)

    small = load_file(window.session.job.output)
    assert {value.shape[0] for key, value in small.items() if "lora_A" in key} == {2}
    fused, wanted = fused_with(window, flux, window.session.job.output), tuned_weights(flux, 1)
    lost, whole = (sum((a[k] - wanted[k]).square().sum() for k in a) for a in (fused, flux.weights))
    assert point.error == pytest.approx(float(lost / whole) ** 0.5, rel=0.01)


def test_convert_renames_for_kohya(window, flux):
    drop(window, flux.model, flux.loras[0])
    job = run_tool(window, "Convert a LoRA", to="kohya")
    assert all(key.startswith("lora_unet_") for key in load_file(job.output))
    assert_same_change(fused_with(window, flux, job.output), tuned_weights(flux, 1))


def test_a_tools_recipe_is_offered_to_the_queue(window, flux, tmp_path):
    job = Combine(loras=(LoraEntry(flux.loras[0], 2),), output=tmp_path / "twice.safetensors")
    save_recipe(job, tmp_path / "job.toml")
    drop(window, tmp_path / "job.toml")
    assert "twice.safetensors" in text_of(window.notices) and not job.output.exists()
    press(window, "Queue it")
    assert_same_change(fused_with(window, flux, job.output), tuned_weights(flux, 2))


def test_a_comparison_is_shown_on_the_map(window, flux, save):
    other = flux.weights | {QKV: 1.25 * flux.weights[QKV], "extra": torch.ones(1)}
    run_tool(window, "Compare models", first=flux.model, second=save("other", other))
    panel = window.tabs.impact.panel
    assert panel.isVisible() and f"1 of {len(flux.weights)} tensors differ" in text_of(panel)
    differing = {key: r for key, r in zip(panel.map.keys, panel.map.ratios, strict=True) if r}
    assert differing == {QKV: pytest.approx(0.25)}
    command(window, "Jobs")
    assert "Only other.safetensors has 1 tensor" in text_of(window.job_panel)


def test_an_earlier_output_is_replaced_only_after_a_yes(window, flux, monkeypatch):
    drop(window, flux.model, flux.loras[0])
    dialog = fill_in(window, "Convert a LoRA", output=flux.loras[0].name)
    assert "destroy the input" in text_of(dialog) and not dialog.start.isEnabled()
    type_into(window, dialog.inputs["output"].edit, flux.loras[1].name)
    before, answers = flux.loras[1].read_bytes(), QMessageBox.StandardButton
    for answer in (answers.No, answers.Yes):
        assert flux.loras[1].read_bytes() == before
        monkeypatch.setattr(QMessageBox, "question", lambda *_, answer=answer: answer)
        press(window, "Replace…", dialog)
    assert_same_change(fused_with(window, flux, flux.loras[1]), tuned_weights(flux, 1))


def test_a_form_takes_a_folder_and_is_saved_as_a_recipe(window, flux, save, tmp_path, monkeypatch):
    (tmp_path / "tuned").mkdir()
    save("tuned/model", tuned := tuned_weights(flux, 1))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path / "tuned"))
    monkeypatch.setattr(tool_dialog, "ask_where_to_save", lambda *_: tmp_path / "job.toml")
    dialog = fill_in(window, "Extract a LoRA", base=flux.model, rank=4)
    click(window, dialog.inputs["tuned"].folder)
    click(window, dialog.save)
    dialog.reject()
    drop(window, tmp_path / "job.toml")
    press(window, "Queue it")
    assert_same_change(fused_with(window, flux, window.session.job.output), tuned)


def test_convert_takes_a_family_and_leaves_layers_out_when_told(window, flux, save):
    stray = {f"diffusion_model.nowhere.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    lora = save("stray", flux.tensors[0] | stray)
    assert run_tool(window, "Convert a LoRA", lora=flux.loras[0], family="flux1").has_succeeded
    assert window.session.job.recipe.family == "flux1"
    dialog = fill_in(window, "Convert a LoRA", lora=lora, model=flux.model)
    assert not dialog.start.isEnabled()
    dialog.inputs["skip_unmatched"].click()
    settle(window)
    click(window, dialog.start)
    assert_same_change(fused_with(window, flux, window.session.job.output), tuned_weights(flux, 1))
