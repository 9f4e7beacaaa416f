"""Checks of the Triton kernels that need no GPU. Each needs a process of its own, because Triton
chooses between compiling and interpreting when it is imported."""

import itertools
import sys
from unittest import mock

import numpy as np
import torch

from tensorweld.core import fuse_state_dict
from tensorweld.core.adapters.update import Factors
from tensorweld.core.dtypes import GRIDS, DType
from tensorweld.core.engine import in_memory
from tensorweld.core.engine.arrays import as_codes, tensor_codes, torch_code_type
from tensorweld.core.engine.cpu.lane import CpuLane
from tensorweld.core.engine.gpu import triton_kernels, triton_maths
from tensorweld.core.engine.gpu.lane import GpuLane
from tensorweld.core.engine.lane import Codes, Product
from tensorweld.core.engine.ledger import Ledger
from tensorweld.core.engine.noise import GROUP
from tensorweld.core.engine.rounding import RUN, Pass
from tests.support.cards import cpu_as_card
from tests.support.flux import exact_update, random_lora, random_weights
from tests.support.measures import assert_accurate, kept_and_noise

TYPES = [DType.F32, *GRIDS]
PAIRS = [(source, target) for target in TYPES for source in dict.fromkeys([target, DType.BF16])]
_HALF, _BRAIN, _FULL = torch.float16, torch.bfloat16, torch.float32
# Each way that factors reach the tensor cores, as a type, rank, scale and lean for each LoRA.
STACKS = [
    [(_HALF, 16, 0.8, 1)],
    [(_BRAIN, 5, -0.3, 1)],
    [(_FULL, 64, 0.8, 1)],
    [(_HALF, 16, 0.8, 1), (_HALF, 32, 1e-3, 300), (_HALF, 64, -0.7, 1e-3)],
    [(_BRAIN, 8, 0.8, 1), (_BRAIN, 40, 0.3, 1)],
    [(_HALF, 64, 0.8, 1), (_BRAIN, 64, 0.3, 1)],
]
# The kernel's up, scales, down and down_low.
FACTOR_TYPES = {
    "one": ["*bf16", "constexpr", "*bf16", "constexpr"],
    "several": ["*fp16", "*fp32", "*fp16", "constexpr"],
    "wide": ["*fp32", "*fp32", "*bf16", "*bf16"],
}
TALL_STACK = [(_HALF, 100, 0.8, 1), (_HALF, 100, 0.3, 1)]


def compare_with_cpu(device, pairs=PAIRS, columns=150, counter=2**32 - 99):
    torch.manual_seed(0)
    up, down = torch.randn(70, 5) * 0.1, torch.randn(5, columns) * 0.1
    down[:, :9] = 0
    weights = torch.randn(70, columns)
    weights[0, 7:12] = torch.tensor([-0.0, 1e-6, 1e6, float("nan"), -float("inf")])
    weights[1:9] *= 0.01  # among the fp8 types' subnormals
    cpu, gpu = CpuLane(Ledger()), GpuLane(torch.device(device), triton_maths, Ledger())
    updates = [
        (None, None),
        ((up @ down).view(-1).numpy(), (up @ down).view(-1).to(device)),
        (
            Product(cpu.stack([Factors(up.numpy(), down.numpy(), 0.8)]), range(70)),
            Product(gpu.stack([Factors(up.to(device), down.to(device), 0.8)]), range(70)),
        ),
    ]
    roundings = ["nearest", "stochastic", "auto"]
    tame = weights.nan_to_num(0, 0, 0).clamp(-9, 9)  # needs no careful pass
    cases = itertools.product(pairs, updates, roundings, (weights, tame))
    for (source, target), both, rounding, values in cases:
        if values is weights and source is not DType.BF16 and both[0] is not None:
            continue
        stored = values.to(getattr(torch, source.torch_name))
        base, results, tallies = Codes(tensor_codes(stored, source), source), [], []
        for lane, update in zip((cpu, gpu), both, strict=True):
            results.append(as_codes(np.full(target.nbytes(70 * columns), 0x55, np.uint8), target))
            tallies.append(lane.round(base, update, Codes(results[-1], target), rounding, counter))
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
        assert tallies[0].clipped == tallies[1].clipped, case
        if rounding == "auto" and isinstance(both[0], Product) and columns % RUN:
            allowed = 0.03  # the fused kernel starts a new run with each row
            assert abs(tallies[1].kept - 1) < 0.01 or tallies[0].clipped, case
            assert (results[0] != results[1]).mean() <= allowed, case
            continue
        assert (results[0] != results[1]).mean() <= allowed, case
        assert abs(tallies[0].kept - tallies[1].kept) < 2e-3, case
        assert abs(tallies[0].noise - tallies[1].noise) <= 0.01 * tallies[0].noise, case


def compare_even_rows_with_cpu(device):
    """Rows that are whole groups of the counter get a kernel of their own."""
    for counter in (2**32 - 99, 2**32 - 2 * GROUP):
        compare_with_cpu(device, [(DType.F8_E4M3, DType.F8_E4M3)], 3 * GROUP, counter)
    cpu, gpu = CpuLane(Ledger()), GpuLane(torch.device(device), triton_maths, Ledger())
    for stack in (STACKS[0], STACKS[5]):  # whose kernels take a group, and half of one, at a time
        parts = random_stack(stack, device, 17 * GROUP)
        product = Product(gpu.stack(parts), range(70))
        base = Codes(tensor_codes((torch.randn(70, 17 * GROUP) * 4).half(), DType.F16), DType.F16)
        ours, theirs = (Codes(np.zeros_like(base.array), DType.F16) for _ in range(2))
        gpu.round(base, product, ours, "stochastic", 5 * GROUP)
        cpu.round(base, gpu.expand(product).cpu().numpy(), theirs, "stochastic", 5 * GROUP)
        assert (ours.array != theirs.array).mean() < 0.02, stack


def random_stack(stack, device, columns=656):
    """`lean` moves size from one factor to the other."""
    torch.manual_seed(0)
    return [
        Factors(
            (torch.randn(70, rank) * lean / 4).to(device, dtype),
            (torch.randn(rank, columns) / lean / 4).to(device, dtype),
            scale,
        )
        for dtype, rank, scale, lean in stack
    ]


def compare_product_with_float64(device, stack):
    lane, parts = GpuLane(torch.device(device), triton_maths, Ledger()), random_stack(stack, device)
    exact = sum(part.scale * part.up.double() @ part.down.double() for part in parts)
    # Taking the rounded product away leaves what the rounding would have hidden.
    base = -exact.half()
    out = torch.full_like(base, torch.nan)
    codes = (Codes(each.view(torch.int16).view(-1), DType.F16) for each in (base, out))
    lane.round(next(codes), Product(lane.stack(parts), range(70)), next(codes), "nearest", 0)
    assert (out - base.double() - exact).norm() < 1e-5 * exact.norm(), stack


def compare_tallies_with_float64(device, stack, dtype, columns=656):
    """Rows of a multiple of 16 get the pipelined kernel, which is compiled anew for each stack."""
    lane, parts = (
        GpuLane(torch.device(device), triton_maths, Ledger()),
        random_stack(stack, device, columns),
    )
    update = sum(part.scale * part.up.double() @ part.down.double() for part in parts)
    base = (torch.randn(70, columns) * 4).to(device, getattr(torch, dtype.torch_name))
    exact, operands = base.double() + update, lane.stack(parts).operands
    grid = torch.finfo(base.dtype)
    step = grid.eps * exact.abs().clamp(min=grid.tiny).log2().floor().exp2()
    for each in (Pass(), Pass(dither=1.0), Pass(1.2, 1.0, 0.7)):
        out = torch.zeros_like(base)
        sums = torch.empty(triton_maths.programs(operands, base.numel()), 4, device=device)
        codes = (Codes(t.view(-1).view(torch_code_type(dtype)), dtype) for t in (base, out))
        triton_maths.launch(next(codes), operands, next(codes), each, GROUP, sums, False)
        error = out.double() - exact
        along, squared, wrong, beyond = sums.sum(0).tolist()
        case = (stack, dtype, each, sums.sum(0))
        assert not beyond, case
        assert (error.abs() <= step * (1 if each.dither else 0.5) + 1e-4).all(), case
        assert abs(along - (error * update).sum()) <= 1e-4 * squared, case
        assert abs(squared - update.square().sum()) <= 1e-4 * squared, case
        assert abs(wrong - error.square().sum()) <= 1e-3 * wrong, case


def fuse_in_batches():
    """The library's whole way to the kernel: stacked factors, passes started together, and the
    further passes of those that need calibrating."""
    shapes = {f"blocks.{n}.weight": (70, 128 if n % 2 else 150) for n in range(6)}
    base = random_weights(shapes)
    faint = random_lora(shapes, 8, 3e-5, dtype=torch.float32)
    stack = [(faint, 0.8), (random_lora(shapes, 5, 0.01, 2, where="s.3"), -0.5)]
    with (
        mock.patch.object(in_memory, "choose_device", cpu_as_card),
        mock.patch("tensorweld.core.engine.gpu.lane.best_maths", return_value=triton_maths),
    ):
        nearest, auto = (fuse_state_dict(base, stack, rounding=how) for how in ("nearest", "auto"))
    for key, weight in base.items():
        update = exact_update(key, stack)
        assert_accurate(nearest[key], weight.double() + update)
        assert abs(kept_and_noise(auto[key], weight, update)[0] - 1) < 0.01, key


def mend_interpreter():
    """It multiplies the bits of bf16 values, truncates where it should round to them, and reads a
    loop's bounds in a way that numpy no longer allows."""
    from triton.language import bfloat16, float32
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl
    patch_tensor = interpreter._patch_lang_tensor

    def mended_patch(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def mended_dot(builder, left, right, *rest):
        return dot(builder, cast(builder, left, float32), cast(builder, right, float32), *rest)

    def mended_cast(builder, source, target):
        if target.scalar != bfloat16:
            return cast(builder, source, target)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), bfloat16)

    InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl = mended_dot, mended_cast
    interpreter._patch_lang_tensor = mended_patch


def compile_for(architecture, dtype, dithered, rank, loras, is_even, base=None):
    from triton import compile as compile_kernel
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    kernel, grid = triton_kernels.multiply_add_and_round, triton_maths.grid_constants(dtype)
    factors = FACTOR_TYPES[loras]
    base = base or dtype
    *block, warps = triton_maths.block_for(rank, factors[3] != "constexpr", base.bits)
    before, after = ({8: "*u8", 16: "*i16", 32: "*fp32"}[each.bits] for each in (base, dtype))
    types = [before, *factors, after, "*fp32", "i32", "i32", "i32", "fp32", "i32", *["fp32"] * 3]
    constants = [
        grid,
        triton_maths.Mode(
            triton_maths.grid_constants(base)[0], dithered, False, architecture >= 89
        ),
        is_even,
        *block,
    ]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    multiples = [index for index, each in enumerate(types) if each[0] == "*"] + [8, 9]
    aligned = {(index,): [["tt.divisibility", 16]] for index in multiples}
    values = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
    absent = {name: None for name, each in signature.items() if each == "constexpr"}
    source = ASTSource(kernel, signature, absent | values, aligned)
    return compile_kernel(source, GPUTarget("cuda", architecture, 32), {"num_warps": warps})


def check_compiled(architecture):
    cases = [
        (DType.F8_E4M3, 2, 32, "one"),
        (DType.BF16, 0, 128, "several"),
        (DType.F16, 1, 128, "wide"),
    ]
    for case, is_even in itertools.product(cases, (False, True)):
        compiled = compile_for(architecture, *case, is_even)
        ptx = compiled.asm["ptx"]
        assert "mma" in ptx, "the product runs on the tensor cores"
        assert "tf32" not in ptx
        assert ("e4m3x2.f32" in ptx) == (architecture >= 89 and case[0] is DType.F8_E4M3)
        assert architecture == 90 or compiled.metadata.shared <= 99 * 1024, case
    if architecture == 89:  # a float32 base takes the most shared memory
        for case in ((32, "wide"), (64, "wide"), (128, "wide"), (128, "several")):
            compiled = compile_for(architecture, DType.BF16, 0, *case, True, DType.F32)
            assert compiled.metadata.shared <= 99 * 1024, case


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        mend_interpreter()
        compare_with_cpu("cpu")
        compare_even_rows_with_cpu("cpu")
        fuse_in_batches()
        for each in (*STACKS, TALL_STACK):
            compare_product_with_float64("cpu", each)
        for each in GRIDS:
            compare_tallies_with_float64("cpu", STACKS[0], each)
        compare_tallies_with_float64("cpu", STACKS[3], DType.BF16, 11 * GROUP)
    else:
        check_compiled(int(sys.argv[1]))
