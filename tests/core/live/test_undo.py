import torch

from tensorweld.core import fuse_module
from tests.support.flux import random_lora
from tests.support.measures import assert_same_tensors


def test_a_thousand_fusions_and_restores_leave_the_original_bits():
    module = torch.nn.ModuleDict({"proj": torch.nn.Linear(16, 8, dtype=torch.float16)})
    original = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    loras = [random_lora({"proj.weight": (8, 16)}, size=0.1, seed=n, where="") for n in (1, 2)]
    for _ in range(1000):
        handle = fuse_module(module, loras)
        assert not torch.equal(module["proj"].weight, original["proj.weight"])
        handle.restore()
    assert_same_tensors(module.state_dict(), original)
