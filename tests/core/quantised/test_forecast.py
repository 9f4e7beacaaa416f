import threading
from pathlib import Path

import pytest
from safetensors.torch import save_file

from tensorweld.core import fuse
from tensorweld.core.engine.forecast import forecast
from tensorweld.core.errors import CancelledError
from tensorweld.core.families import open_model
from tensorweld.core.plan.planner import open_stack, plan_recipe
from tensorweld.core.plan.recipe import Recipe
from tests.core.quantised.conventions import CONVENTIONS
from tests.support.flux import random_lora, random_weights

SHAPES = {f"blocks.{n}.proj.weight": (1024 if n < 2 else 96, 512) for n in range(60)}


@pytest.mark.parametrize(
    ("source", "dtype", "rounding"),
    [
        (None, "keep", "nearest"),
        (None, "fp8", "auto"),
        (None, "fp8-scaled", "stochastic"),
        (None, "q4_k", "auto"),
        ("deepseek", "keep", "nearest"),
        ("lightx2v-int8", "keep", "auto"),
    ],
)
def test_the_forecast_is_close_to_the_report(tmp_path, source, dtype, rounding):
    weights, model = random_weights(SHAPES), tmp_path / "model.safetensors"
    save_file(CONVENTIONS[source].quantise(weights) if source else weights, model)
    loras = [random_lora(SHAPES, 8, 0.0001)]
    plan = plan_recipe(Recipe(dtype=dtype, rounding=rounding), open_model(model), open_stack(loras))
    out = tmp_path / ("out.gguf" if dtype == "q4_k" else "out.safetensors")
    measured, predicted = (
        fuse(model, loras, out, dtype=dtype, rounding=rounding).fidelity,
        forecast(plan),
    )
    assert predicted.kept == pytest.approx(measured.kept, abs=0.03)
    assert predicted.noise == pytest.approx(measured.noise, rel=0.06)


def test_there_is_no_forecast_without_an_update_or_after_cancelling(job):
    model, cancel = open_model(job.model), threading.Event()
    recipe = Recipe(output=Path("out.safetensors"))
    assert forecast(plan_recipe(recipe, model, [])) is None
    cancel.set()
    with pytest.raises(CancelledError):
        forecast(plan_recipe(recipe, model, open_stack([job.lora])), cancel)
