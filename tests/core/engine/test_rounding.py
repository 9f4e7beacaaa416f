import pytest
import torch

from tensorweld.core import fuse_state_dict
from tests.support.flux import exact_update, random_lora, random_weights
from tests.support.measures import assert_accurate, kept_and_noise, same_bits

BF16, F16, F32, E4M3, E5M2 = FLOATS = [
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
]
KEY = "blocks.0.proj.weight"


def fuse_one(base, loras, dtype=None, **options):
    return fuse_state_dict({KEY: base}, loras, dtype, **options)[KEY]


def constant_lora(shape, value):
    return {
        "blocks.0.proj.lora_A.weight": torch.ones(1, shape[1]),
        "blocks.0.proj.lora_B.weight": torch.full((shape[0], 1), value),
    }


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_every_finite_value_casts_as_torch_casts_it(source, target, device):
    width = source.itemsize
    codes = torch.arange(2**16, dtype=torch.int32)
    if width == 4:  # each bf16, and the float32 on both sides of each tie between two
        codes = torch.cat([(codes << 16) + low for low in (0, 0x7FFF, 0x8000, 0x8001, 0x1000)])
    values = codes.to({1: torch.uint8, 2: torch.int16, 4: torch.int32}[width]).view(source)
    values = values[values.float().abs() <= torch.finfo(target).max].reshape(1, -1)
    assert same_bits(fuse_one(values.to(device), [], target), values.float().to(target))


@pytest.mark.parametrize("shape", [(7, 5), (130, 257), (1100, 1000)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nearest_is_accurate_for_a_stack_of_loras(shape, dtype, device):
    base = random_weights({KEY: shape}, dtype, std=1.0)[KEY]
    ranks = ((3, 0.8), (33, -1.7))
    stack = [(random_lora({KEY: shape}, rank, 0.5, seed=rank), s) for rank, s in ranks]
    out = fuse_one(base.to(device), stack, rounding="nearest")
    assert_accurate(out, base.double() + exact_update(KEY, stack))


@pytest.mark.parametrize("share", [0.05, 0.01, 0.001])
@pytest.mark.parametrize(
    ("source", "target"),
    [(BF16, BF16), (F16, F16), (E4M3, E4M3), (E5M2, E5M2), (BF16, E4M3), (F32, BF16), (F16, E5M2)],
)
def test_auto_keeps_the_update_with_less_noise_than_stochastic(source, target, share, device):
    shapes = {KEY: (700, 3072)}
    base = random_weights(shapes, source)[KEY]
    stack = [(random_lora(shapes, 16, 0.02 * share / 0.8), 0.8)]
    update = exact_update(KEY, stack)
    out = fuse_one(base.to(device), stack, target)
    kept, noise = kept_and_noise(out, base, update)
    stochastic = fuse_one(base.to(device), stack, target, rounding="stochastic")
    assert 0.99 <= kept <= 1.01
    assert noise < kept_and_noise(stochastic, base, update)[1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("share", [1e-5, 1e-6])
def test_auto_keeps_a_faint_update(share, seed, device):
    shapes = {KEY: (341, 3072)}
    base = random_weights(shapes, E4M3, std=1.0)[KEY]
    stack = [(random_lora(shapes, 8, share, seed=seed), 1)]
    out = fuse_one(base.to(device), stack)
    assert 0.99 <= kept_and_noise(out, base, exact_update(KEY, stack))[0] <= 1.01


@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
@pytest.mark.parametrize(("dtype", "step"), [(E4M3, 0.02), (BF16, 0.001), (BF16, -0.001)])
def test_equal_values_move_by_the_update_on_average(dtype, step, rounding, device):
    base, lora = torch.ones(1000, 1000).to(device, dtype), constant_lora((1000, 1000), step)
    for count in (1, 2):
        out = fuse_one(base, [lora] * count, rounding=rounding)
        assert out.double().mean().item() - 1 == pytest.approx(count * step, rel=0.01)
        assert len(out.float().unique()) == 2


def test_stochastic_bits_follow_the_seed(device):
    base, stack = torch.ones(64, 64, device=device, dtype=BF16), [constant_lora((64, 64), 0.003)]
    first, again, other = (fuse_one(base, stack, rounding="stochastic", seed=s) for s in (1, 1, 2))
    assert same_bits(first, again)
    assert not same_bits(first, other)


@pytest.mark.parametrize("rounding", ["auto", "nearest", "stochastic"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_elements_with_no_update_keep_their_bits(dtype, rounding, device):
    base = random_weights({KEY: (64, 64)}, F32, std=1.0)[KEY]
    base[0, 32:35] = torch.tensor([-0.0, 0.0, 1e-40])
    base, lora = base.to(dtype), constant_lora((64, 64), 0.3)
    lora["blocks.0.proj.lora_A.weight"][0, 32:] = 0
    out = fuse_one(base.to(device), [lora], rounding=rounding)
    assert same_bits(out[:, 32:], base[:, 32:])
    assert not same_bits(out[:, :32], base[:, :32])


@pytest.mark.parametrize("target", [F16, E4M3, E5M2])
def test_values_past_the_range_saturate_and_nan_stays_nan(target, device):
    base = torch.tensor([[70000.0, -70000.0, 1.0, float("nan")]], dtype=BF16, device=device)
    largest = torch.finfo(target).max
    for stack, one in (([], 1.0), ([constant_lora((1, 4), 1.0)], 2.0)):
        out = fuse_one(base, stack, target).float()[0]
        assert out[:3].tolist() == [largest, -largest, one]
        assert out[3].isnan()
