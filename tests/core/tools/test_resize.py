import pytest
import torch
from safetensors.torch import load_file

from tensorweld.core import RefusalError
from tensorweld.core.tools import Resize, resize, resize_curve
from tests.core.tools.judging import near
from tests.support.adapters import factors, lycoris_adapter, weights_of
from tests.support.models import build, merged, peft_lora, state_of


def truncated(change, rank):
    u, s, vt = torch.linalg.svd(change.double().flatten(1), full_matrices=False)
    return (u[:, :rank] * s[:rank] @ vt[:rank]).reshape(change.shape).float()


@pytest.mark.parametrize("use_tucker", [False, True])
def test_equals_the_exact_svd_under_the_same_names(files, use_tucker):
    network = torch.nn.Sequential()
    network.add_module("fc", torch.nn.Linear(48, 40, bias=False))
    network.add_module("conv", torch.nn.Conv2d(12, 20, 3, bias=False))
    base, lora = weights_of(network), files.home / "a.safetensors"
    sizes = {"linear_dim": 8, "linear_alpha": 2, "conv_dim": 6, "conv_alpha": 1}
    tuned = lycoris_adapter(network, lora, use_tucker=use_tucker, **sizes)

    resize(Resize(lora=lora, rank=3, output=files.out))

    expected = {key: base[key] + truncated(tuned[key] - base[key], 3) for key in base}
    torch.testing.assert_close(files.fused(files.save("model", base), files.out), expected)
    assert load_file(files.out).keys() == {key for key in load_file(lora) if "mid" not in key}


def test_curve_foretells_size_and_error(files):
    (a, first), (b, second) = factors("a", 300, 200, 16), factors("b", 100, 400, 8)
    lora = files.save("a", a | b | {"b.alpha": torch.tensor(24.0)})

    curve = resize_curve(Resize(lora=lora))

    values = [torch.linalg.svdvals(each) for each in (first, 3 * second)]
    lost = torch.cat([each[5:] for each in values]).norm() / torch.cat(values).norm()
    assert [point.rank for point in curve[:16]] == list(range(1, 17))
    assert (curve[4].error, curve[15].error) == (near(lost, rel=1e-5), 0)
    for point in (curve[4], next(point for point in curve if point.share == 0.9)):
        job = Resize(lora=lora, rank=point.rank, share=point.share, output=files.out, force=True)
        report = resize(job)
        assert report.error == near(point.error, rel=1e-5)
        assert 0 < files.out.stat().st_size - point.size < 2000
    assert min(layer.share for layer in report.layers) >= 0.9


def test_peft_loads_a_resized_folder(files):
    from peft import PeftModel

    model = build("llama")
    base, tuned = state_of(model), peft_lora(model, r=8, use_rslora=True)
    tuned.save_pretrained(files.home / "big", save_embedding_layers=False)
    full = merged(tuned)

    report = resize(Resize(lora=files.home / "big", share=0.8, output=files.home / "small"))

    result = merged(PeftModel.from_pretrained(model, files.home / "small"))
    assert len({layer.rank for layer in report.layers}) > 1
    for layer in report.layers:
        key = layer.name.removeprefix("base_model.model.") + ".weight"
        expected = base[key] + truncated(full[key] - base[key], layer.rank)
        torch.testing.assert_close(result[key], expected, rtol=0, atol=1e-4)


def test_kinds_with_no_pair_are_refused(files):
    slots = {f"fc.hada_w{n}_{side}": torch.randn(4, 4) for n in (1, 2) for side in "ab"}
    with pytest.raises(RefusalError, match=r"fc is LoHa.*lora merge"):
        resize(Resize(lora=files.save("a", slots), rank=2, output=files.out))


@pytest.mark.parametrize("base", ["/home/alice/llama", r"C:\Users\alice\llama", "meta/llama-3.1"])
def test_one_file_takes_no_local_path_from_the_config(files, base):
    tuned = peft_lora(build("llama"), r=8)
    tuned.peft_config["default"].base_model_name_or_path = base
    tuned.save_pretrained(files.home / "big", save_embedding_layers=False)
    resize(Resize(lora=files.home / "big", rank=2, output=files.out))
    content = files.out.read_bytes()
    assert b"alice" not in content
    assert (base.encode() in content) == ("alice" not in base)


@pytest.mark.parametrize("dry_run", [False, True])
def test_tensors_that_are_carried_along_count_as_no_layer(files, dry_run):
    lora = files.save("a", factors("a", 30, 20, 4)[0] | {"a.dora_scale": torch.ones(30, 1)})
    report = resize(Resize(lora=lora, rank=2, output=files.out), dry_run=dry_run)
    assert [layer.name for layer in report.layers] == ["a"]
    assert dry_run or "a.dora_scale" in load_file(files.out)


def test_a_full_lokr_beside_resized_layers_keeps_its_scale(files):
    model = files.save("base", {"a.weight": torch.zeros(8, 8), "b.weight": torch.zeros(8, 8)})
    lokr = {"lokr_w1": torch.randn(2, 2), "lokr_w2": torch.randn(4, 4), "alpha": torch.tensor(64.0)}
    slots = {f"lycoris_a.{slot}": each for slot, each in lokr.items()} | factors("lycoris_b", 8, 8)[
        0
    ]
    lora = files.save("a", slots, {"ss_network_dim": "16", "ss_network_args": '{"rs_lora": true}'})
    resize(Resize(lora=lora, rank=1, output=files.out))
    expected = 4 * torch.kron(lokr["lokr_w1"], lokr["lokr_w2"])
    torch.testing.assert_close(files.fused(model, files.out)["a.weight"], expected)


def test_a_torch_files_name_is_refused_before_the_work(files):
    peft_lora(build("llama")).save_pretrained(files.home / "big", save_embedding_layers=False)
    with pytest.raises(RefusalError, match="is a safetensors file"):
        resize(Resize(lora=files.home / "big", rank=1, output=files.home / "a.pt"), dry_run=True)
