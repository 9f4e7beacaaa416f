"""The Triton kernel against the card's copy bandwidth, and the ring against the bus."""

import sys
import time

import torch
from triton.testing import do_bench

from tensorweld.core import clone_to, fuse_state_dict, stream_blocks
from tensorweld.core.dtypes import DType
from tensorweld.core.engine.arrays import tensor_codes
from tensorweld.core.engine.gpu import triton_maths
from tensorweld.core.engine.lane import Codes
from tensorweld.core.engine.rounding import EASE, Pass
from tests.benchmarks.harness import check_target, time_call
from tests.support.flux import flux_shapes, random_lora, random_weights

PASSES = {"nearest": Pass(), "stochastic": Pass(dither=1.0), "calibrated": Pass(1.5, 1.0, EASE)}


def milliseconds(function):
    return do_bench(function, return_mode="median")


def kernel_times(dtype, rank=32):
    """Milliseconds for Flux's largest matrix: a copy, matmul then add, and each kind of pass."""
    weight = (torch.randn(21504, 3072, device="cuda") * 0.02).to(getattr(torch, dtype.torch_name))
    shapes = (21504, rank), (rank, 3072)
    left, right = ((torch.randn(shape, device="cuda") * 0.01).bfloat16() for shape in shapes)
    result, factors = torch.empty_like(weight), triton_maths.operands(left, 0.8, right)
    wide = triton_maths.operands(left.float(), 0.8, right.float())
    base, out = (Codes(tensor_codes(each, dtype), dtype) for each in (weight, result))
    most = max(triton_maths.programs(each, weight.numel()) for each in (factors, wide))
    sums = torch.empty(most, 4, device="cuda")
    times = {
        "copy": milliseconds(lambda: result.copy_(weight)),
        "matmul then add": milliseconds(
            lambda: (weight.bfloat16() + left @ right).to(weight.dtype)
        ),
    }
    for name, each in PASSES.items():
        times[name] = milliseconds(
            lambda p=each: triton_maths.launch(base, factors, out, p, 0, sums, False)
        )
    times["nearest from fp32 factors"] = milliseconds(
        lambda: triton_maths.launch(base, wide, out, Pass(), 0, sums, False)
    )
    return times


def bench_kernels():
    met = []
    for dtype in (DType.BF16, DType.F8_E4M3):
        times = kernel_times(dtype)
        print(
            f"\n{dtype.label}, rank 32: "
            + ", ".join(f"{k} {v * 1e3:.0f} µs" for k, v in times.items())
        )
        for name in ("nearest", "stochastic"):
            share, ratio = times["copy"] / times[name], times["matmul then add"] / times[name]
            met.append(check_target(f"{name}, share of copy bandwidth", share, at_least=0.7))
            met.append(check_target(f"{name}, faster than matmul then add", ratio, at_least=2))
    return met


def pinned_rates():
    """Bytes a second each way: one way at a time, and with both ways busy."""
    hosts = [torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    cards = [torch.empty_like(host, device="cuda") for host in hosts]
    streams = [torch.cuda.Stream() for _ in hosts]

    def transfer(*pairs):
        for stream, (target, source) in zip(streams, pairs, strict=False):
            with stream:
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    there, back = (cards[0], hosts[0]), (hosts[1], cards[1])
    return 2**30 / time_call(lambda: transfer(there)), 2**30 / time_call(
        lambda: transfer(there, back)
    )


def copying_rate(sources, targets):
    """Bytes a second each way, for plain copies from these pinned tensors and into those."""
    size = max(tensor.nbytes for tensor in sources.values())
    arriving, leaving = torch.empty(2, size, dtype=torch.uint8, device="cuda")
    inward, outward = torch.cuda.Stream(), torch.cuda.Stream()

    def transfer():
        for key, tensor in sources.items():
            source, target = (each.view(-1).view(torch.uint8) for each in (tensor, targets[key]))
            with inward:
                arriving[: len(source)].copy_(source, non_blocking=True)
            with outward:
                target.copy_(leaving[: len(target)], non_blocking=True)
        torch.cuda.synchronize()

    return sum(tensor.nbytes for tensor in sources.values()) / time_call(transfer)


def bench_ring():
    one_way, both_ways = pinned_rates()
    shapes = flux_shapes(4, 8, hidden=3072)
    base = clone_to(random_weights(shapes, device="cuda"), "pinned")
    stack = [(clone_to(random_lora(shapes, 32, 0.0005), "cuda"), 0.8)]
    out, size = clone_to(base, "pinned"), sum(tensor.nbytes for tensor in base.values())
    rate = size / time_call(lambda: fuse_state_dict(base, stack, out=out, device="cuda"))
    print(f"\nPinned: {one_way / 1e9:.1f} GB/s one way, {both_ways / 1e9:.1f} each way at once")
    print(f"Host to host, {size / 1e9:.1f} GB: {rate / 1e9:.1f} GB/s")
    print(f"Plain copies of the same tensors: {copying_rate(base, out) / 1e9:.1f} GB/s")
    met = check_target("share of the two-way rate", rate / both_ways, at_least=0.8)

    stream = stream_blocks(base, ["double_blocks", "single_blocks"], stack, pin=True)
    for name in ("first pass", "later passes"):
        start = time.perf_counter()
        streamed = sum(t.nbytes for _, tensors in stream for t in tensors.values())
        print(f"stream_blocks, {name}: {streamed / (time.perf_counter() - start) / 1e9:.1f} GB/s")
    return [met]


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    sys.exit(not all([*bench_kernels(), *bench_ring()]))
