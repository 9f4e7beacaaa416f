"""Run the main job with an installed program: python packaging/smoke.py [--bundle] PROGRAM"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tools import output_of, require, run


class Job:
    """A model and a LoRA on disk, and the right answer in float64."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "modèles 模型"
        self.folder.mkdir()
        self.model, self.lora = self.folder / "model.safetensors", self.folder / "lora.safetensors"
        self.output = self.folder / "model-fused.safetensors"
        random = np.random.default_rng(0)
        shapes = {"first.weight": (640, 512), "second.weight": (64, 96)}
        self.base = {key: random.normal(0, 0.02, s).astype(np.float16) for key, s in shapes.items()}
        up, down = (random.normal(0, 0.05, s).astype(np.float32) for s in ((640, 8), (8, 512)))
        self.update = up.astype(float) @ down
        save_file(self.base, self.model)
        save_file({"first.lora_B.weight": up, "first.lora_A.weight": down}, self.lora)
        for path in (self.model, self.lora):
            path.chmod(0o644)

    def check(self, fused: dict[str, np.ndarray], strength: float, tolerance: float = 0.01) -> None:
        require(fused.keys() == self.base.keys(), "the output has other tensors than the model")
        moved = fused["first.weight"].astype(float) - self.base["first.weight"]
        error = np.linalg.norm(moved / strength - self.update) / np.linalg.norm(self.update)
        require(error < tolerance, f"the output is off by {error:.1%} of the update")

    def check_output(self, strength: float) -> None:
        fused = load_file(self.output)
        self.check(fused, strength)
        untouched = np.array_equal(fused["second.weight"], self.base["second.weight"])
        require(untouched, "a tensor that the LoRA does not touch has changed")
        self.output.unlink()


def check_program(program: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        run(program, "--version", cwd=folder)
        run(program, "fuse", job.model, "-l", f"{job.lora}:0.8", "-o", job.output, cwd=folder)
        job.check_output(0.8)


def check_bundle(program: Path) -> None:
    """The main job, and one through each library that a bundle could lose."""
    import gguf
    import torch

    with tempfile.TemporaryDirectory() as folder:
        job, kernels = Job(Path(folder)), Path(folder, "kernels")
        settings = os.environ | {"NUMBA_CACHE_DIR": str(kernels), "QT_QPA_PLATFORM": "offscreen"}

        def start(*arguments: object, **more: str) -> str:
            elsewhere = tempfile.mkdtemp(dir=folder)
            return output_of(program, *arguments, cwd=elsewhere, env=settings | more)

        print(start("--check-bundle"))
        require("fuse" in start("--help"), "--help does not list the commands")
        start("fuse", job.model, "-l", f"{job.lora}:0.8", "-o", job.output)
        job.check_output(0.8)
        require(any(kernels.rglob("*.nbc")), "no kernel was cached")

        pickled = job.model.with_suffix(".ckpt")
        torch.save({key: torch.from_numpy(value) for key, value in job.base.items()}, pickled)
        said = start("fuse", pickled, "-l", job.lora, "-o", job.output, NUMBA_DEBUG_CACHE="1")
        job.check_output(1)
        require("data loaded" in said and "data saved" not in said, "kernels are compiled again")

        quantised = job.model.with_suffix(".gguf")
        writer = gguf.GGUFWriter(quantised, "flux")
        kind = gguf.GGMLQuantizationType.Q8_0
        for key, value in job.base.items():
            writer.add_tensor(key, gguf.quantize(value, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        start("fuse", quantised, "-l", job.lora, "-o", job.output, "--dtype", "fp16")
        job.check(load_file(job.output), 1, tolerance=0.03)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("--bundle", action="store_true", help="also check what a bundle could lose")
    options = parser.parse_args()
    (check_bundle if options.bundle else check_program)(options.program.absolute())
    print("The output is right")
