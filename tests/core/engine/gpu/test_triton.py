import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tensorweld.core.dtypes import GRIDS

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def check(argument, **environment):
    command = [sys.executable, "-m", "tests.core.engine.gpu.triton_checks", argument]
    root = Path(__file__).parents[4]
    done = subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_interpreted_kernels_equal_the_cpus():
    check("interpret", TRITON_INTERPRET="1")


@pytest.mark.parametrize("stack", [0, 2, 3, 5])
def test_matrices_stacked_together_get_the_operands_they_would_alone(stack):
    import torch

    from tensorweld.core.adapters.update import Factors
    from tensorweld.core.engine.gpu import lane, triton_maths
    from tensorweld.core.engine.ledger import Ledger
    from tests.core.engine.gpu.triton_checks import STACKS, random_stack

    gpu = lane.GpuLane(torch.device("cpu"), triton_maths, Ledger())
    parts = random_stack(STACKS[stack], "cpu")
    matrices = [[Factors(p.up * n, p.down / n, p.scale * n) for p in parts] for n in (1, 3, 5)]
    for own, together in zip(matrices, gpu.stack_alike(matrices), strict=True):
        torch.testing.assert_close(together, gpu.stack(own), rtol=0, atol=0)
        assert together.operands.up.is_contiguous()
        assert together.operands.down.is_contiguous()


@pytest.mark.parametrize("architecture", ["80", "89", "90"])
def test_the_kernel_compiles(architecture):
    check(architecture)


@pytest.mark.cuda
@pytest.mark.parametrize("share", range(9))
def test_the_compiled_kernels_equal_the_cpus(share):
    from tests.core.engine.gpu.triton_checks import PAIRS, compare_with_cpu

    compare_with_cpu("cuda:0", PAIRS[share::9])


@pytest.mark.cuda
def test_the_compiled_kernel_for_even_rows_equals_the_cpus():
    from tests.core.engine.gpu.triton_checks import compare_even_rows_with_cpu

    compare_even_rows_with_cpu("cuda:0")


@pytest.mark.cuda
def test_the_compiled_products_equal_float64s():
    from tests.core.engine.gpu import triton_checks

    for stack in (*triton_checks.STACKS, triton_checks.TALL_STACK):
        triton_checks.compare_product_with_float64("cuda:0", stack)


@pytest.mark.cuda
@pytest.mark.parametrize("stack", range(6))
@pytest.mark.parametrize("dtype", GRIDS)
@pytest.mark.parametrize("columns", [656, 704])
def test_the_compiled_tallies_describe_what_was_written(stack, dtype, columns):
    from tests.core.engine.gpu.triton_checks import STACKS, compare_tallies_with_float64

    compare_tallies_with_float64("cuda:0", STACKS[stack], dtype, columns)


@pytest.mark.cuda
def test_a_recent_card_uses_triton():
    import torch

    from tensorweld.core.engine.gpu import lane, triton_maths

    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the card is older than Ampere")
    assert lane.best_maths(torch.device("cuda:0")) is triton_maths
