"""A small job on disk, and the command line run in this process."""

from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from tensorweld.app.cli import main
from tests.support.flux import flux_shapes, random_lora, random_weights


def make_job(folder, hidden=64, metadata=None):
    shapes = flux_shapes(hidden=hidden)
    job = SimpleNamespace(
        shapes=shapes,
        base=random_weights(shapes),
        factors=random_lora(shapes),
        model=folder / "model-v1.safetensors",
        lora=folder / "style.safetensors",
        out=folder / "out.safetensors",
    )
    save_file(job.base, job.model, metadata)
    save_file(job.factors, job.lora)
    return job


def run_cli(*arguments):
    """The exit status."""
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code or 0
