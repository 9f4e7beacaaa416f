import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import RefusalError, fuse, fuse_state_dict
from tensorweld.core.engine.gpu import fetching
from tests.support.flux import exact_update, flux_shapes, random_lora, random_weights
from tests.support.measures import assert_accurate, assert_same_tensors, kept_and_noise

SHAPES = flux_shapes()
STYLE, DETAIL = random_lora(SHAPES, 4, 0.01), random_lora(SHAPES, 7, 0.01, 2, where="attn")


def addresses(tensors):
    return {key: tensor.data_ptr() for key, tensor in tensors.items()}


def test_results_are_accurate_and_inputs_untouched(device):
    base = random_weights(SHAPES, device=device)
    detail = {key: value.to(device) for key, value in DETAIL.items()}
    fused = fuse_state_dict(base, [(STYLE, 0.8), (detail, -2)], torch.float16, rounding="nearest")
    assert_same_tensors(base, random_weights(SHAPES, device=device))
    for key, tensor in fused.items():
        assert (tensor.dtype, tensor.device) == (torch.float16, base[key].device)
        update = exact_update(key, [(STYLE, 0.8), (DETAIL, -2)])
        assert_accurate(tensor, base[key].cpu().double() + update)


def test_matrices_of_one_shape_keep_their_own_factors_and_scales(device):
    shapes = {f"blocks.{n}.weight": (24, 40) for n in range(40)}
    base = random_weights(shapes, device=device)
    first = random_lora(shapes, 4, 0.01)
    first |= random_lora(shapes, 6, 0.01, 2, where="s.1")
    first |= random_lora(shapes, 4, 0.01, 3, torch.float32, where="s.2")
    second = random_lora(shapes, 3, 0.01, 4, torch.bfloat16, where="s.3")
    ranks = {key.removesuffix("lora_A.weight"): len(t) for key, t in first.items() if "_A" in key}
    alphas = {
        f"{name}alpha": torch.tensor(rank * n / 8)
        for n, (name, rank) in enumerate(ranks.items(), 1)
    }
    fused = fuse_state_dict(base, [first | alphas, (second, -0.5)], rounding="nearest")
    for n, (key, tensor) in enumerate(fused.items(), 1):
        update = exact_update(key, [(first, n / 8), (second, -0.5)])
        assert_accurate(tensor, base[key].cpu().double() + update)


@pytest.mark.parametrize("most", [500, 1 << 22])
def test_loras_in_files_give_what_they_give_in_memory(device, most, tmp_path, monkeypatch):
    """A GPU reads neighbours as one. These have gaps, odd sizes and several types between them."""
    monkeypatch.setattr(fetching, "STRETCH", most)
    shapes = {f"blocks.{n}.weight": (23 + n % 3, 41) for n in range(40)}
    base = random_weights(shapes, device=device)
    first = random_lora(shapes, 3, 0.01)
    first |= random_lora(shapes, 5, 0.01, 2, torch.bfloat16, where="s.1")
    first |= random_lora(shapes, 16, 0.01, 3, torch.float32, where="s.2")
    first |= random_lora(shapes, 4, 0.01, 4, torch.float8_e4m3fn, where="s.31")
    first["diffusion_model.blocks.5.alpha"] = torch.tensor(1.5).half()
    loras = [first, {key: tensor.flip(0) for key, tensor in random_lora(shapes, 3, 0.01).items()}]
    paths = [tmp_path / f"{n}.safetensors" for n in range(2)]
    for lora, path in zip(loras, paths, strict=True):
        save_file(lora, path)
    for order in ([0], [0, 1], [1, 0, 1]):
        from_files = fuse_state_dict(base, [paths[n] for n in order])
        assert_same_tensors(from_files, fuse_state_dict(base, [loras[n] for n in order]))


def test_a_bare_pattern_is_one_pattern(tmp_path):
    base, paths = random_weights(SHAPES), (tmp_path / "m.safetensors", tmp_path / "o.safetensors")
    save_file(base, paths[0])
    listed = fuse_state_dict(base, [STYLE], "fp8", keep_wide=["*qkv*"])
    assert any(tensor.dtype is torch.float8_e4m3fn for tensor in listed.values())
    assert_same_tensors(fuse_state_dict(base, [STYLE], "fp8", keep_wide="*qkv*"), listed)
    fuse(paths[0], [STYLE], paths[1], dtype="fp8", keep_wide="*qkv*")
    assert_same_tensors(load_file(paths[1]), listed)


def test_untouched_tensors_of_any_type_keep_their_bits(device):
    noise = torch.randint(256, (4096,), generator=torch.Generator().manual_seed(0)).byte()
    types = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e5m2)
    base = {f"{dtype}": noise.to(device).view(dtype) for dtype in (*types, torch.uint16)}
    for tensor in fuse_state_dict(base, []).values():
        assert torch.equal(tensor.view(torch.uint8).cpu(), noise)


def test_out_is_reused_and_keeps_nothing_of_the_old_result(device):
    base = random_weights(SHAPES, device=device)
    out = fuse_state_dict(base, [STYLE, DETAIL])
    before = addresses(out)
    assert set(before.values()).isdisjoint(addresses(base).values())
    out["stale"] = torch.ones(1)
    assert fuse_state_dict(base, [(DETAIL, 0.5)], out=out) is out
    assert_same_tensors(out, fuse_state_dict(base, [(DETAIL, 0.5)]))
    assert_same_tensors(fuse_state_dict(base, [], out=out), base)
    assert addresses(out) == before


def test_out_may_not_be_the_input():
    base = random_weights(SHAPES)
    with pytest.raises(RefusalError, match="shares memory with the input"):
        fuse_state_dict(base, [STYLE], out=dict(base))
    assert_same_tensors(base, random_weights(SHAPES))


def test_views_and_inference_tensors_fuse_like_plain_ones(device):
    base = random_weights(SHAPES, device=device)
    with torch.inference_mode():
        turned = {key: value.t().contiguous().t() for key, value in base.items()}
        fused = fuse_state_dict(turned, [STYLE])
    assert_same_tensors(fused, fuse_state_dict(base, [STYLE]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
def test_tensors_in_memory_get_the_bits_of_files(tmp_path, device, dtype, rounding):
    shapes = {f"blocks.{n}.weight": (192, 256) for n in range(20)} | {"norm.weight": (256,)}
    base = random_weights(shapes, dtype, std=1)
    base["blocks.3.weight"][5, 7] = torch.nan
    # The first is too small for nearest rounding to keep.
    stack = [(random_lora(shapes, 5, 0.002), 0.7), (random_lora(shapes, 8, 0.1, where="s.1"), -1)]
    save_file(base, tmp_path / "m.sft")
    fuse(tmp_path / "m.sft", stack, tmp_path / "o.sft", device=device, rounding=rounding)
    fused = fuse_state_dict({k: t.to(device) for k, t in base.items()}, stack, rounding=rounding)
    assert_same_tensors(fused, load_file(tmp_path / "o.sft"))
    key = "blocks.4.weight"
    kept, _ = kept_and_noise(fused[key], base[key], exact_update(key, stack))
    assert kept == pytest.approx(1, abs=0.01 if rounding == "auto" else 0.15)


@pytest.mark.parametrize("part", ["A", "B"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_factor_that_is_not_finite_is_refused_by_name(device, part, value):
    lora = {key: factor.clone().to(device) for key, factor in DETAIL.items()}
    key = f"diffusion_model.double_blocks.1.txt_attn.proj.lora_{part}.weight"
    lora[key][-1, -1] = value
    with pytest.raises(RefusalError, match=f"{key} holds NaN or infinity"):
        fuse_state_dict(random_weights(SHAPES, device=device), [STYLE, lora])


def test_an_update_beyond_float32_is_refused(device):
    with pytest.raises(RefusalError, match="too large to compute"):
        fuse_state_dict(random_weights(SHAPES, device=device), [STYLE, (DETAIL, 1e60)])


@pytest.mark.cuda
def test_a_gpu_computes_host_tensors_and_others_stay_where_they_are():
    base = random_weights(SHAPES)
    base["single_blocks.0.linear1.weight"] = base["single_blocks.0.linear1.weight"].cuda()
    seen = []
    fused = fuse_state_dict(base, [STYLE], device="cuda", rounding="nearest", progress=seen.append)
    assert seen[-1].memory.moved["pinned → cuda:0"] > sum(t.nbytes for t in base.values()) / 2
    for key, tensor in fused.items():
        assert tensor.device == base[key].device
        assert_accurate(tensor, base[key].cpu().double() + exact_update(key, [(STYLE, 1)]))


@pytest.mark.parametrize(
    ("tensors", "cause"), [({}, "no tensors"), ({"w": torch.eye(2).to_sparse()}, "w is sparse")]
)
def test_what_is_no_model_is_refused(tensors, cause):
    with pytest.raises(RefusalError, match=cause):
        fuse_state_dict(tensors, [])
