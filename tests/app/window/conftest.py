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
def window(qtbot, themed):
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
