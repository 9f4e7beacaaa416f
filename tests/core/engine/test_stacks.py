import pytest
import torch

from tensorweld.core import fuse_state_dict


@pytest.mark.parametrize("norm_axis", [0, 1])
def test_thirty_doras_each_see_the_ones_before(norm_axis, device):
    # Recomputing the earlier ones for each would take 2³⁰ steps.
    torch.manual_seed(0)
    base = torch.randn(12, 8)
    expected, stack = base.double(), []
    for _ in range(30):
        up, down = torch.randn(12, 2) * 0.3, torch.randn(2, 8) * 0.3
        scale = torch.rand_like(base.sum(norm_axis, keepdim=True)) + 2
        lora = {"w.lora_up.weight": up, "w.lora_down.weight": down, "w.dora_scale": scale}
        stack.append((lora, 0.3))
        moved = expected + up.double() @ down.double()
        expected += 0.3 * (moved * scale / moved.norm(dim=norm_axis, keepdim=True) - expected)
    fused = fuse_state_dict({"w.weight": base.to(device)}, stack)["w.weight"]
    torch.testing.assert_close(fused.cpu(), expected.float())
