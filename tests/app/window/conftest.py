from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from tensorweld.app.window.application import prepare
from tensorweld.app.window.main_window import MainWindow
from tests.support.flux import flux_shapes, random_lora, random_weights


@pytest.fixture(scope="session")
def themed(qapp):
    prepare(qapp)


@pytest.fixture
def open_window(qtbot, themed, tmp_path_factory, monkeypatch):
    """Opens windows that share settings with each other, and with no other test."""
    home = tmp_path_factory.mktemp("home")
    for kind in ("CONFIG", "STATE", "CACHE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(home / kind))
    opened = []
    yield lambda: opened.append(_shown(qtbot)) or opened[-1]
    for each in opened:
        each.session.close()


@pytest.fixture
def window(open_window):
    return open_window()


def _shown(qtbot):
    made = MainWindow()
    made.resize(1280, 720)
    qtbot.addWidget(made, before_close_func=lambda each: each.session.close() or each.hide())
    with qtbot.waitActive(made):
        made.show()
        made.activateWindow()
    return made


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
