"""Tensors and places that torch allows and that are easy to get wrong."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tensorweld.core import (
    RefusalError,
    clone_to,
    fuse_module,
    fuse_state_dict,
    memory_use,
    move,
    stream_blocks,
)
from tests.support.flux import random_lora

KEY = "blocks.0.weight"
LORA = random_lora({KEY: (8, 8)}, size=1)


def model():
    return nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(8, 8) for _ in range(2))})


def wrapped(tensor):
    """As the weights of torchao, quanto and FSDP2, it has no memory of its own."""
    return TwoTensor(tensor.detach(), tensor.detach())


@pytest.mark.parametrize(
    "tensor",
    [wrapped(torch.ones(8, 8)), (torch.ones(8, 8) * 1j).conj(), torch.eye(8).to_sparse(), 3],
)
def test_what_is_not_plain_memory_is_refused_by_name(tensor):
    calls = (
        partial(fuse_state_dict, loras=[]),
        partial(stream_blocks, blocks="blocks", device="cpu"),
        lambda given: fuse_state_dict(model().state_dict(), [LORA | given]),
        memory_use,
        partial(clone_to, device="cpu"),
        partial(move, to="cpu"),
    )
    for call in calls:
        with pytest.raises(RefusalError, match=KEY):
            call({KEY: tensor})


def test_a_modules_wrapped_weight_is_refused_only_if_a_lora_changes_it():
    module = model()
    module.blocks[1].weight = nn.Parameter(wrapped(module.blocks[1].weight))
    module["later"] = nn.LazyLinear(8)
    fuse_module(module, [LORA]).restore()
    module.blocks[0].weight = nn.Parameter(wrapped(module.blocks[0].weight))
    with pytest.raises(RefusalError, match=f"{KEY} is a TwoTensor"):
        fuse_module(module, [LORA])


@pytest.mark.parametrize("old", [None, torch.empty(8, 8, device="meta"), wrapped(torch.ones(8, 8))])
def test_out_replaces_what_cannot_be_written_into(old):
    base = model().state_dict()
    fused = fuse_state_dict(base, [LORA], out={KEY: old})
    assert torch.equal(fused[KEY], fuse_state_dict(base, [LORA])[KEY])


@pytest.mark.parametrize("made_in_it", [False, True])
def test_inference_mode_leaves_a_module_as_usable_as_it_was(made_in_it):
    with torch.inference_mode(made_in_it):
        moved, tied = model(), model()
        tied.blocks[1].weight = tied.blocks[0].weight
    with torch.inference_mode(not made_in_it):
        move(moved, torch.empty(1000))
        fuse_module(tied, [LORA])
        assert clone_to(moved, "cpu").blocks[0].weight.is_inference() != made_in_it
    for module in (moved, tied):
        assert all(each.is_inference() == made_in_it for each in module.parameters())
        with torch.set_grad_enabled(not made_in_it):
            assert module.blocks[0](torch.ones(8, requires_grad=True)).isfinite().all()


@pytest.mark.parametrize("place", ["gpu", "cuda:99", "meta"])
def test_a_place_that_cannot_hold_tensors_is_refused(place):
    module = model()
    for call in (move, clone_to, lambda m, to: stream_blocks(m.state_dict(), "blocks", device=to)):
        with pytest.raises(RefusalError, match=f"{place} is not available"):
            call(module, place)
