import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorweld.app.window.state.keys import KeyIndex
from tensorweld.core.dtypes import DType
from tensorweld.core.geometry import Mosaic
from tests.app.window.driving import drop, text_of, type_into

KEYS = st.lists(st.sampled_from(["a", "b", "0", "1", "10", ""]), min_size=1, max_size=5).map(
    ".".join
)


def leaves(node):
    if node.is_tensor:
        return [node.path]
    return [key for row in range(len(node.entries)) for key in leaves(node.child(row))]


@settings(
    max_examples=30, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(st.sets(KEYS, min_size=40, max_size=150))
def test_the_tree_holds_every_key_once(keys):
    index = KeyIndex(dict.fromkeys(keys, Mosaic((2,), DType.F16, ())))
    assert sorted(leaves(index.root)) == sorted(keys)


def test_rows_give_shape_type_size_and_loras(window, flux):
    drop(window, flux.model, *flux.loras)
    index = window.key_tree.view.keys.find("single_blocks.1.linear2.weight")
    cells = [index.siblingAtColumn(column).data() for column in range(5)]
    assert cells == ["linear2.weight", "64 × 320", "fp32", "81.9 KB", "style, detail"]
    assert index.parent().data() == "single_blocks.1"


def test_filter_lists_in_natural_order_a_page_at_a_time(window, save):
    tensors = {f"layers.{n}.{part}.W": torch.ones(1) for n in range(900) for part in ("up", "down")}
    drop(window, save("long", tensors))
    type_into(window, window.key_tree.filter, "UP .w")
    keys = window.key_tree.view.keys
    assert "900 of 1,800 tensors" in text_of(window.key_tree)
    assert keys.rowCount() < 900
    assert keys.index(10, 0).data() == "layers.10.up.W"
    assert keys.find("layers.899.up.W").row() == 899
    assert not keys.find("layers.0.down.W").isValid()
