"""Checks of the Triton kernels that need no GPU. Each needs a process of its own, because Triton
chooses between compiling and interpreting when it is imported."""

import itertools
import sys

import numpy as np
import torch

from tensorweld.core.adapters.update import Factors
from tensorweld.core.dtypes import GRIDS, DType
from tensorweld.core.engine.arrays import as_codes, tensor_codes
from tensorweld.core.engine.cpu.lane import CpuLane
from tensorweld.core.engine.gpu import triton_kernels, triton_maths
from tensorweld.core.engine.gpu.lane import GpuLane
from tensorweld.core.engine.lane import Codes, Product
from tensorweld.core.engine.ledger import Ledger

TYPES = [DType.F32, *GRIDS]


def compare_with_cpu(device):
    torch.manual_seed(0)
    up, down = torch.randn(70, 5) * 0.1, torch.randn(5, 150) * 0.1
    down[:, :9] = 0
    weights = torch.randn(70, 150)
    weights[0, 7:12] = torch.tensor([-0.0, 1e-6, 1e6, float("nan"), -float("inf")])
    cpu, gpu = CpuLane(Ledger()), GpuLane(torch.device(device), triton_maths, Ledger())
    updates = [
        (None, None),
        ((up @ down).view(-1).numpy(), (up @ down).view(-1).to(device)),
        (
            Product(cpu.stack([Factors(up.numpy(), down.numpy(), 0.8)]), range(70)),
            Product(gpu.stack([Factors(up.to(device), down.to(device), 0.8)]), range(70)),
        ),
    ]
    if device == "cpu":  # the interpreter's bf16 product is wrong
        stack = updates[2][1].stack
        stack.split = tuple(half.float() for half in stack.split)
    pairs = [*zip(TYPES, TYPES, strict=True), *((DType.BF16, other) for other in TYPES)]
    roundings = ["nearest", "stochastic", "auto"]
    tame = weights.nan_to_num(0, 0, 0).clamp(-9, 9)  # needs no careful pass
    for (source, target), both, rounding in itertools.product(pairs, updates, roundings):
        stored = (weights if source is DType.BF16 or both[0] is None else tame).to(
            getattr(torch, source.torch_name)
        )
        base, results, tallies = Codes(tensor_codes(stored, source), source), [], []
        for lane, update in zip((cpu, gpu), both, strict=True):
            results.append(as_codes(np.full(target.nbytes(10_500), 0x55, np.uint8), target))
            tallies.append(
                lane.round(base, update, Codes(results[-1], target), rounding, 2**32 - 99)
            )
        case = (source, target, type(both[0]), rounding, tallies)
        if target is DType.F32:
            np.testing.assert_allclose(*results, atol=3e-7, rtol=3e-7, err_msg=str(case))
            continue
        for codes in results:
            codes[stored.float().isnan().view(-1).numpy()] |= 1 << (
                target.bits - 1
            )  # NaN has no sign to keep
        # Products differ in their last bits, which moves a value that lies on a threshold.
        allowed = 0.004 if isinstance(both[0], Product) else 0 if rounding == "nearest" else 0.001
        assert (results[0] != results[1]).mean() <= allowed, case
        assert tallies[0].clipped == tallies[1].clipped, case
        assert abs(tallies[0].kept - tallies[1].kept) < 2e-3, case
        assert abs(tallies[0].noise - tallies[1].noise) <= 0.01 * tallies[0].noise, case


def compile_for(architecture, dtype, dithered):
    from triton import compile as compile_kernel
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    kernel, block = triton_kernels.multiply_add_and_round, triton_maths.BLOCK
    grid = triton_maths.grid_constants(dtype)
    codes = "*i16" if dtype.bits == 16 else "*u8"
    types = [codes, "*bf16", "*bf16", codes, "*fp32", "i32", "i32", "i32", "fp32", "fp32"]
    constants = [grid[0], grid, dithered, False, 32, triton_maths.RANK_STEP, *block]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1, 2, 3, 4, 6)}
    values = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
    options = {"num_warps": triton_maths.WARPS}
    source = ASTSource(kernel, signature, values, aligned)
    return compile_kernel(source, GPUTarget("cuda", architecture, 32), options)


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        compare_with_cpu("cpu")
    else:
        for each in (DType.BF16, DType.F8_E4M3):
            assembly = compile_for(int(sys.argv[1]), each, 2).asm
            assert assembly["cubin"]
            assert "mma" in assembly["ptx"], "the product runs on the tensor cores"
            assert "tf32" not in assembly["ptx"]
