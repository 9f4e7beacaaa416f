import gc
import weakref

import pytest
import torch

from tensorweld.core import RefusalError, clone_to, memory_use, move
from tests.support.measures import assert_same_tensors

PLACES = ["host", *(pytest.param(place, marks=pytest.mark.cuda) for place in ("pinned", "cuda:0"))]


def tied_module():
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8, bias=False))
    module[1].weight = module[0].weight
    module.register_buffer("row", module[0].weight.data[2])
    return module


def test_shared_storage_counts_once():
    module = tied_module()
    assert memory_use(module) == memory_use(module.state_dict()) == {"host": 4 * (64 + 8)}
    assert memory_use(module.row) == {"host": 4 * 64}


@pytest.mark.parametrize("place", PLACES)
def test_clones_and_moves_keep_values_and_sharing(place):
    module = tied_module()
    clone = clone_to(module, place)
    assert clone[0].weight is clone[1].weight
    assert clone[0].weight.data_ptr() != module[0].weight.data_ptr()
    assert memory_use(module) == {"host": 288}
    weight = module[0].weight
    assert move(module, place)[1].weight is weight
    assert memory_use(module) == memory_use(clone) == {place: 288}
    assert_same_tensors(clone.state_dict(), module.state_dict())


def test_moving_into_a_buffer_frees_the_source():
    tensors = {"a": torch.randn(5, 3).T, "b": torch.arange(4)}
    expected, source = clone_to(tensors, "cpu"), weakref.ref(tensors["b"].untyped_storage())
    with pytest.raises(RefusalError, match="need 288 bytes"):
        move(tensors, torch.empty(10))
    buffer = torch.empty(100)
    move(tensors, buffer)
    gc.collect()
    assert source() is None
    assert all(t.untyped_storage() is buffer.untyped_storage() for t in tensors.values())
    assert_same_tensors(tensors, expected)
