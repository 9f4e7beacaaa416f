import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tensorweld.core import RefusalError, convert, fuse, inspect, remap
from tensorweld.core.engine.quantised.exact import Exact
from tests.core.quantised.conventions import CONVENTIONS, E4M3, text_tensor
from tests.support.flux import exact_update, flux_shapes, random_lora, random_weights
from tests.support.measures import assert_same_tensors, kept_and_noise, same_bits

MODULE = "blocks.0.proj"
KEY = f"{MODULE}.weight"
SHAPES = {KEY: (1100, 1056), "blocks.0.norm.weight": (1100,), "blocks.1.proj.weight": (200, 160)}
every_convention = pytest.mark.parametrize("convention", CONVENTIONS.values(), ids=CONVENTIONS)


def uneven_weights(shapes):
    """Rows differ in size, so that a scale on the wrong rows shows."""
    weights = random_weights(shapes)
    for weight in weights.values():
        if weight.dim() == 2:
            weight *= torch.linspace(0.5, 2, len(weight))[:, None]
    return weights


@pytest.fixture
def run(tmp_path):
    def run(tensors, loras=(), metadata=None, program=None, **options):
        save_file(tensors, tmp_path / "model.sft", metadata)
        if program:
            (tmp_path / "map.aoa").write_text(program)
            options["aoa"] = tmp_path / "map.aoa"
        run.report = fuse(tmp_path / "model.sft", loras, run.out, force=True, **options)
        return load_file(run.out)

    run.out = tmp_path / "out.safetensors"
    return run


@every_convention
@pytest.mark.parametrize(("share", "rounding"), [(0.01, "auto"), (0.01, "best"), (3, "auto")])
def test_fusing_keeps_the_update_and_the_convention(run, convention, share, rounding):
    model = convention.quantise(uneven_weights(SHAPES))
    stack = [(random_lora(SHAPES, 16, 0.02 * share, where=MODULE), 0.8)]
    out = run(model, stack, rounding=rounding)

    assert {k: (t.shape, t.dtype) for k, t in out.items()} == {
        k: (t.shape, t.dtype) for k, t in model.items()
    }
    changed = {key for key in model if not same_bits(out[key], model[key])}
    own = (convention.codes, convention.scale, "scale_reciprocal", "weight_zero_point")
    assert changed <= {f"{MODULE}.{name}" for name in own}
    base, fused = convention.decode(model, MODULE), convention.decode(out, MODULE)
    kept, noise = kept_and_noise(fused, base, exact_update(KEY, stack))
    assert 0.99 <= kept <= 1.01
    assert run.report.fidelity.kept == pytest.approx(kept, abs=1e-3)
    assert run.report.fidelity.noise == pytest.approx(noise, rel=0.01)
    assert not run.report.clipped
    stochastic = convention.decode(run(model, stack, rounding="stochastic"), MODULE)
    assert noise < kept_and_noise(stochastic, base, exact_update(KEY, stack))[1]
    if "scale_reciprocal" in convention.encode(MODULE, base):
        assert out[f"{MODULE}.scale_reciprocal"] == 1 / out[f"{MODULE}.scale"]


@every_convention
def test_strength_zero_gives_the_same_tensors_and_wide_types_decode(run, convention):
    shapes = {KEY: (200, 160), "blocks.0.norm.weight": (200,)}
    model = convention.quantise(uneven_weights(shapes))
    assert_same_tensors(run(model, [(random_lora(shapes), 0.0)]), model)
    wide = run(model, dtype="fp32")
    assert wide.keys() == shapes.keys()
    torch.testing.assert_close(
        wide[KEY], convention.decode(model, MODULE).float(), rtol=1e-6, atol=0
    )


@pytest.mark.parametrize(
    ("code", "update", "expected", "scale"), [(96, 0.16, 112, 0.01), (448, 1, 288, 0.02)]
)
def test_the_scale_stays_until_the_range_ends(run, code, update, expected, scale):
    model = {KEY: torch.full((1, 1), code).to(E4M3), f"{MODULE}.scale_weight": torch.tensor(0.01)}
    factors = {"lora_A": torch.ones(1, 1), "lora_B": torch.full((1, 1), float(update))}
    out = run(model, [{f"{MODULE}.{name}.weight": t for name, t in factors.items()}])
    assert out[KEY].item() == expected
    assert out[f"{MODULE}.scale_weight"] == torch.tensor(scale)


@every_convention
def test_scales_follow_a_layout_change_and_come_back(run, convention):
    prefix = "model.diffusion_model."
    model = convention.quantise(uneven_weights(flux_shapes(1, 1, 128)), prefix)
    split = run(model, layout="diffusers")
    assert not any("rounded again" in note for note in run.report.notes)
    qkv = convention.decode(model, f"{prefix}double_blocks.0.img_attn.qkv")
    assert torch.equal(convention.decode(split, "transformer_blocks.0.attn.to_k"), qkv[128:256])
    assert ("scaled_fp8" in split) == (convention.marker is not None)
    assert_same_tensors(
        run(split, layout="native"), {k.removeprefix(prefix): t for k, t in model.items()}
    )


@pytest.mark.parametrize("name", ["comfy-new", "lightx2v", "deepseek", "compressed-zeros"])
def test_joining_and_turning_rounds_again_and_says_so(run, name):
    convention = CONVENTIONS[name]
    weights = uneven_weights({"blocks.a.weight": (96, 160), "blocks.b.weight": (200, 160)})
    weights["blocks.b.weight"] *= 5
    model = convention.quantise(weights)
    program = "blocks.a.weight, blocks.b.weight -> both, axis=0\nboth^T -> blocks.c.weight"
    out = run(model, program=program)
    exact = torch.cat([convention.decode(model, f"blocks.{each}") for each in "ab"]).T
    assert (convention.decode(out, "blocks.c") - exact).norm() < 0.03 * exact.norm()
    assert any("rounded again" in note for note in run.report.notes)


def test_layer_metadata_follows_names_and_goes_with_the_scales(run):
    model = CONVENTIONS["compressed-tensor"].quantise(uneven_weights({KEY: (8, 32)}))
    entry = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    described = {"format_version": "1.0", "layers": {MODULE: entry}}
    metadata = {"_quantization_metadata": json.dumps(described), "config": "{}"}

    def written(**options):
        run(model, metadata=metadata, **options)
        with safe_open(run.out, "pt") as file:
            return file.metadata()

    renamed = json.loads(written(program=f"{KEY} -> new.weight")["_quantization_metadata"])
    assert renamed == described | {"layers": {"new": entry}}
    assert "_quantization_metadata" not in written(dtype="bf16")
    assert written(dtype="fp8")["config"] == "{}"


def test_wide_flux_becomes_comfy_scaled_fp8_at_any_budget(run):
    shapes = flux_shapes(1, 1, 512)
    model, stack = random_weights(shapes), [(random_lora(shapes, 8, 0.0004), 1.0)]
    options = {"dtype": "fp8-scaled", "keep_wide": ["txt_mlp"]}
    out = run(model, stack, **options)
    assert 0.99 <= run.report.fidelity.kept <= 1.01
    module = "single_blocks.0.linear1"
    assert json.loads(bytes(out[f"{module}.comfy_quant"].tolist()))["format"] == "float8_e4m3fn"
    assert out[f"{module}.weight"].float().abs().max() == 448
    assert out[f"{module}.weight_scale"].dtype is torch.float32
    exact = model[f"{module}.weight"].double() + exact_update(f"{module}.weight", stack)
    assert (CONVENTIONS["comfy-new"].decode(out, module) - exact).norm() < 0.028 * exact.norm()
    for wide in ("img_in.weight", "double_blocks.0.txt_mlp.0.weight", f"{module}.bias"):
        assert out[wide].dtype is torch.bfloat16
    assert inspect(run.out).tensors[f"{module}.weight"].dtype == "fp8 scaled"
    assert_same_tensors(run(model, stack, threads=1, memory="64MB", **options), out)


def test_a_folder_keeps_its_config_true(tmp_path):
    convention, folder = CONVENTIONS["deepseek"]._replace(block=(96, 64)), tmp_path / "model"
    model = convention.quantise(uneven_weights({KEY: (200, 160), "blocks.1.up.weight": (96, 64)}))
    settings = {"quant_method": "fp8", "weight_block_size": [96, 64]}
    folder.mkdir()
    save_file(model, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))

    def written(name, **options):
        convert(folder, tmp_path / name, **options)
        config = json.loads((tmp_path / name / "config.json").read_text())
        return load_file(tmp_path / name / "model.safetensors"), config.get("quantization_config")

    wide, config = written("wide", dtype="fp32")
    torch.testing.assert_close(wide[KEY], convention.decode(model, MODULE).float())
    assert config is None
    mixed, config = written("mixed", keep_wide=["up"])
    assert mixed["blocks.1.up.weight"].dtype is torch.bfloat16
    assert config == settings | {"modules_to_not_convert": ["lm_head", "blocks.1.up"]}


def test_stacked_experts_have_scales_within_each_expert(run):
    convention = CONVENTIONS["deepseek"]
    experts = [convention.encode("e", torch.randn(256, 160) * size) for size in (1, 9)]
    model = {
        f"experts.down_proj{ending}": torch.stack([each[f"e.weight{ending}"] for each in experts])
        for ending in ("", "_scale_inv")
    }
    expected = torch.stack([convention.decode(each, "e") for each in experts])
    torch.testing.assert_close(run(model, dtype="fp32")["experts.down_proj"], expected.float())


def _layer(weight, **beside):
    tensors = {name.replace("__", "."): tensor for name, tensor in beside.items()}
    tensors["weight"] = torch.zeros(4, 32).to(weight)
    return {f"{MODULE}.{name}": tensor.clone() for name, tensor in tensors.items()}


ONES, BYTES = torch.ones(4, 1), torch.ones(4, 1, dtype=torch.uint8)
ROTATED = text_tensor({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256})
FOREIGN = {
    "bitsandbytes": _layer(torch.uint8, weight__absmax=ONES),
    "GPTQ": _layer(torch.float16, qweight=BYTES, scales=ONES, g_idx=BYTES),
    "AWQ": _layer(torch.float16, qweight=BYTES, qzeros=BYTES, scales=ONES),
    "NVFP4": _layer(torch.uint8, weight_scale=ONES.to(E4M3), weight_scale_2=ONES),
    "MXFP8": _layer(E4M3, weight_scale=BYTES),
    "MXFP4": {"experts.up_blocks": BYTES.clone(), "experts.up_scales": BYTES},
    "rotated int8": _layer(torch.int8, weight_scale=ONES, comfy_quant=ROTATED),
    "next_year": _layer(E4M3, weight_scale=ONES, comfy_quant=text_tensor({"format": "next_year"})),
    "packed fp4": _layer(torch.int8, weight_scale_inv=BYTES),
    "weight_scale is a stray": _layer(torch.bfloat16, weight_scale=ONES),
    "scale is a stray": _layer(E4M3, scale=ONES),
    "do not divide": _layer(E4M3, weight_scale=torch.ones(3, 5)),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_unknown_quantisations_are_refused_by_name(run, name):
    with pytest.raises(RefusalError, match=f"model.sft: .*{name}"):
        run(FOREIGN[name], dtype="bf16")
    assert not run.out.exists()


def test_a_renamed_tensor_cannot_take_a_scales_name(tmp_path):
    model = CONVENTIONS["lightx2v"].quantise(uneven_weights({KEY: (8, 32), "bias": (8,)}))
    save_file(model, tmp_path / "model.sft")
    (tmp_path / "map.aoa").write_text(f"bias -> {KEY}_scale")
    with pytest.raises(RefusalError, match="both a tensor and another's scale"):
        remap(tmp_path / "model.sft", tmp_path / "map.aoa", tmp_path / "out.sft")


@every_convention
@pytest.mark.parametrize("share", [0.001, 0.03, 0.3])
def test_bounding_the_update_chooses_the_scales_of_a_full_survey(
    run, convention, share, monkeypatch
):
    shapes = {KEY: (2100, 1056)}
    model = convention.quantise(uneven_weights(shapes))
    stack = [(random_lora(shapes, 2, 0.02 * share), -0.8), (random_lora(shapes, 1, 1e-6), 1)]
    bounded = run(model, stack, rounding="nearest")
    bounded = {key: tensor.clone() for key, tensor in bounded.items()}
    monkeypatch.setattr(Exact, "bound", lambda *_: float("inf"))
    assert_same_tensors(run(model, stack, rounding="nearest"), bounded)
    assert not run.report.clipped


def test_fp8_scaled_has_the_layout_in_which_comfyui_finds_the_scales(run):
    native = random_weights(flux_shapes(1, 1, 128))
    expected, split = run(native, dtype="fp8-scaled"), run(native, layout="diffusers")
    assert_same_tensors(run(split, dtype="fp8-scaled"), expected)
    asked = run(split, dtype="fp8-scaled", layout="diffusers")
    assert "transformer_blocks.0.attn.to_k.weight_scale" in asked
    assert any("ComfyUI cannot load" in note for note in run.report.notes)


def test_scales_that_from_pretrained_would_ignore_are_refused(tmp_path):
    model = CONVENTIONS["lightx2v"].quantise(uneven_weights(flux_shapes(1, 1, 128)))
    save_file(model, tmp_path / "model.sft")
    with pytest.raises(RefusalError, match="without its weights' scales"):
        convert(tmp_path / "model.sft", tmp_path / "out", layout="diffusers")
    folder = tmp_path / "as-published"
    folder.mkdir()
    save_file(model, folder / "diffusion_pytorch_model.safetensors")
    (folder / "config.json").write_text('{"dim": 128}')
    convert(folder, tmp_path / "out")
    assert_same_tensors(load_file(tmp_path / "out/diffusion_pytorch_model.safetensors"), model)
