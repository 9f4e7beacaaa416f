"""What `best` rounding does beyond `auto`."""

import numpy as np
import pytest
import torch

from tensorweld.core import fuse_state_dict
from tensorweld.core.dtypes import DType
from tensorweld.core.engine.cpu.lane import CpuLane
from tensorweld.core.engine.cpu.sensitivity import guess_sides
from tensorweld.core.engine.grids import Grid
from tensorweld.core.engine.lane import Codes
from tensorweld.core.engine.ledger import Ledger
from tensorweld.core.engine.shaping import round_best
from tests.support.flux import exact_update, random_lora, random_weights
from tests.support.measures import kept_and_noise, same_bits

KEY = "blocks.0.proj.weight"
E4M3 = torch.float8_e4m3fn
SHAPES = {KEY: (512, 768)}


def fused(weight, lora, rounding="best", **options):
    return fuse_state_dict({KEY: weight}, [lora], rounding=rounding, **options)[KEY]


def gaussian(shape=SHAPES[KEY]):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("rounding", "bias"), [("auto", 0.04), ("best", 0.075)])
@pytest.mark.parametrize(("dtype", "size"), [(E4M3, 0.01), (torch.bfloat16, 0.0006)])
def test_lines_of_large_and_of_small_weights_each_keep_their_share(
    axis, rounding, bias, dtype, size
):
    """On average over seeds: with one, even stochastic rounding can miss a share by 10%."""
    sizes = torch.logspace(-0.5, 0.5, SHAPES[KEY][1 - axis]).unsqueeze(axis)
    weight, lora = (gaussian() * sizes).to(dtype), random_lora(SHAPES, 16, size)
    update = exact_update(KEY, [(lora, 1)])
    results = [fused(weight, lora, rounding, seed=seed).double() for seed in range(8)]
    moved = sum(results) / len(results) - weight.double()
    parts = zip(moved.chunk(16, 1 - axis), update.chunk(16, 1 - axis), strict=True)
    assert max(abs((m * u).sum() / u.square().sum() - 1) for m, u in parts) < bias


@pytest.mark.parametrize("shape", [(509, 777), (13, 5001), (2000, 65), (300, 40)])
def test_rows_that_end_inside_a_block_are_shaped_and_reported_truly(shape):
    weight, lora = gaussian(shape).to(E4M3), random_lora({KEY: shape}, 4, 0.01)
    update, out = exact_update(KEY, [(lora, 1)]), np.empty(weight.numel(), np.uint8)
    base = Codes(weight.view(torch.uint8).numpy().ravel(), DType.F8_E4M3)
    arrays = (base, update.float().numpy().ravel(), Grid(DType.F8_E4M3), out)
    tally = round_best(CpuLane(Ledger()), *arrays, 0, shape[1])
    kept, noise = kept_and_noise(torch.from_numpy(out).view(E4M3).view(shape), weight, update)
    assert (tally.kept, tally.noise) == pytest.approx((kept, noise), rel=1e-4)
    assert noise < 0.85 * kept_and_noise(fused(weight, lora, "auto"), weight, update)[1]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_constant_input_meets_less_error_however_the_layer_is_stored(axis):
    weight, lora = gaussian().to(E4M3), random_lora(SHAPES, 16, 0.02)
    exact = weight.double() + exact_update(KEY, [(lora, 1)])
    best, auto = (fused(weight, lora, each).double() - exact for each in ("best", "auto"))
    assert best.sum(axis).norm() < 0.5 * auto.sum(axis).norm()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "change", [lambda line: line / 5, lambda line: line.clamp(-2.5, 2.5) ** 5 / 18]
)
def test_small_and_heavy_tailed_lines_are_stressed(axis, change):
    weight = gaussian()
    line = weight.select(axis, 7)
    line.copy_(change(line))
    stress = guess_sides(weight.numpy(), gaussian().numpy())[axis].stress
    assert stress.argmax() == 7
    assert stress[7] > 3


@pytest.mark.parametrize("rank", [1, 16, 64])
@pytest.mark.parametrize("size", [2e-6, 2e-5, 2e-4, 2e-2])
@pytest.mark.parametrize("source", [E4M3, torch.bfloat16])
def test_every_element_takes_a_neighbour_and_the_update_is_kept(source, size, rank):
    weight, lora = random_weights(SHAPES, source)[KEY], random_lora(SHAPES, rank, size)
    update = exact_update(KEY, [(lora, 1)])
    out, exact = fused(weight, lora, dtype="fp8"), weight.double() + update
    steps = 2 ** (exact.abs().clamp(min=2**-6).log2().floor() - 3)
    assert ((out.double() - exact).abs() <= 1.001 * steps).all()
    kept, noise = kept_and_noise(out, weight, update)
    assert 0.99 <= kept <= 1.01
    stochastic = fused(weight, lora, "stochastic", dtype="fp8")
    assert noise < 1.1 * kept_and_noise(stochastic, weight, update)[1]


def test_empty_lines_and_nan_are_left_alone_and_spoil_no_others():
    weight, lora = gaussian(), random_lora(SHAPES, 8, 0.01)
    weight[:40], weight[:, :40], weight[100, 100] = 0, 0, torch.nan
    weight = weight.to(E4M3)
    down, up = lora.values()
    down[:, 20:500], up[20:60] = 0, 0
    update = exact_update(KEY, [(lora, 1)])
    out, auto = (fused(weight, lora, each) for each in ("best", "auto"))
    assert same_bits(out[:, 20:500], weight[:, 20:500])
    assert same_bits(out[20:60], weight[20:60])
    assert out.float().isnan().sum() == 1
    (kept, noise), (_, auto_noise) = (
        kept_and_noise(each.float().nan_to_num(), weight.float().nan_to_num(), update)
        for each in (out, auto)
    )
    assert 0.99 <= kept <= 1.01
    assert noise < 0.85 * auto_noise


@pytest.mark.parametrize("shape", [(1, 20_000), (20_000, 3), (8, 4096), (4096, 9)])
def test_thin_matrices_keep_the_update(shape):
    weight, lora = gaussian(shape).to(E4M3), random_lora({KEY: shape}, 4, 0.01)
    kept, _ = kept_and_noise(fused(weight, lora), weight, exact_update(KEY, [(lora, 1)]))
    assert 0.99 <= kept <= 1.01
