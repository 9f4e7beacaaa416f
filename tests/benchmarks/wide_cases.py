"""The inputs and jobs of `bench_wide`. Each case writes its files and says how to run the job."""

import sys
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

from safetensors.torch import save_file

from tests.benchmarks.harness import run_untimed, write_random_model
from tests.support.flux import flux_shapes, random_lora

_WIDTHS = {"float32": 4, "float8_e4m3fn": 1}
_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2",
}


@dataclass(frozen=True)
class Job:
    """`words` is the command without its output. The limit is a copy of the first input."""

    words: list
    peer: list
    inputs: list
    environment: dict = field(default_factory=dict)
    is_cold: bool = False


def flux_like(gigabytes, width=2, hidden=3072):
    """Flux's layers in the order of its blocks, until they reach the size."""
    every, shapes, size = flux_shapes(19, 38, hidden), {}, 0
    blocks = [key for key in every if "_blocks." in key]
    for key in [*(every.keys() - blocks), *sorted(blocks, key=lambda key: int(key.split(".")[1]))]:
        if key not in blocks or size < gigabytes * 1e9:
            shapes[key], size = every[key], size + width * prod(every[key])
    return dict(sorted(shapes.items()))


def odd_shapes(gigabytes):
    """No size is a multiple of a vector or a page, so no tensor starts on one."""
    shapes, size = {}, 0
    while size < gigabytes * 1e9:
        n = len(shapes)
        rows, columns = 1009 + 614 * (n % 7), 331 + 1202 * (n % 5)
        shapes |= {f"blocks.{n}.weight": (rows, columns), f"blocks.{n}.bias": (rows,)}
        size += 2 * rows * columns
    return shapes


def _peer(module, name, output, *words):
    return [sys.executable, "-m", f"tests.benchmarks.{module}", name, output, *words]


class Cases:
    def __init__(self, folder: Path, gigabytes: float):
        self.folder, self.gigabytes = folder, gigabytes
        self.output = folder / "out.safetensors"

    def _model(self, shapes, dtype="bfloat16", name="model"):
        return write_random_model(self.folder / f"{name}.safetensors", shapes, dtype)

    def _loras(self, shapes, ranks, where="blocks."):
        """Each changes the weights by about 1%."""
        paths = [self.folder / f"lora{n}.safetensors" for n in range(len(ranks))]
        for seed, (path, rank) in enumerate(zip(paths, ranks, strict=True)):
            save_file(random_lora(shapes, rank, 0.0002, seed, where=where), path)
        return paths

    def _fuse(self, shapes=None, dtype="bfloat16", ranks=(32,), where="blocks.", **rest):
        shapes = shapes or flux_like(self.gigabytes, _WIDTHS.get(dtype, 2))
        model = self._model(shapes, "bfloat16" if dtype == "fp8-scaled" else dtype)
        if dtype == "fp8-scaled":
            wide, model = model, self.folder / "scaled.safetensors"
            run_untimed("convert", wide, "-o", model, "--dtype", dtype)
            wide.unlink()
        loras = self._loras(shapes, ranks, where)
        words = ["fuse", model, *(word for path in loras for word in ("-l", f"{path}:0.8"))]
        method = "fp8" if "8" in dtype else "bf16"
        peer = _peer("peers", method, model, self.output, 0.8, *loras)
        return Job(words, peer, [model, *loras], **rest)

    def _script(self, words, name, *inputs):
        return Job(words, _peer("script_peers", name, self.output, *inputs), list(inputs))

    def _tuned_pair(self, gigabytes):
        job = self._fuse(flux_like(gigabytes), ranks=(64,))
        tuned = self.folder / "tuned.safetensors"
        run_untimed(*job.words, "-o", tuned)
        return job.inputs[0], tuned

    def _full_size_loras(self, *ranks):
        return self._loras(flux_shapes(19, 38, 3072), ranks)

    def small(self):
        return self._fuse(flux_shapes(2, 2, 128))

    def bf16(self):
        return self._fuse()

    def fp16(self):
        return self._fuse(dtype="float16")

    def fp32(self):
        return self._fuse(dtype="float32")

    def fp8(self):
        return self._fuse(dtype="float8_e4m3fn")

    def scaled_fp8(self):
        return self._fuse(flux_like(self.gigabytes, 1), "fp8-scaled")

    def cold_cache(self):
        return self._fuse(is_cold=True)

    def avx2(self):
        return self._fuse(environment=_AVX2)

    def rank_256(self):
        return self._fuse(ranks=(256,))

    def twenty_loras(self):
        return self._fuse(ranks=(8, 16, 32, 16) * 5)

    def odd_sizes(self):
        return self._fuse(odd_shapes(self.gigabytes))

    def huge_tensor(self):
        return self._fuse({"blocks.0.weight": (int(self.gigabytes * 1e9 / 2 / 16384), 16384)})

    def _tiny_shapes(self):
        return {f"layers.{n // 1000}.experts.{n % 1000}.weight": (24, 40) for n in range(100_000)}

    def tiny_tensors(self):
        """The LoRA touches 11,000 of them."""
        return self._fuse(self._tiny_shapes(), ranks=(4,), where="layers.1")

    def tiny_tensors_remap(self):
        model, program = self._model(self._tiny_shapes()), self.folder / "rename.aoa"
        program.write_text("layers.** -> blocks.**")
        return self._script(["remap", model, "--aoa", program], "rename", model)

    def cast_to_fp8(self):
        model = self._model(flux_like(self.gigabytes))
        return self._script(["convert", model, "--dtype", "fp8"], "narrow", model)

    def remap(self):
        model, program = self._model(flux_like(self.gigabytes)), self.folder / "split.aoa"
        program.write_text("**.qkv.** -> **.q.**, **.k.**, **.v.**, axis=0")
        return self._script(["remap", model, "--aoa", program], "split_qkv", model)

    def merge(self):
        first, second = self._tuned_pair(self.gigabytes)
        return self._script(["merge", f"{first}:0.7", f"{second}:0.3"], "merge", first, second)

    def diff(self):
        pair = self._tuned_pair(self.gigabytes)
        return self._script(["diff", *pair, "--tolerance", 1], "compare", *pair)

    def extract(self):
        pair = self._tuned_pair(self.gigabytes / 2)
        peer = _peer("tool_peers", "extract-randomised", self.output, 32, *pair)
        return Job(["extract", *pair, "--rank", 32], peer, list(pair))

    def lora_merge(self):
        loras = self._full_size_loras(32, 16, 64)
        return self._script(["lora", "merge", *loras], "stack_ranks", *loras)

    def lora_resize(self):
        (lora,) = self._full_size_loras(128)
        peer = _peer("tool_peers", "resize-by-qr", self.output, 32, lora)
        return Job(["lora", "resize", lora, "--rank", 32], peer, [lora])

    def lora_convert(self):
        (lora,) = self._full_size_loras(64)
        return self._script(["lora", "convert", lora, "--to", "kohya"], "to_kohya", lora)


NAMES = [name for name in vars(Cases) if not name.startswith("_")]
