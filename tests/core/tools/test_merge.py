import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import RefusalError, convert
from tensorweld.core.api import merge
from tensorweld.core.plan.block_weights import BlockWeights
from tests.core.tools.judging import near
from tests.support.flux import exact_update, flux_shapes, random_lora, random_weights
from tests.support.measures import assert_accurate, kept_and_noise, same_bits
from tests.support.models import build, in_layout, prefixed, state_of

SHAPES = flux_shapes(1, 2) | {"long.weight": (1100, 1001), "number": ()}


def slerp(a, b, t):
    cosine = (a * b).sum() / (a.norm() * b.norm())
    if cosine.abs() > 0.9995:
        return torch.lerp(a, b, t)
    angle = cosine.acos()
    return (((1 - t) * angle).sin() * a + (t * angle).sin() * b) / angle.sin()


def ties(base, models, weights, density):
    parts = []
    for model, weight in zip(models, weights, strict=True):
        change = (model.float() - base.float()).double()
        floor = change.abs().flatten().topk(max(1, int(density * change.numel()))).values[-1]
        parts.append(weight * change * (change.abs() >= floor))
    agrees = [part.sign() == torch.where(sum(parts) >= 0, 1, -1) for part in parts]
    voters = sum(weight * each.double() for weight, each in zip(weights, agrees, strict=True))
    return base + sum(map(torch.mul, parts, agrees)) / torch.where(voters == 0, 1, voters)


CASES = {
    "mean": ([None, None, None], {}, lambda a, b, c: (a + b + c) / 3),
    "rest": ([None, 0.3], {}, lambda a, b, c: 0.7 * a + 0.3 * b),
    "normalised": ([3, 1], {}, lambda a, b, c: 0.75 * a + 0.25 * b),
    "add-difference": ([None, 0.4], {"base": 2}, lambda a, b, c: a + 0.4 * (b - c)),
    "slerp": ([None, 0.3], {}, lambda a, b, c: slerp(a, b, 0.3)),
    "ties": ([1, 0.5], {"base": 2, "density": 0.3}, lambda a, b, c: ties(c, (a, b), (1, 0.5), 0.3)),
}


@pytest.mark.parametrize("case", CASES)
def test_methods_equal_their_formulas_across_layouts(files, case, device):
    states = [random_weights(SHAPES, torch.bfloat16, seed) for seed in range(3)]
    paths = [files.save("a", states[0]), files.save("b", in_layout(states[1], "diffusers"))]
    paths.append(files.save("c", states[2]))
    weights, options, formula = CASES[case]
    options = options | {"base": paths[2]} if "base" in options else options
    method = "sum" if case in ("mean", "rest", "normalised") else case

    models = list(zip(paths, weights, strict=False))
    merge(models, files.out, method=method, dtype="fp32", device=device, **options)

    expected = {key: formula(*(state[key].double() for state in states)).float() for key in SHAPES}
    torch.testing.assert_close(load_file(files.out), expected, rtol=0, atol=1e-7)


def test_block_weights_loras_and_layout_in_one_pass(files):
    shapes = flux_shapes(1, 2)
    a, b = (random_weights(shapes, torch.float32, seed) for seed in range(2))
    lora, blocks = random_lora(shapes), BlockWeights.parse("single_blocks.0=0, double_blocks=0.5")
    models = [files.save("a", a), (files.save("b", b), 0.4, blocks)]

    merge(models, files.out, loras=[(files.save("l", lora), 0.8)], layout="diffusers")

    result = in_layout(load_file(files.out), "native")
    for key in shapes:
        share = 0 if "single_blocks.0" in key else 0.2 if "double" in key else 0.4
        update = exact_update(key, [(lora, 0.8)])
        assert_accurate(result[key], torch.lerp(a[key].double(), b[key].double(), share) + update)


@pytest.mark.parametrize("method", ["dare", "dare-ties"])
def test_dare_is_unbiased_and_follows_only_its_seed(files, method):
    base = {"a.weight": torch.zeros(3001, 1001), "b.weight": torch.zeros(3001, 1001)}
    paths = [files.save("a", base), files.save("b", {key: base[key] + 1 for key in base})]
    (program := files.home / "turn.aoa").write_text("a.weight^T -> a.weight")

    def run(**options):
        merge(paths, files.out, method=method, density=0.25, force=True, **options)
        return {key: value.clone() for key, value in load_file(files.out).items()}

    result = run()

    assert result["a.weight"].unique().tolist() == [0, 4]
    assert result["a.weight"].mean().item() == near(1, abs=0.005)
    assert not torch.equal(result["a.weight"], result["b.weight"])
    assert torch.equal(run(threads=1, memory="64MB", aoa=program)["a.weight"].T, result["a.weight"])
    assert not torch.equal(run(seed=1)["a.weight"], result["a.weight"])


def test_a_small_weight_is_not_rounded_away(files):
    a = {"w.weight": torch.randn(1024, 1024).bfloat16()}
    b = {"w.weight": (a["w.weight"] + 0.02 * torch.randn(1024, 1024)).bfloat16()}

    merge([files.save("a", a), (files.save("b", b), 0.05)], files.out)

    update = 0.05 * (b["w.weight"].double() - a["w.weight"].double())
    kept, _ = kept_and_noise(load_file(files.out)["w.weight"], a["w.weight"], update)
    assert kept == near(1, abs=0.01)


def test_inpainting_channels_and_index_tensors(files):
    a = in_layout(state_of(build("sd1", in_channels=9)), "native")
    b, c = (in_layout(state_of(build("sd1", seed)), "native") for seed in (1, 2))
    for offset, state in enumerate((a, b, c)):
        state["position_ids"] = torch.arange(77) * (offset + 1)
    paths = [files.save(name, state) for name, state in zip("abc", (a, b, c), strict=True)]

    report = merge(paths[:2], files.out, method="add-difference", base=paths[2])

    result, key = load_file(files.out), "model.diffusion_model.input_blocks.0.0.weight"
    assert_accurate(result[key][:, :4], a[key][:, :4].double() + b[key] - c[key])
    assert same_bits(result[key][:, 4:], a[key][:, 4:])
    assert same_bits(result["position_ids"], torch.arange(77))
    assert all(any(name in note for note in report.notes) for name in (key, "position_ids"))


@pytest.mark.parametrize(("name", "dtype"), [("q.gguf", "q8_0"), ("q.sft", "fp8-scaled")])
def test_quantised_models_merge_as_their_values(files, name, dtype):
    a, b = (random_weights(flux_shapes(1, 1), seed=seed) for seed in range(2))
    small, wide, plain = files.home / name, files.home / "wide.sft", files.save("a", a)
    convert(files.save("b", b), small, dtype=dtype)
    convert(small, wide, dtype="fp32")
    expected = {key: (a[key].float() + value) / 2 for key, value in load_file(wide).items()}
    other = files.save("d", in_layout(a, "diffusers"))

    merge([other, small], files.out, dtype="fp32", layout="native")
    merge([small, plain], kept := files.home / f"kept-{name}")

    torch.testing.assert_close(load_file(files.out), expected)
    convert(kept, wide, dtype="fp32", force=True)
    torch.testing.assert_close(load_file(wide), expected, rtol=0.15, atol=2e-3)


def test_refusals(files):
    a = {name: torch.randn(4, 4) for name in ("a.weight", "b.weight", "c.weight")}
    first, second = files.save("a", a), files.save("b", a | {"c.weight": torch.randn(5, 4)})
    flux = files.save("flux", random_weights(flux_shapes(1, 1)))
    lora = files.save("lora", random_lora(flux_shapes(1, 1)))
    for models, options, message in [
        ([first, second], {}, r"c.weight is \[5, 4\] here and \[4, 4\].*--skip-mismatched"),
        ([first, flux], {}, "only 0 of the 3 tensors"),
        ([flux, lora], {}, "this is a LoRA"),
        ([first], {}, "two or more"),
        ([(first, 1), (first, -1)], {}, "add up to zero"),
        ([first, first], {"method": "add-difference"}, "--base"),
        ([first, first], {"method": "ties", "density": 0}, "density"),
    ]:
        with pytest.raises(RefusalError, match=message):
            merge(models, files.out, **options)
    with pytest.raises(RefusalError, match="would destroy the input"):
        merge([first, second], second, skip_mismatched=True, force=True)
    assert not files.out.exists()
    merge([first, second], files.out, skip_mismatched=True)
    assert same_bits(load_file(files.out)["c.weight"], a["c.weight"])


def test_an_fp64_matrix_is_not_passed_off_as_merged(tmp_path):
    paths = [tmp_path / f"{name}.safetensors" for name in ("first", "second", "out")]
    for value, path in enumerate(paths[:2]):
        wide = torch.full((2, 3), float(value), dtype=torch.float64)
        save_file({"a.weight": wide, "b.weight": wide.float()}, path)
    with pytest.raises(RefusalError, match=r"a\.weight is fp64"):
        merge(paths[:2], paths[2])
    merge(paths[:2], paths[2], skip_mismatched=True)
    assert {k: t.unique().item() for k, t in load_file(paths[2]).items()} == {
        "a.weight": 0,
        "b.weight": 0.5,
    }


def test_a_shared_vae_does_not_make_two_families_one(files):
    vae = prefixed("vae.", in_layout(state_of(build("vae")), "native"))
    models = [
        files.save(
            name,
            prefixed("model.diffusion_model.", in_layout(state_of(build(name)), "native")) | vae,
        )
        for name in ("flux1", "sd3")
    ]
    with pytest.raises(RefusalError, match="same family"):
        merge(models, files.out, skip_mismatched=True)
