import json

import torch

from tensorweld.core import convert
from tensorweld.core.tools import Compare, compare
from tests.core.tools.judging import near
from tests.support.flux import flux_shapes, random_weights
from tests.support.models import converted_by_diffusers, in_layout, prefixed


def test_layouts_prefixes_and_wider_types_are_no_difference(files):
    base = random_weights(flux_shapes(hidden=32))
    other = {k: v.float() for k, v in converted_by_diffusers("flux1", base, None).items()}
    other["transformer_blocks.0.attn.to_k.weight"] = base["double_blocks.0.img_attn.qkv.weight"][
        32:64
    ]
    paths = files.save("a", prefixed("model.diffusion_model.", base)), files.save("b", other)

    for first, second in (paths, paths[::-1]):
        found = compare(Compare(first=first, second=second))
        assert (found.same, found.error) == (True, 0)
    assert found.tensors.keys() == other.keys()


def test_every_kind_of_difference_is_named(files):
    base = random_weights(flux_shapes(1, 1), torch.float32)
    key, other = "double_blocks.0.img_attn.qkv.weight", {k: v.clone() for k, v in base.items()}
    other[key][70:80] += torch.randn(10, 64)
    other["img_in.weight"] = torch.zeros(64, 128)
    other["txt_in.bias"][0] = torch.nan
    base["img_in.bias"][0] = other["img_in.bias"][0] = torch.nan
    base |= {"ids": torch.tensor([2**60, 1]), "ours": torch.ones(1), "marker": torch.ones(0)}
    other |= {"ids": torch.tensor([2**60 + 1, 1]), "new": torch.ones(1), "marker": torch.ones(0)}
    second = files.save("b", in_layout(other, "diffusers"))

    found = compare(Compare(first=files.save("a", base), second=second))

    change = (other[key] - base[key]).double()
    assert set(found.changed) == {key, "txt_in.bias", "ids"}
    assert (found.same, found.only_in_first, found.only_in_second) == (False, ("ours",), ("new",))
    assert found.shapes == {"img_in.weight": ((64, 64), (64, 128))}
    assert found.tensors[key].error == near(change.norm() / base[key].double().norm())
    assert found.tensors[key].largest == near(change.abs().max())
    assert (found.tensors[key].differing, found.tensors["txt_in.bias"].not_finite) == (640, 1)
    assert json.loads(found.to_json())["second"] == "b.safetensors"


def test_tolerance_admits_quantisation(files):
    first = files.save("a", random_weights(flux_shapes(1, 1)))
    convert(first, second := files.home / "b.gguf", dtype="q8_0")

    exact, loose = (compare(Compare(first=first, second=second, tolerance=t)) for t in (0, 0.01))

    assert (exact.same, loose.same) == (False, True)
    assert exact.tensors["single_blocks.0.linear1.weight"].dtypes == ("bf16", "q8_0")
