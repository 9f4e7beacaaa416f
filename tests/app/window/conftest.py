import threading
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from tensorweld.app.window.application import prepare
from tensorweld.app.window.main_window import MainWindow
from tensorweld.app.window.state import undo
from tensorweld.core.engine import executor
from tests.app.window.driving import PATIENCE
from tests.support.flux import flux_shapes, random_lora, random_weights


@pytest.fixture(scope="session")
def themed(qapp):
    prepare(qapp)


@pytest.fixture
def clock(monkeypatch):
    """The time by which edits join into one step to undo. It stands still unless it is set."""
    made = SimpleNamespace(seconds=1.0)
    monkeypatch.setattr(undo, "monotonic", lambda: made.seconds)
    return made


@pytest.fixture
def open_window(qtbot, themed, own_home, clock):
    """Opens windows that share settings with each other, and with no other test."""

    def shown():
        made = MainWindow()
        made.resize(1280, 720)
        qtbot.addWidget(made, before_close_func=lambda each: each.session.close() or each.hide())
        with qtbot.waitActive(made, timeout=1000 * PATIENCE):
            made.show()
            made.activateWindow()
        return made

    return shown


@pytest.fixture
def window(open_window):
    return open_window()


@pytest.fixture
def gate(window, monkeypatch):
    """Jobs that write a model wait until it is set."""
    event, execute = threading.Event(), executor.execute

    def held(*arguments, **named):
        assert event.wait(PATIENCE)
        return execute(*arguments, **named)

    monkeypatch.setattr(executor, "execute", held)
    yield event
    event.set()


@pytest.fixture
def save(tmp_path):
    def saved(name, tensors, metadata=None):
        path = tmp_path / f"{name}.safetensors"
        save_file(tensors, path, metadata)
        return path

    return saved


@pytest.fixture
def flux(save):
    import torch

    shapes = flux_shapes()
    weights = random_weights(shapes, torch.float32)
    first, second = random_lora(shapes), random_lora(shapes, 2, seed=2, where="single_blocks.")
    return SimpleNamespace(
        shapes=shapes,
        weights=weights,
        tensors=(first, second),
        model=save("flux", weights),
        loras=(save("style", first), save("detail", second)),
    )
