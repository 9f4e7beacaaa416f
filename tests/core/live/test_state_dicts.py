import pytest
import torch

from tensorweld.core import RefusalError, fuse_state_dict
from tests.support.flux import exact_update, flux_shapes, random_lora, random_weights
from tests.support.measures import assert_accurate, assert_same_tensors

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
