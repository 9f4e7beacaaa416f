import pytest
import torch
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QMessageBox, QPushButton
from safetensors.torch import load_file

from tensorweld.app.window.state.batches import parse_strengths
from tensorweld.core import tools
from tests.app.window.driving import (
    LEFT,
    PATIENCE,
    choose,
    click,
    drop,
    fill_in,
    run_tool,
    settle,
    text_of,
    type_into,
)
from tests.app.window.results import assert_fused


def test_editing_and_queueing_while_a_job_runs(window, flux, gate, monkeypatch):
    drop(window, flux.model, flux.loras[0])
    bar, slider = window.output_bar, window.stack.cards[flux.loras[0]].strength.slider
    for value in (100, 50, 25):
        slider.setValue(value)
        assert bar.start.isVisible()
        QTest.mouseClick(bar.start, LEFT)
    assert not bar.start.isVisible() and "Job 1 of 3" in text_of(bar)
    window.tabs.reveal(window.job_panel)
    assert window.session.job is window.session.queue.running
    window.job_panel.queue.table.picked.emit(1)
    QTest.mouseClick(window.job_panel.queue.cancel, LEFT)
    asked = []
    monkeypatch.setattr(QMessageBox, "question", lambda *given: asked.append(given[2]))
    assert not window.close() and "2 jobs" in asked[0]
    gate.set()
    settle(window)

    first, second, third = (job.output for job in window.session.queue.jobs)
    assert_fused(load_file(first), flux, 1)
    assert_fused(load_file(third), flux, 0.25)
    assert not second.exists() and "2 of 3 jobs done  ·  1 cancelled" in text_of(bar)


def test_a_chosen_output_that_is_queued_gives_way_to_a_new_name(window, flux, gate):
    drop(window, flux.model, flux.loras[0])
    bar = window.output_bar
    type_into(window, bar.path, "mine.safetensors")
    QTest.mouseClick(bar.start, LEFT)
    window.stack.cards[flux.loras[0]].strength.slider.setValue(50)
    assert not bar.start.isVisible()
    next(b for b in bar.findChildren(QPushButton) if b.text() == "Use a new name").click()
    QTest.mouseClick(bar.start, LEFT)
    gate.set()
    settle(window)
    for job, strength in zip(window.session.queue.jobs, (1, 0.5), strict=True):
        assert_fused(load_file(job.output), flux, strength)


def test_cancelling_a_tool_writes_nothing(window, flux, tmp_path, monkeypatch):
    drop(window, flux.model, *flux.loras)
    dialog, before = fill_in(window, "Export stack as LoRA"), set(tmp_path.iterdir())
    run = tools.run_tool
    monkeypatch.setattr(
        tools, "run_tool", lambda job, **k: k["cancel"].wait(PATIENCE) and run(job, **k)
    )
    QTest.mouseClick(dialog.start, LEFT)
    click(window, window.output_bar.cancel)
    assert "Cancelled" in text_of(window.job_panel) and set(tmp_path.iterdir()) == before


def test_a_sweep_writes_one_model_for_each_strength(window, flux, tmp_path):
    drop(window, flux.model, *flux.loras)
    dialog = fill_in(window, "Sweep a strength", strengths="0.5, x")
    assert "as numbers" in text_of(dialog) and not dialog.start.isEnabled()
    dialog.reject()
    run_tool(window, "Sweep a strength", lora="detail", strengths="-0.5 2")
    for value in (-0.5, 2):
        assert_fused(load_file(tmp_path / f"flux-fused-detail-{value}.safetensors"), flux, 1, value)


@pytest.mark.parametrize("text", ["0.5,1.25", "0.5, 1.25", "0,5 1,25", "0,5; 1,25", "0,5, 1,25"])
def test_a_sweep_takes_either_decimal_mark(text):
    assert parse_strengths(text) == [0.5, 1.25]


def test_a_model_that_fails_does_not_stop_the_next(window, flux, save, tmp_path):
    drop(window, flux.model, flux.loras[0])
    wrong = save("wrong", {"layer.weight": torch.ones(4, 4)})
    run_tool(window, "Fuse into several models", first=wrong, second=save("low", flux.weights))
    assert_fused(load_file(tmp_path / "low-fused.safetensors"), flux, 1)
    assert "1 of 2 jobs done  ·  1 failed" in text_of(window.output_bar)
    window.job_panel.queue.table.picked.emit(0)
    settle(window)
    assert "Failed, and nothing was written" in text_of(window.job_panel)


def test_a_failure_is_told_though_the_recipe_has_moved_on(window, flux, gate):
    drop(window, flux.model, flux.loras[0])
    QTest.mouseClick(window.output_bar.start, LEFT)
    window.session.job.output.write_text("someone else's")
    window.stack.cards[flux.loras[0]].strength.slider.setValue(50)
    gate.set()
    settle(window)
    assert "Failed: flux-fused.safetensors" in text_of(window.notices)
    assert window.session.job.output.read_text() == "someone else's"


def test_tensor_parallel_shards(window, flux):
    drop(window, flux.model, flux.loras[0])
    choose(window, window.output_bar.options.parallel, "2")
    click(window, window.output_bar.start)
    assert len(list(window.session.job.outcome.output.glob("shard-*.safetensors"))) == 2
