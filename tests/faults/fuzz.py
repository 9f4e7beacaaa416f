"""Fuzzes one parser with atheris (`pip install atheris`). The names are in targets.py.

    python -m tests.faults.fuzz aoa -max_total_time=30

Further arguments go to libFuzzer. An input that raises anything but a refusal, takes over 10 s or
needs over 1 GB ends the run, and is saved in the current folder.
"""

import pkgutil
import random
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

from tests.faults.mutation import mutated

# numba cannot compile instrumented code, and no parser lives in the engine.
PARSERS = ("storage", "aoa", "families", "adapters", "plan", "recipes", "library")


def instrument():
    core = import_module("tensorweld.core")
    packages = [f"{core.__name__}.{name}" for name in PARSERS]
    with atheris.instrument_imports(include=["tensorweld"], enable_loader_override=False):
        for package in map(import_module, packages):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                import_module(module.name)


def mutate(data, limit, seed):
    rng = random.Random(seed)
    return mutated(data, rng)[:limit] if rng.random() < 0.5 else atheris.Mutate(data, limit)


def main(name, *arguments):
    instrument()
    from tests.faults.targets import TARGETS, attempt, prepare

    # libFuzzer ends the process itself, so the folder stays, with the inputs that it found.
    folder = Path(tempfile.mkdtemp(prefix=f"tensorweld-fuzz-{name}-"))
    prepare(folder)
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(TARGETS[name].seeds):
        (corpus / str(number)).write_bytes(seed)
    limits = ["-timeout=10", "-rss_limit_mb=1000", "-max_len=4096", "-len_control=0"]
    options = [sys.argv[0], str(corpus), *limits, *arguments]
    atheris.Setup(options, lambda data: attempt(name, folder, data), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
