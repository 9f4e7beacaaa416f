"""What an adapter says about itself, and what counts as one."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from tensorweld.core import RefusalError
from tensorweld.core.adapters import is_adapter, kinds, open_adapter
from tensorweld.core.adapters.kinds import _IN_ORDER
from tensorweld.core.storage import Checkpoint
from tests.support.adapters import KEYLISTS, factors, fused, header_only, key_list


def opened(folder, metadata):
    lora = factors("lora_unet_a", 4, 4, 8)[0] | factors("lora_te2_encoder_block_0", 4, 4, 2)[0]
    lora |= factors("lora_unet_b", 4, 4, 8)[0] | {"lora_unet_c.diff": torch.ones(3)}
    save_file(lora, folder / "ink v1.2.safetensors", metadata)
    return open_adapter(folder / "ink v1.2.safetensors")


def test_summary(tmp_path):
    tags = {"10_ink": {"inkstyle": 40, " portrait": 22, "hat": 3}, "2_more": {"inkstyle": 2}}
    metadata = {
        "ss_tag_frequency": json.dumps(tags),
        "ss_steps": "1200",
        "ss_sd_model_name": "None",
    }

    adapter = opened(tmp_path, metadata)

    assert (adapter.name, adapter.dialect) == ("ink v1.2", "kohya")
    assert (adapter.kinds, adapter.ranks) == (("LoRA", "difference"), (2, 8))
    assert adapter.components == ("denoiser", "t5")
    assert adapter.trigger_words == ("inkstyle", "portrait")
    assert adapter.training == {"Steps": "1200"}


@pytest.mark.parametrize(
    ("metadata", "dialect"),
    [
        ({"ss_network_module": "networks.lora_wan"}, "musubi-tuner"),
        ({"software": '{"name": "ai-toolkit"}'}, "ai-toolkit"),
        ({"ot_branch": "master"}, "OneTrainer"),
        ({"ss_network_module": "lycoris.kohya"}, "LyCORIS"),
    ],
)
def test_the_metadata_names_the_trainer(tmp_path, metadata, dialect):
    assert opened(tmp_path, metadata).dialect == dialect


def test_odd_metadata_stays_plain_text(tmp_path):
    metadata = {
        "ss_tag_frequency": "[" * 100_000,
        "ss_network_args": "[1]",
        "modelspec.trigger_phrase": "ink\x1b[2J,\n wash ,",
    }
    assert opened(tmp_path, metadata).trigger_words == ("ink[2J", "wash")


def test_no_real_model_is_taken_for_an_adapter():
    names = [path.stem for path in KEYLISTS.glob("*.json")] or ["any"]
    assert [name for name in names if is_adapter(header_only(key_list(name)))] == []


def test_a_model_with_a_few_low_rank_layers_is_a_model():
    model = {f"layers.{number}.weight": torch.ones(2, 2) for number in range(9)}
    model |= factors("adaln", 2, 2)[0]
    assert not is_adapter(Checkpoint.from_state_dict(model))
    with pytest.raises(RefusalError, match="use it as the model"):
        open_adapter(model)


def test_nan_is_refused_by_name():
    lora = factors("x", 4, 3)[0]
    lora["x.lora_up.weight"][1, 1] = float("nan")
    with pytest.raises(RefusalError, match=r"x\.lora_up\.weight holds NaN"):
        fused({"x.weight": torch.zeros(4, 3)}, lora)


SUFFIXES = {
    name: f"{name}.weight"
    for name in ["lora_up", "lora_down", "lora_mid", "a1", "a2", "b1", "b2", "bm"]
}
SUFFIXES |= {"oft_R": "oft_R.weight", "ia3_weight": "weight", "lora_bias": "lora_B.bias"}
FORMS = sorted(sorted(form) for kind in _IN_ORDER for form in kind.forms)
SHAPES = st.lists(st.sampled_from([1, 2, 2, 2, 4]), max_size=4) | st.just([2, 2])


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(FORMS), st.sets(st.sampled_from(["dora_scale", "lora_bias"])), st.data())
def test_any_shapes_are_fused_or_refused(form, extras, data):
    base = {"x.weight": torch.randn(data.draw(SHAPES)), "x.bias": torch.randn(2)}
    slots = [*form, *sorted(extras)]
    lora = {f"x.{SUFFIXES.get(slot, slot)}": torch.randn(data.draw(SHAPES)) for slot in slots}
    try:
        result = fused(base, lora)
    except RefusalError:
        return
    assert all(
        result[key].shape == base[key].shape and result[key].isfinite().all() for key in base
    )


def test_the_short_way_to_fit_a_plain_lora_agrees_with_the_long_one():
    shapes = [(4, 2), (2, 4), (2, 6), (4, 0), (0, 6), (4, 2, 1, 1), (2, 6, 1, 1)]
    extras = [{}, {"a.dora_scale": torch.ones(4, 1)}, {"a.lora_up.odd": torch.ones(1)}]
    extras += [{"a.alpha": torch.tensor(alpha)} for alpha in (3.0, torch.nan, [1.0, 2.0])]
    extras += [{"a.on_input": torch.tensor(1.0)}]
    taken = 0
    for up, down, extra, transposed in itertools.product(shapes, shapes, extras, (False, True)):
        pair = {"a.lora_up.weight": torch.ones(up), "a.lora_down.weight": torch.ones(down)}
        [layer] = open_adapter(pair | extra).layers
        for shape in ((4, 6), (4, 4)):
            site = SimpleNamespace(shape=shape, transposed=transposed, may_widen=False)
            if change := kinds.fit_plain(layer, site):
                assert kinds.fit(layer, site) == [change]
                taken += 1
    assert taken == 4
