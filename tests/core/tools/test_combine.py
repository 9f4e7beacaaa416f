import copy

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from tensorweld.core import RefusalError
from tensorweld.core.plan.block_weights import BlockWeights
from tensorweld.core.plan.recipe import LoraEntry
from tensorweld.core.tools import Combine, ConvertLora, combine, convert_lora
from tests.core.tools.judging import near
from tests.support.adapters import factors, lycoris_adapter, peft_adapter, weights_of
from tests.support.flux import flux_shapes, random_lora, random_weights
from tests.support.models import (
    DENOISERS,
    build,
    family_of,
    in_layout,
    key_list,
    merged,
    model_of_shapes,
    peft_lora,
    sdxl_all_in_one,
    state_of,
)

LIKE_SDXL = {"sd1", "sd2", "sdxl_refiner"}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6)


def trained(files, model, name="lora", **options):
    """A peft folder, and peft's own fusion of it."""
    tuned = peft_lora(model, **options)
    tuned.save_pretrained(files.home / name)
    return files.home / name, merged(tuned)


def test_ranks_stack_without_cross_terms(files):
    (a, first), (b, second) = factors("fc", 200, 150, 8), factors("fc", 200, 150, 128)
    paths = files.save("a", a | {"fc.alpha": torch.tensor(2.0)}), files.save("b", b)
    model = files.save("model", {"fc.weight": torch.zeros(200, 150)})
    for strengths in [(1, -1), (-0.5, 0)]:
        entries = tuple(map(LoraEntry, paths, strengths))
        report = combine(Combine(loras=entries, output=files.out, force=True))

        exact = strengths[0] * first / 4 + strengths[1] * second
        assert (files.fused(model, files.out)["fc.weight"] - exact).norm() < 1e-6 * exact.norm()
        assert [layer.rank for layer in report.layers] == [136 if strengths[1] else 8]


def test_compressing_equals_the_exact_svd(files):
    (a, first), (b, second) = factors("fc", 90, 70, 8), factors("fc", 90, 70, 12)
    a["fc.lora_up.weight"] *= 1e4
    a["fc.lora_down.weight"] /= 1e4
    entries = (LoraEntry(files.save("a", a), 0.7), LoraEntry(files.save("b", b), -0.3))

    report = combine(Combine(loras=entries, rank=5, output=files.out))

    u, s, vt = torch.linalg.svd(0.7 * first - 0.3 * second)
    fused = files.fused(files.save("model", {"fc.weight": torch.zeros(90, 70)}), files.out)
    torch.testing.assert_close(fused["fc.weight"], (u[:, :5] * s[:5] @ vt[:5]).float())
    assert report.error == near(s[5:].norm() / s.norm(), rel=1e-5)


@pytest.mark.parametrize("name", sorted(set(map(family_of, DENOISERS)) - LIKE_SDXL))
def test_every_family_converts_there_and_back(files, name):
    model = build(name)
    lora, expected = trained(files, model)
    own, kohya = files.save("model", state_of(model)), files.home / "kohya.safetensors"

    convert_lora(ConvertLora(lora=lora, to="kohya", model=own, output=kohya))
    convert_lora(ConvertLora(lora=kohya, to="peft", model=own, output=files.out))

    assert_close(files.fused(own, kohya), expected)
    assert_close(files.fused(own, files.out), expected)
    for source, to, result in [(lora, "kohya", kohya), (kohya, "peft", files.out)]:
        alone = files.home / f"{to}-alone.safetensors"
        try:
            convert_lora(ConvertLora(lora=source, to=to, family=name, output=alone))
        except RefusalError as refusal:
            assert "--model" in refusal.remedy
        else:
            assert_close(load_file(alone), load_file(result))


@pytest.mark.parametrize("name", ["flux1", "sd3", "sd1", "wan", "z_image", "qwen_image"])
def test_converts_without_a_model_and_diffusers_loads_it(files, name):
    model = build(name)
    lora, expected = trained(files, model, target_modules=r".*\.(to_q|to_v|to_out\.0|net\.2)")
    native, kohya = files.save("native", in_layout(state_of(model), "native")), files.home / "k.sft"

    convert_lora(ConvertLora(lora=lora, to="kohya", family=name, output=kohya))
    convert_lora(ConvertLora(lora=kohya, to="peft", family=name, output=files.out))

    assert_close(files.fused(native, kohya), in_layout(expected, "native"))
    assert_close(fused_by_diffusers(model, files.out), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("ending", ["lora_down.weight", "dora_scale"])
def test_a_copied_tensor_that_is_not_finite_is_refused_by_name(files, dtype, value, ending):
    model, key = files.save("model", {"a.weight": torch.ones(6, 8)}), f"lora_unet_a.{ending}"
    lora = {"lora_unet_a.lora_up.weight": torch.ones(6, 2), key: torch.ones(6, 1)}
    lora["lora_unet_a.lora_down.weight"] = torch.ones(2, 8)
    lora[key] = lora[key].to(dtype)
    lora[key][:2, 0] = torch.tensor([-1.0, 1.0]) * torch.finfo(dtype).max
    fine = files.home / "fine.safetensors"
    convert_lora(ConvertLora(lora=files.save("good", lora), to="comfy", model=model, output=fine))
    assert any(torch.equal(each, lora[key]) for each in load_file(fine).values())

    lora[key][-1, -1] = value
    job = ConvertLora(lora=files.save("bad", lora), to="comfy", model=model, output=files.out)
    with pytest.raises(RefusalError, match=f"{key} holds NaN or infinity"):
        convert_lora(job)
    assert not files.out.exists()


def fused_by_diffusers(model, path):
    model, tensors = copy.deepcopy(model), load_file(path)
    prefix = next(iter(tensors)).partition(".")[0]
    model.load_lora_adapter(path.parent, weight_name=path.name, prefix=prefix, adapter_name="x")
    loaded = {f"{prefix}.{key.replace('.x.', '.')}" for key in model.state_dict()}
    assert tensors.keys() <= loaded
    model.fuse_lora()
    model.unload_lora()
    return state_of(model)


def test_joined_ranks_get_their_alpha_and_keep_their_bits(files):
    parts = {}
    for name in "qkv":
        module = f"transformer.transformer_blocks.0.attn.to_{name}"
        parts |= factors(module, 64, 64, 4)[0] | {f"{module}.alpha": torch.tensor(4.0)}
    parts = {key: value.half() for key, value in parts.items()}
    lora = files.save("a", parts, {"ss_output_name": "mine", "sshs_model_hash": "stale"})

    convert_lora(ConvertLora(lora=lora, to="kohya", family="flux1", output=files.out))

    joined, name = load_file(files.out), "lora_unet_double_blocks_0_img_attn_qkv"
    downs = [value for key, value in parts.items() if "lora_down" in key]
    assert joined[f"{name}.alpha"] == 12
    assert torch.equal(joined[f"{name}.lora_down.weight"], torch.cat(downs))
    assert joined[f"{name}.lora_up.weight"].dtype == torch.float16
    metadata = safe_open(files.out, "pt").metadata()
    assert metadata["ss_output_name"] == "mine"
    assert "sshs_model_hash" not in metadata


def test_dialects_mix_and_diffusers_reads_the_mixed_ranks(files):
    model = build("flux1")
    native = in_layout(state_of(model), "native")
    first, _ = trained(files, model)
    shapes = {key: value.shape for key, value in native.items()}
    second = files.save("b", random_lora(shapes, size=0.1, where="single_blocks."))
    entries = (LoraEntry(first, 0.8), LoraEntry(second, -0.3))

    report = combine(Combine(loras=entries, family="flux1", output=files.out))

    expected = files.fused(files.save("model", state_of(model)), (first, 0.8), (second, -0.3))
    assert_close(fused_by_diffusers(model, files.out), expected)
    assert ({layer.rank for layer in report.layers}, report.error) == ({2, 6}, 0)


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("to", ["peft", "comfy", "kohya"])
def test_text_encoders_follow_their_strength(files, to, with_model):
    parts = [build(name) for name in ("sdxl", "clip_l", "clip_g", "vae")]
    model = files.save("model", sdxl_all_in_one(*parts))
    lora = factors("lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k", 16, 2048)[0]
    for encoder in ("te1", "te2"):
        lora |= factors(f"lora_{encoder}_text_model_encoder_layers_1_self_attn_k_proj", 32, 32)[0]
    entry = LoraEntry(files.save("a", lora), 0.5, component_strengths={"text": 0.2})

    combine(Combine(loras=(entry,), to=to, model=model if with_model else None, output=files.out))

    assert_close(
        files.fused(model, files.out), files.fused(model, (entry.path, {"*": 0.5, "text": 0.2}))
    )
    assert len(load_file(files.out)) == (6 if to == "peft" else 9)


@pytest.mark.parametrize("options", [{"algo": "loha"}, {"algo": "lokr"}, {"dora_wd": True}])
def test_other_kinds_are_extracted_or_renamed(files, options):
    network = torch.nn.Sequential()
    network.add_module("fc", torch.nn.Linear(48, 40, bias=False))
    lora, model = files.home / "a.safetensors", files.save("model", weights_of(network))
    expected = lycoris_adapter(network, lora, linear_dim=2, linear_alpha=1, **options)
    entries, renamed = (LoraEntry(lora),), files.home / "renamed.safetensors"

    report = combine(Combine(loras=entries, model=model, rank=3, output=files.out))
    convert_lora(ConvertLora(lora=lora, to="comfy", model=model, output=renamed))

    change = expected["fc.weight"] - network.fc.weight.detach()
    error = (files.fused(model, files.out)["fc.weight"] - expected["fc.weight"]).norm()
    assert error.item() == near(torch.linalg.svdvals(change)[3:].norm(), rel=1e-3)
    assert report.error == near(error / change.norm(), rel=1e-2)
    assert_close(files.fused(model, renamed), expected)
    with pytest.raises(RefusalError, match="no exact form"):
        convert_lora(ConvertLora(lora=lora, to="peft", model=model, output=files.home / "x.sft"))
    if "dora_wd" in options:
        with pytest.raises(RefusalError, match="--model"):
            combine(Combine(loras=entries, output=files.home / "x.sft"))


def test_differences_are_carried_or_refused(files):
    model = files.save("model", random_weights(flux_shapes(1, 1), torch.float32))
    lora = factors("transformer.transformer_blocks.0.attn.to_k", 64, 64)[0] | {
        "transformer.transformer_blocks.0.attn.to_k.diff_b": torch.randn(64),
        "transformer.transformer_blocks.0.attn.norm_q.diff": torch.randn(64),
    }
    job = {"lora": files.save("a", lora), "model": model, "output": files.out}

    with pytest.raises(RefusalError, match="cannot hold a whole difference"):
        convert_lora(ConvertLora(**job, to="peft"))
    convert_lora(ConvertLora(**job, to="comfy"))

    assert_close(files.fused(model, files.out), files.fused(model, job["lora"]))


@pytest.mark.parametrize("name", ["hunyuanvideo", "flux1-dev", "sdxl", "z-image"])
def test_published_kohya_layers_get_diffusers_own_names(files, name):
    model = model_of_shapes(shapes := key_list(f"{name}-original"))
    main, lora = model.components[0], {}
    for key in main.keys:
        if len(shapes[key]) == 2 and key.endswith(".weight") and main.block_of(key):
            module = key.removeprefix(main.prefix).removesuffix(".weight").replace(".", "_")
            lora[f"lora_unet_{module}.lora_up.weight"] = torch.ones(shapes[key][0], 1).half()
            lora[f"lora_unet_{module}.lora_down.weight"] = torch.ones(1, shapes[key][1]).half()

    report = convert_lora(ConvertLora(lora=files.save("a", lora), to="peft"), dry_run=True)

    names = {f"{layer.name.partition('.')[2]}.weight" for layer in report.layers}
    assert len(names) >= len(lora) // 2
    assert names <= key_list(f"{name}-diffusers").keys()


def test_one_trainers_loras_combine_whatever_their_family(files):
    name = "lora_unet_joint_blocks_0_context_block_adaLN_modulation_1"
    (a, first), (b, second) = factors(name, 48, 8), factors(name, 48, 8)
    entries = (LoraEntry(files.save("a", a)), LoraEntry(files.save("b", b)))

    with pytest.raises(RefusalError, match=r"last block.*--model"):
        combine(Combine(loras=entries, to="peft", output=files.out))
    combine(Combine(loras=entries, output=files.out))

    joined = load_file(files.out)
    product = joined[f"{name}.lora_up.weight"] @ joined[f"{name}.lora_down.weight"]
    assert_close(product * joined[f"{name}.alpha"] / 4, (first + second).float())


def test_names_that_need_a_model_say_so(files):
    unknown = files.save("a", factors("lora_unet_some_block_0_fc", 8, 8)[0])
    unsure = files.save("b", factors("lora_unet_single_blocks_0_linear1", 56, 8)[0])
    for lora, message in [(unknown, "where its dots belong.*--model"), (unsure, "--family")]:
        with pytest.raises(RefusalError, match=message):
            convert_lora(ConvertLora(lora=lora, to="peft", output=files.out))
    entry = LoraEntry(unsure, block_weights=BlockWeights.parse("0-50%=0"))
    with pytest.raises(RefusalError, match=r"count the model's blocks.*--model"):
        combine(Combine(loras=(entry,), output=files.out))


def test_a_family_that_knows_none_of_the_layers_is_refused(files):
    lora = files.save(
        "a", factors("transformer.single_transformer_blocks.0.proj_mlp", 64, 16, 4)[0]
    )
    with pytest.raises(RefusalError, match="not of Wan"):
        convert_lora(ConvertLora(lora=lora, to="kohya", family="wan", output=files.out))


def test_transposed_layers_of_no_family_stay_the_right_way_round(files):
    model = torch.nn.Sequential()
    model.add_module("fc", Conv1D(8, 8))
    config = LoraConfig(r=2, target_modules=["fc"], fan_in_fan_out=True)
    tuned, output = peft_adapter(model, config, files.home / "a"), files.home / "b"
    entries = (LoraEntry(files.home / "a"),)
    with pytest.raises(RefusalError, match=r"transposed.*--model"):
        combine(Combine(loras=entries, output=output))
    combine(Combine(loras=entries, model=files.save("base", state_of(model)), output=output))
    torch.testing.assert_close(merged(PeftModel.from_pretrained(model, output)), merged(tuned))


def test_a_renamed_ia3_is_still_an_adapter(files):
    layers = torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 12)})
    model, lora = files.save("base", weights_of(layers)), files.home / "a.safetensors"
    expected = lycoris_adapter(layers, lora, algo="ia3")["fc.weight"]
    convert_lora(ConvertLora(lora=lora, to="comfy", model=model, output=files.out))
    torch.testing.assert_close(files.fused(model, files.out)["fc.weight"], expected)


def test_a_renamed_kind_takes_the_dtype(files):
    slots = {f"hada_w{n}_{side}": torch.randn(4, 4) for n in (1, 2) for side in "ab"}
    slots["dora_scale"] = torch.rand(4, 1)
    lora = files.save("a", {f"lora_unet_fc.{slot}": each for slot, each in slots.items()})
    convert_lora(ConvertLora(lora=lora, to="comfy", dtype="bf16", output=files.out))
    expected = {
        f"diffusion_model.fc.{slot}": each if slot == "dora_scale" else each.bfloat16()
        for slot, each in slots.items()
    }
    torch.testing.assert_close(load_file(files.out), expected, rtol=0, atol=0)
