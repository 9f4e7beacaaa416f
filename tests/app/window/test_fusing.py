import subprocess
import sys

import pytest
import torch
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication
from safetensors.torch import load_file

from tensorweld.core.engine import executor
from tensorweld.core.plan.casting import DTYPES
from tests.app.window.driving import (
    LEFT,
    PLAIN,
    choose,
    click,
    drop,
    page,
    press,
    settle,
    text_of,
    type_into,
)
from tests.app.window.results import QKV, assert_fused, fuse
from tests.support.flux import exact_update
from tests.support.measures import assert_accurate, kept_and_noise, same_bits


def test_dropped_files_fuse_into_the_named_output(window, flux, tmp_path):
    event = drop(window, flux.loras[0], flux.model, flux.loras[1])
    assert event.isAccepted() and event.dropAction() == Qt.DropAction.CopyAction
    for path, strength in zip(flux.loras, ("0.8", "-0.35"), strict=True):
        type_into(window, window.stack.cards[path].strength.box, strength)
    output = tmp_path / "my mix.safetensors"
    type_into(window, window.output_bar.path, output)

    click(window, window.output_bar.start)

    assert_fused(load_file(output), flux, 0.8, -0.35)
    assert f"Wrote {output}" in text_of(window.output_bar)
    assert "style at 0.80 changed 26 tensors" in text_of(window.job_panel)
    assert "detail at -0.35 changed 6 tensors" in text_of(window.job_panel)
    assert window.job_panel.table.rows.count == 26
    assert window.job_panel.plot.speed.lines["speed"].getData()[1][-1] > 0


@pytest.mark.parametrize("typed", ["3", "-5", "0.125", "0.0039", "0,75"])
def test_typed_strength_survives_focus_scrolling_and_a_click(window, flux, typed):
    drop(window, flux.model, flux.loras[0])
    strength = window.stack.cards[flux.loras[0]].strength
    value = float(typed.replace(",", "."))
    type_into(window, strength.box, typed)
    for control in (strength.slider, strength.box):
        control.setFocus()
        turn = QPointF(5, 5), QPointF(), QPoint(), QPoint(0, -120), Qt.MouseButton.NoButton, PLAIN
        QApplication.sendEvent(control, QWheelEvent(*turn, Qt.ScrollPhase.NoScrollPhase, False))
    knob = QPoint(round(strength.slider._x(strength.slider.value())), 12)
    QTest.mouseClick(strength.slider, LEFT, pos=knob)
    window.key_tree.filter.setFocus()

    assert window.session.recipe.loras[0].strength == float(strength.box.text()) == value
    assert_fused(fuse(window), flux, value)


def test_slider_switch_and_remove(window, flux):
    drop(window, flux.model, *flux.loras)
    first, second = window.stack.cards.values()
    QTest.mouseClick(first.strength.slider, LEFT, pos=QPoint(0, 12))
    QTest.keyClick(first.strength.slider, Qt.Key.Key_Right)
    assert first.strength.box.text() == "-1.95"
    type_into(window, second.strength.box, "nan")
    assert window.session.recipe.loras[1].strength == 1
    click(window, second.switch)
    assert_fused(fuse(window), flux, -1.95)

    click(window, first.remove)
    assert list(window.stack.cards) == [flux.loras[1]]
    assert not window.output_bar.start.isEnabled()


@pytest.mark.parametrize(
    "part", ["tabs.mapping.panel.editor", "output_bar.path", "key_tree.view", "stack"]
)
def test_files_drop_anywhere(window, flux, part):
    drop(window, flux.model)
    page(window, "mapping")
    target = window
    for name in part.split("."):
        target = getattr(target, name)
    drop(window, flux.loras[0], onto=target)
    drop(window, flux.loras[0], onto=target)
    assert [entry.path for entry in window.session.recipe.loras] == [flux.loras[0]]
    assert "already in the stack" in text_of(window.notices)


def test_a_second_job_gets_a_new_name_and_replacing_is_explicit(window, flux):
    drop(window, flux.model, flux.loras[0])
    fuse(window)
    first = window.session.job.outcome.output
    type_into(window, window.stack.cards[flux.loras[0]].strength.box, "2")
    assert_fused(fuse(window), flux, 2)
    assert_fused(load_file(first), flux, 1)

    type_into(window, window.output_bar.path, first.name)
    press(window, "Replace")
    assert_fused(load_file(first), flux, 2)
    type_into(window, window.output_bar.path, flux.model)
    assert "would destroy the input" in text_of(window.output_bar)
    assert not window.output_bar.start.isEnabled()


def test_a_failed_job_never_says_done(window, flux, save):
    broken = {key: value.clone() for key, value in flux.tensors[0].items()}
    next(iter(broken.values()))[0, 0] = torch.nan
    drop(window, flux.model, save("broken", broken))
    click(window, window.output_bar.start)

    assert window.output_bar.status.message.tone == "error"
    assert "NaN" in text_of(window.job_panel) and "Wrote" not in text_of(window)
    assert not window.session.job.recipe.output.exists()


def test_a_crash_in_the_core_ends_in_an_error(window, flux, monkeypatch):
    drop(window, flux.model, flux.loras[0])
    monkeypatch.setattr(executor, "execute", lambda *_, **__: 1 / 0)
    click(window, window.output_bar.start)
    assert "ZeroDivisionError" in text_of(window.output_bar)
    assert window.output_bar.start.isEnabled()


def test_cancel_writes_nothing(window, flux, tmp_path, gate):
    drop(window, flux.model, flux.loras[0])
    before = set(tmp_path.iterdir())
    QTest.keyClick(window, Qt.Key.Key_Return, Qt.KeyboardModifier.ControlModifier)
    assert window.output_bar.progress.isVisible()
    QTest.mouseClick(window.output_bar.cancel, LEFT)
    gate.set()
    settle(window)

    assert "Cancelled" in text_of(window.output_bar)
    assert set(tmp_path.iterdir()) == before


def test_keep_wide_from_the_tree(window, flux):
    drop(window, flux.model, flux.loras[0])
    bar, view = window.output_bar, window.key_tree.view
    assert [bar.dtype.itemText(n) for n in range(bar.dtype.count())] == list(DTYPES)
    choose(window, bar.dtype, "fp8")
    view.setCurrentIndex(view.keys.find(QKV))
    click(window, window.key_tree.keep_wide)
    assert view.currentIndex().siblingAtColumn(2).data() == "fp32, kept wide"

    fused = fuse(window)
    assert fused[QKV].dtype == torch.float32
    assert fused[QKV.replace(".0.", ".1.")].dtype == torch.float8_e4m3fn
    click(window, window.key_tree.keep_wide)
    assert window.session.recipe.keep_wide == ()


def test_prediction_matches_the_fused_file(window, flux):
    drop(window, flux.model, flux.loras[0])
    choose(window, window.output_bar.dtype, "fp8")
    assert "predicted" in text_of(window.output_bar)
    window.output_bar.dtype.opening.emit()
    settle(window)
    forecasts = window.session.forecasts.by_dtype
    assert list(forecasts.keys() ^ set(DTYPES)) == []
    assert forecasts["bf16"].noise < forecasts["fp8"].noise

    update = exact_update(QKV, [(flux.tensors[0], 1)])
    _, noise = kept_and_noise(fuse(window)[QKV], flux.weights[QKV], update)
    assert forecasts["fp8"].noise == pytest.approx(noise, rel=0.3)


def test_a_gguf_type_renames_the_output_and_opens_again(window, flux):
    import gguf

    drop(window, flux.model, flux.loras[0])
    choose(window, window.output_bar.dtype, "q8_0")
    click(window, window.output_bar.start)
    output = window.session.job.outcome.output
    stored = next(each for each in gguf.GGUFReader(output).tensors if each.name == QKV)
    values = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    kept, _ = kept_and_noise(values, flux.weights[QKV], exact_update(QKV, [(flux.tensors[0], 1)]))
    assert stored.tensor_type.name == "Q8_0" and kept == pytest.approx(1, abs=0.02)

    drop(window, output)
    assert window.key_tree.view.keys.find(QKV).siblingAtColumn(2).data() == "q8_0"


def test_shards_device_and_budget(window, flux):
    drop(window, flux.model, flux.loras[0])
    options = window.output_bar.options
    assert window.session.devices.listed is None
    options.device.opening.emit()
    settle(window)
    assert dict(window.session.devices.listed)["cpu"] == "CPU"
    for choice, title in (
        (options.device, "CPU"),
        (options.memory, "256 MB"),
        (options.shards, "5.0 GB"),
    ):
        choose(window, choice, title)
    click(window, window.output_bar.start)

    job = window.session.job
    assert (job.recipe.resources.device, job.recipe.resources.memory) == ("cpu", 256_000_000)
    assert_fused(load_file(job.outcome.output / "model.safetensors"), flux, 1)


def test_the_example_fuses_without_torch(tmp_path):
    script = """
import sys
import tensorweld.app.window.state.session, tensorweld.app.window.state.summary
assert "PySide6" not in sys.modules
from PySide6.QtWidgets import QApplication
from tensorweld.app.window.main_window import MainWindow
from tests.app.window.driving import press
application, window = QApplication([]), MainWindow()
window.show()
press(window, "Try an example")
press(window, "Fuse")
assert "torch" not in sys.modules
print(*(lora.layers_applied for lora in window.session.job.outcome.loras))
window.close()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout.split()) == (0, ["50", "32"]), done.stderr


def test_smollm2_with_two_peft_loras_loads_in_transformers(window, smollm2, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    drop(window, smollm2.folder, *smollm2.loras)
    assert "snapshots" not in window.output_bar.path.text()
    type_into(window, window.output_bar.path, tmp_path / "fused")
    choose(window, window.output_bar.rounding, "nearest")
    click(window, window.output_bar.start)

    expected = AutoModelForCausalLM.from_pretrained(smollm2.folder, dtype=torch.float32)
    for lora in smollm2.loras:
        expected = PeftModel.from_pretrained(expected, lora).merge_and_unload()
        vars(expected).pop("peft_config", None)
    fused = AutoModelForCausalLM.from_pretrained(tmp_path / "fused").state_dict()
    base, exact, changed = load_file(smollm2.folder / "model.safetensors"), expected.state_dict(), 0
    for key, original in base.items():
        if torch.equal(exact[key], original.float()):
            assert same_bits(fused[key], original)
        else:
            assert_accurate(fused[key], exact[key])
            changed += not same_bits(fused[key], original)
    assert changed == 4 * 30
    assert AutoTokenizer.from_pretrained(tmp_path / "fused")("Hello").input_ids
