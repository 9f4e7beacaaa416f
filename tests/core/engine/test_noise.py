"""The random bits, seen through what stochastic rounding does with them."""

import numpy as np
import pytest
import torch

from tensorweld.core.dtypes import DType
from tensorweld.core.engine.cpu.lane import CpuLane
from tensorweld.core.engine.gpu import torch_maths
from tensorweld.core.engine.gpu.lane import GpuLane
from tensorweld.core.engine.lane import Codes
from tensorweld.core.engine.ledger import Ledger
from tensorweld.core.engine.noise import GROUP, first_counter

ONE, STEP = 0x3F80, 2.0**-7


def rounded_up(count, counter, chance=0.5, *, in_torch=False):
    """Which of so many bf16 ones go up when each lies `chance` of the way to the next value."""
    lane = GpuLane(torch.device("cpu"), torch_maths, Ledger()) if in_torch else CpuLane(Ledger())
    base, out = (Codes(np.full(count, ONE, np.uint16), DType.BF16) for _ in range(2))
    update = lane.asarray(np.full(count, chance * STEP, np.float32))
    lane.round(base, update, out, "stochastic", counter % 2**32)
    return out.array > ONE


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize("start", [0, 77, 2**31 - 300, 2**32 - 300])
def test_an_elements_bits_do_not_depend_on_where_its_cell_starts(start, in_torch):
    whole = rounded_up(1000, start)
    for skipped in (0, 1, 63, 64, 299, 300, 301):
        part = rounded_up(1000 - skipped, start + skipped, in_torch=in_torch)
        assert (part == whole[skipped:]).all(), skipped


@pytest.mark.parametrize("chance", [0.5, 0.1, 0.01])
@pytest.mark.parametrize("seed", range(3))
def test_elements_round_as_if_each_threw_its_own_dice(chance, seed):
    groups = 1 << 15
    up = rounded_up(groups * GROUP, first_counter(seed, "w"), chance).reshape(groups, GROUP)
    luck = (up - chance) / np.sqrt(chance * (1 - chance))
    assert np.abs(luck.sum(0)).max() < 4.5 * groups**0.5
    # Each place against every other in its group, in the next, and a row of 3072 further on.
    for distance in (0, 1, 48):
        together = luck.T @ np.roll(luck, distance, 0) / groups**0.5
        pairs = together[np.triu_indices(GROUP, 1)] if distance == 0 else together
        assert pairs.std() == pytest.approx(1, abs=0.07)
        assert np.abs(pairs).max() < 7
    # A group's count has the binomial's fourth moment too, so whole groups do not go one way.
    excess = (1 - 6 * chance * (1 - chance)) / (GROUP * chance * (1 - chance))
    assert ((luck.sum(1) / GROUP**0.5) ** 4).mean() == pytest.approx(3 + excess, rel=0.12)
