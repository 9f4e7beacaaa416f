"""Standing in for a GPU."""

from tensorweld.core.engine import devices


def cpu_as_card(plan, _name, *, home, roomy):
    """For `in_memory.choose_device`: a card's lanes, cells and batches, on CPU tensors."""
    return devices._gpu_device(plan, "cpu", home, roomy)
