import json
import threading

import pytest
import torch
from safetensors.torch import load_file

from tensorweld.core import CancelledError, RefusalError, convert
from tensorweld.core.plan.recipe import Resources
from tensorweld.core.tools import Extract, extract
from tests.core.tools.judging import near
from tests.support.flux import flux_shapes, random_weights
from tests.support.models import build, in_layout, prefixed, state_of


def planted(base, rank, size=0.01):
    tuned = dict(base)
    for key, weight in base.items():
        if weight.ndim > 1 and key.endswith(".weight"):
            up, down = torch.randn(len(weight), rank), torch.randn(rank, weight[0].numel())
            tuned[key] = weight + size * (up @ down).reshape(weight.shape)
    return tuned


@pytest.mark.parametrize("to", ["kohya", "comfy", "peft"])
def test_planted_update_is_recovered_across_layouts(files, to):
    base = random_weights(flux_shapes(1, 1, hidden=96), torch.float32)
    tuned = planted(base, 16)
    model, other = files.save("base", base), files.save("tuned", in_layout(tuned, "diffusers"))

    report = extract(Extract(base=model, tuned=other, rank=16, to=to, output=files.out))

    torch.testing.assert_close(files.fused(model, files.out), tuned, rtol=0, atol=2e-6)
    assert {layer.rank for layer in report.layers} == {16}
    assert min(layer.share for layer in report.layers) > 0.99999
    assert sorted(path.name for path in files.home.glob(".*")) == []


def test_convolutions_norms_and_biases(files):
    base = in_layout(state_of(build("sd1")), "native")
    tuned = {k: v + 0.1 if v.ndim == 1 else v for k, v in planted(base, 3).items()}
    job = {"base": files.save("base", base), "tuned": files.save("tuned", tuned), "rank": 3}

    without = extract(Extract(**job, output=files.home / "plain.safetensors"))
    report = extract(Extract(**job, differences=True, output=files.out))

    torch.testing.assert_close(files.fused(job["base"], files.out), tuned, rtol=0, atol=2e-6)
    squares = {key: (tuned[key] - base[key]).double().square().sum().item() for key in base}
    lost = sum(squares[key] for key in base if base[key].ndim == 1) / sum(squares.values())
    assert without.share == near(1 - lost, abs=1e-5)
    assert len(without.left_out) == sum(value.ndim == 1 for value in base.values())
    assert report.left_out == ()


def test_a_changed_vae_is_left_out_and_named(files):
    base = prefixed("model.diffusion_model.", random_weights(flux_shapes(1, 1), torch.float32))
    base |= prefixed("vae.", state_of(build("vae")))
    models = {"base": files.save("base", base), "tuned": files.save("tuned", planted(base, 2))}

    report = extract(Extract(**models, rank=2, output=files.out))

    assert all(key.startswith("lora_unet_") for key in load_file(files.out))
    assert "vae.decoder.conv_in" in report.left_out
    assert 0 < report.share < 0.999


def test_share_takes_the_least_rank_that_reaches_it(files):
    left, right = (torch.linalg.qr(torch.randn(rows, 200)).Q for rows in (500, 300))
    slopes = {"steep": 0.7, "flat": 0.98}
    values = {name: slope ** torch.arange(200.0) for name, slope in slopes.items()}
    tuned = {f"{name}.weight": left * each @ right.T for name, each in values.items()}
    base = {key: torch.zeros_like(value) for key, value in tuned.items()}
    base["same.weight"] = tuned["same.weight"] = torch.randn(100, 100)
    models = {"base": files.save("base", base), "tuned": files.save("tuned", tuned)}

    report = extract(Extract(**models, share=0.95, output=files.out))

    assert len(report.layers) == 2
    for layer in report.layers:
        squares = values[layer.keys[0].removesuffix(".weight")].square()
        assert layer.rank == (squares.cumsum(0) < 0.95 * squares.sum()).sum() + 1
        assert layer.share == near(squares[: layer.rank].sum() / squares.sum(), abs=1e-3)


def test_budget_changes_memory_and_not_bytes(files):
    base = {"a.weight": torch.randn(5000, 3000).bfloat16()}
    tuned = {"a.weight": planted(base, 24)["a.weight"].bfloat16()}
    job = {"base": files.save("base", base), "tuned": files.save("tuned", tuned), "rank": 8}
    results = []
    for memory in (64_000_000, 600_000_000):
        resources = Resources(memory=memory)
        report = extract(Extract(**job, output=files.out, force=True, resources=resources))
        assert report.memory.peak["host"] <= memory
        results.append(load_file(files.out))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_quantised_models_are_read_as_their_values(files):
    base = random_weights(flux_shapes(1, 1), torch.float32)
    small, wide = files.home / "base.gguf", files.home / "wide.safetensors"
    convert(files.save("base", base), small, dtype="q8_0")
    convert(small, wide, dtype="fp32")
    tuned = planted(load_file(wide), 4)

    extract(Extract(base=small, tuned=files.save("tuned", tuned), rank=4, output=files.out))

    torch.testing.assert_close(files.fused(wide, files.out), tuned, rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_peft_loads_the_folder_and_gives_the_tuned_logits(files, name):
    from peft import PeftModel

    model, tuned = (build(name, tie_word_embeddings=name == "llama") for _ in range(2))
    with torch.no_grad():
        for index, (key, weight) in enumerate(tuned.named_parameters()):
            if weight.ndim == 2:
                weight += planted({key: weight}, 1 + index % 3, 0.05)[key] - weight
    model.save_pretrained(files.home / "base")
    tuned.save_pretrained(files.home / "tuned")
    models, folder = {each: files.home / each for each in ("base", "tuned")}, files.home / "lora"

    extract(Extract(**models, share=0.999999, embeddings=True, output=folder))

    loaded = PeftModel.from_pretrained(model, folder)
    assert loaded.load_adapter(folder, "again").unexpected_keys == []
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(loaded(tokens).logits, tuned(tokens).logits, rtol=0, atol=1e-4)
    assert json.loads((folder / "adapter_config.json").read_text())["rank_pattern"]


def test_smollm2_is_within_two_percent_of_exact_svd(files):
    from huggingface_hub import hf_hub_download

    try:
        names = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
        states = [load_file(hf_hub_download(name, "model.safetensors")) for name in names]
    except OSError as error:
        pytest.skip(f"SmolLM2-135M cannot be downloaded: {error}")
    keys = [k for k in states[0] if "_proj" in k and k.split(".")[2] in ("0", "15", "29")]
    base, tuned = (
        files.save(n, {k: s[k] for k in keys}) for n, s in zip("ab", states, strict=True)
    )

    report = extract(Extract(base=base, tuned=tuned, rank=32, output=files.out))

    fused = files.fused(base, files.out)
    for layer in report.layers:
        [key] = layer.keys
        change = states[1][key].double() - states[0][key].double()
        error = (fused[key] - states[1][key]).norm()
        assert error <= 1.02 * torch.linalg.svdvals(change)[32:].norm()
        assert layer.error == near(error / change.norm(), abs=1e-3)


def test_refusals_and_cancelling_leave_nothing(files):
    base = {"a.weight": torch.randn(80, 80), "b.weight": torch.randn(8, 8), "c": torch.ones(2)}
    model, tuned = files.save("base", base), files.save("tuned", planted(base, 2))
    broken = files.save("broken", base | {"a.weight": torch.full((80, 80), torch.nan)})
    other = files.save("other", base | {"b.weight": torch.randn(9, 8)})
    before = set(files.home.iterdir())
    for change, message in [
        ({"tuned": model}, "would be empty"),
        ({"tuned": broken}, "broken.safetensors: a.weight holds NaN"),
        ({"tuned": other}, r"b.weight is \[9, 8\] here and \[8, 8\]"),
        ({"output": tuned, "force": True}, "would destroy the input"),
        ({"rank": None}, "a rank or a share"),
        ({"resources": Resources(memory=1)}, "at least 64"),
        ({"share": 90}, "as 0.9"),
        ({"to": "peft", "differences": True}, "cannot hold"),
    ]:
        job = {"base": model, "tuned": tuned, "rank": 2, "output": files.out} | change
        with pytest.raises(RefusalError, match=message):
            extract(Extract(**job))
    cancel, job = threading.Event(), Extract(base=model, tuned=tuned, rank=2, output=files.out)
    with pytest.raises(CancelledError):
        extract(job, cancel=cancel, progress=lambda progress: progress.done and cancel.set())
    assert extract(job, dry_run=True).size == 4 * 2 * (160 + 16)
    assert set(files.home.iterdir()) == before
