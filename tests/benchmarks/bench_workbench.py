"""The workbench's core: slider moves on a Flux-sized model, and a library of 5,000 LoRAs.

python -m tests.benchmarks.bench_workbench

The model is a sparse file, so the background pass is timed without its disk.
"""

import json
import os
import sys
import time
from dataclasses import replace
from math import prod

from safetensors.torch import save_file

from tensorweld.core import user_files
from tensorweld.core.adapters import open_adapter
from tensorweld.core.analysis import Survey, spectrum_of, view_tensor
from tensorweld.core.families import open_model
from tensorweld.core.library import Library, search
from tensorweld.core.plan.blocks import blocks_of
from tensorweld.core.plan.match import match_adapter
from tensorweld.core.plan.planner import make_plan
from tensorweld.core.plan.recipe import LoraEntry, Recipe
from tests.benchmarks.harness import check_target, scratch_folder, time_call
from tests.support.flux import flux_shapes, random_lora


def sparse_model(path, shapes):
    header, position = {}, 0
    for key, shape in shapes.items():
        span = [position, position := position + 2 * prod(shape)]
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + position)
    return path


def timed(label, function):
    start = time.perf_counter()
    function()
    seconds = time.perf_counter() - start
    print(f"         {label}: {seconds:.2f} s", flush=True)
    return seconds


def sliders(folder):
    shapes = flux_shapes(19, 38, 3072)
    model = open_model(sparse_model(folder / "flux.safetensors", shapes))
    entries = [LoraEntry(folder / f"{seed}.safetensors", 0.8) for seed in range(5)]
    for seed, entry in enumerate(entries):
        save_file(random_lora(shapes, rank=8, seed=seed), entry.path)
    matches = [match_adapter(model, open_adapter(entry.path)) for entry in entries]
    survey, blocks = Survey(model, matches), blocks_of(model)
    timed("background pass", survey.measure)
    timed("the same from its cache", lambda: Survey(model, matches).measure())
    curve = {name: at / 57 for at, name in enumerate(blocks.names)}
    weights = blocks.with_curve(entries[0].block_weights.with_rule("mlp", 0.5), curve)
    entries = [replace(entry, block_weights=weights) for entry in entries]

    def move():
        impact = survey.impact(entries)
        return [impact.grid(section) for section in survey.sections], survey.overlap(entries)

    recipe = Recipe(model.checkpoint.path, tuple(entries), dtype="fp8")
    plan = make_plan(recipe, model, matches)
    timed("planning again", lambda: make_plan(recipe, model, matches))
    timed("one spectrum", lambda: spectrum_of(model, matches[0]))
    timed("the largest tensor", lambda: view_tensor(plan, "single_blocks.30.linear1.weight"))
    return [check_target("ms for map and overlap", 1000 * time_call(move, 51), at_most=5)]


def library(folder):
    save_file(random_lora(flux_shapes(1, 1)), original := folder / "lora")
    for number in range(5000):
        path = folder / "loras" / str(number % 50) / f"style_{number}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(original, path)
        path.with_suffix(".json").write_text(json.dumps({"activation text": f"word{number}"}))
        path.with_suffix(".png").touch()
    shown, start = [], time.perf_counter()
    first, again = Library([folder / "loras"]), Library([folder / "loras"])
    timed("first scan", lambda: first.scan(lambda _: shown.append(time.perf_counter() - start)))
    return [
        check_target("s to the first rows", shown[0], at_most=0.5),
        check_target("s to reopen", timed("reopening", again.scan), at_most=1),
        check_target(
            "ms a search", 1000 * time_call(lambda: search(again.items, "49")), at_most=16
        ),
    ]


def main():
    with scratch_folder() as folder:
        user_files.user_cache_path = lambda *_, **__: folder / "cache"
        sys.exit(not all(sliders(folder) + library(folder)))


if __name__ == "__main__":
    main()
