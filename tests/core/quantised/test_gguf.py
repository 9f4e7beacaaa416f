import subprocess

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import RefusalError, convert, fuse, inspect
from tensorweld.core.storage.codecs import WRITABLE_BLOCKS
from tests.core.quantised.gguf_files import (
    Type,
    llama_cpp,
    permuted,
    read_gguf,
    values_of,
    write_gguf,
    write_llama,
)
from tests.support.flux import exact_update, flux_shapes, random_lora, random_weights
from tests.support.measures import kept_and_noise
from tests.support.models import build

KEY, OTHER = "blocks.0.proj.weight", "blocks.1.proj.weight"
SHAPES = {KEY: (1100, 1024), "blocks.0.norm.weight": (7,), OTHER: (9, 256)}
OWN_FIELDS = ("tensorweld.", "GGUF.kv_count")
LLAMA = {
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def llama_weights():
    layer = {
        "self_attn.q_proj": (256, 256),
        "self_attn.k_proj": (128, 256),
        "self_attn.v_proj": (128, 256),
        "self_attn.o_proj": (256, 256),
        "mlp.gate_proj": (512, 256),
        "mlp.up_proj": (512, 256),
        "mlp.down_proj": (256, 512),
        "input_layernorm": (256,),
        "post_attention_layernorm": (256,),
    }
    shapes = {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
    return random_weights(
        {"model.embed_tokens.weight": (32, 256), "model.norm.weight": (256,)} | shapes
    )


def random_blocks(kind, rows):
    """Any bytes below 60 are a block with finite scales."""
    count, size = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(0).integers(0, 60, (rows, 256 // count * size), np.uint8)


def quantised(folder, weights, label):
    save_file(weights, folder / "wide.safetensors")
    convert(folder / "wide.safetensors", folder / "model.gguf", dtype=label)
    return folder / "model.gguf"


def header_of(path):
    """Every field's and tensor entry's bytes, in order, but for the record of our own jobs."""
    reader = gguf.GGUFReader(path)
    fields = [f for name, f in reader.fields.items() if not name.startswith(OWN_FIELDS)]
    fields += [tensor.field for tensor in reader.tensors]
    return [b"".join(part.tobytes() for part in field.parts) for field in fields]


def test_every_type_reads_as_the_gguf_package_decodes_it(tmp_path):
    tensors = {kind.name: (random_blocks(kind, 5), kind) for kind in gguf.quants._type_traits}
    weight = random_weights({KEY: (5, 256)})[KEY]
    for label in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "F16", "F32"):
        tensors[f"real {label}"] = (weight, Type[label])
    model = write_gguf(tmp_path / "model.gguf", "flux", tensors)
    convert(model, tmp_path / "out.safetensors", dtype="fp32")
    expected = {name: values_of(tensor) for name, tensor in read_gguf(model).items()}
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected, rtol=0, atol=0)
    assert inspect(model).tensors["IQ4_XS"].dtype == "iq4_xs"
    convert(model, tmp_path / "copy.gguf", metadata={"tensorweld.recipe": None})
    assert (tmp_path / "copy.gguf").read_bytes() == model.read_bytes()


@pytest.mark.parametrize("label", WRITABLE_BLOCKS)
@pytest.mark.parametrize(("share", "rounding"), [(0.01, "auto"), (0.01, "best"), (2, "auto")])
def test_fusing_keeps_types_sizes_and_the_update(tmp_path, label, share, rounding):
    model = quantised(tmp_path, random_weights(SHAPES), label)
    stack = [(random_lora(SHAPES, 16, 0.02 * share, where=KEY), 1.0)]
    report = fuse(model, stack, tmp_path / "out.gguf", rounding=rounding)
    before, after = read_gguf(model), read_gguf(tmp_path / "out.gguf")
    assert header_of(tmp_path / "out.gguf") == header_of(model)
    assert after[KEY].tensor_type.name.lower() == label
    assert np.array_equal(after[OTHER].data, before[OTHER].data)
    base, update = values_of(before[KEY]), exact_update(KEY, stack)
    kept, noise = kept_and_noise(values_of(after[KEY]), base, update)
    assert 0.99 <= kept <= 1.01
    assert report.fidelity.noise == pytest.approx(noise, rel=0.01)
    if share > 1:
        assert noise < 0.12
        return
    size = gguf.GGML_QUANT_SIZES[after[KEY].tensor_type][1]
    unit = slice(-2, None) if label == "q6_k" else slice(2)
    old, new = (each[KEY].data.reshape(-1, size)[:, unit] for each in (before, after))
    assert (old == new).all(1).mean() > (0.97 if label == "q8_0" else 0.9999)


@pytest.mark.parametrize("label", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_plain_encoders_are_as_good_as_the_gguf_packages(tmp_path, label):
    weight = random_weights({KEY: (64, 256)}, torch.float32)[KEY]
    weight[0], weight[1], weight[2] = 0, 0.01, weight[2].abs() + 0.1
    ours = values_of(read_gguf(quantised(tmp_path, {KEY: weight}, label))[KEY])
    kind = Type[label.upper()]
    theirs = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (ours - weight).norm() <= 1.001 * (theirs - weight).norm()


@pytest.mark.parametrize("label", ["q4_k", "q5_k", "q6_k"])
def test_k_encoders_are_within_5_percent_of_llama_cpp(tmp_path, label):
    program, weights = llama_cpp("llama-quantize"), llama_weights()
    up, down = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))
    weights[up] *= torch.randn(512, 256, generator=torch.Generator().manual_seed(0)).exp()
    weights[down] = weights[down] / 30 + 0.001
    model = write_llama(tmp_path / "model.gguf", weights, LLAMA, Type.F32)
    command = [program, "--pure", model, tmp_path / "theirs.gguf", label, "1"]
    subprocess.run(command, check=True, capture_output=True)
    convert(model, tmp_path / "ours.gguf", dtype=label)
    exact, ours, theirs = (read_gguf(tmp_path / f"{n}.gguf") for n in ("model", "ours", "theirs"))
    for name in (f"blk.0.{each}.weight" for each in ("attn_q", "ffn_up", "ffn_down")):
        assert ours[name].tensor_type == theirs[name].tensor_type == Type[label.upper()]
        errors = [
            (values_of(each[name]) - values_of(exact[name])).norm() for each in (ours, theirs)
        ]
        assert errors[0] <= 1.05 * errors[1]


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.F16])
def test_llama_names_and_row_order_are_undone_and_redone(tmp_path, kind):
    weights = llama_weights()
    model = write_llama(tmp_path / "model.gguf", weights, LLAMA, kind)
    convert(model, tmp_path / "out.safetensors", dtype="bf16")
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), weights, atol=1e-3, rtol=0)

    key = "model.layers.0.self_attn.k_proj.weight"
    lora = random_lora({key: (128, 256)}, 4, 0.005, where="")
    peft = {k.replace("diffusion_model.", "base_model.model."): t for k, t in lora.items()}
    fuse(model, [peft], tmp_path / "out.gguf")
    before, after = read_gguf(model), read_gguf(tmp_path / "out.gguf")
    name = "blk.0.attn_k.weight"
    assert [n for n in before if not np.array_equal(before[n].data, after[n].data)] == [name]
    assert header_of(tmp_path / "out.gguf") == header_of(model)
    update = permuted(exact_update(key, [(lora, 1)]), 2)
    assert kept_and_noise(values_of(after[name]), values_of(before[name]), update)[1] < 0.05


def test_a_type_that_cannot_be_written_is_replaced_with_notice(tmp_path):
    tensors = dict.fromkeys((KEY, OTHER), (random_blocks(Type.Q2_K, 100), Type.Q2_K))
    model = write_gguf(tmp_path / "model.gguf", "flux", tensors)
    loras, out = [random_lora({KEY: (100, 256)})], tmp_path / "out.gguf"
    planned = fuse(model, loras, out, dry_run=True)
    assert any("will be q4_k: 14.4 KB instead of 8.4 KB" in note for note in planned.notes)
    fuse(model, loras, out)
    assert out.stat().st_size == planned.size
    assert [tensor.tensor_type for tensor in read_gguf(out).values()] == [Type.Q4_K, Type.Q2_K]


def test_a_reshaped_tensor_is_patched_in_its_true_shape(tmp_path):
    shapes = {KEY: (64, 20)}
    tensors = {KEY: (random_weights(shapes)[KEY].reshape(5, 256), Type.Q8_0)}
    field = f"comfy.gguf.orig_shape.{KEY}"
    model = write_gguf(
        tmp_path / "model.gguf", "sd1", tensors, lambda w: w.add_array(field, (64, 20))
    )
    stack, out = [(random_lora(shapes, 4, 0.01), 1.0)], tmp_path / "out.gguf"
    fuse(model, stack, out)
    assert header_of(out) == header_of(model)
    moved = values_of(read_gguf(out)[KEY]) - values_of(read_gguf(model)[KEY])
    torch.testing.assert_close(
        moved.reshape(64, 20).double(), exact_update(KEY, stack), atol=1e-3, rtol=0
    )


def test_wide_flux_goes_straight_to_gguf_and_changes_layout_without_loss(tmp_path):
    shapes = flux_shapes(1, 1, 256) | {"patch.weight": (8, 4, 2, 8, 8), "head.modulation": (6, 256)}
    weights, stack = random_weights(shapes), [(random_lora(shapes, 8, 0.001), 1.0)]
    save_file(weights, tmp_path / "wide.sft", {"config": '{"a": 1}'})
    out = tmp_path / "out.gguf"
    fuse(tmp_path / "wide.sft", stack, out, dtype="q4_k", keep_wide=["linear2"])
    fields, tensors = gguf.GGUFReader(out).fields, read_gguf(out)
    assert fields["general.architecture"].contents() == "flux"
    assert fields["config"].contents() == '{"a": 1}'
    assert {name: tuple(tensor.shape[::-1]) for name, tensor in tensors.items()} == shapes
    key = "double_blocks.0.img_attn.qkv.weight"
    types = {
        key: Type.Q4_K,
        "img_in.weight": Type.BF16,
        "single_blocks.0.linear2.weight": Type.BF16,
    }
    types |= dict.fromkeys(("img_in.bias", "patch.weight", "head.modulation"), Type.F32)
    assert {name: tensors[name].tensor_type for name in types} == types
    kept, noise = kept_and_noise(values_of(tensors[key]), weights[key], exact_update(key, stack))
    assert 0.99 <= kept <= 1.01
    assert noise < 1.5

    convert(out, tmp_path / "split.gguf", layout="diffusers")
    part = read_gguf(tmp_path / "split.gguf")["transformer_blocks.0.attn.to_k.weight"]
    assert np.array_equal(part.data, tensors[key].data[256:512])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "cut short"),
        (lambda data: data[:60], "within its header"),
        (lambda data: data[:4] + bytes([0, 0, 0, 3]) + data[8:], "big-endian"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "lists over"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "over the limit"),
    ],
)
def test_damaged_files_are_refused(tmp_path, damage, message):
    model = write_gguf(tmp_path / "model.gguf", "flux", {KEY: (torch.ones(4, 32), Type.Q8_0)})
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(RefusalError, match=f"model.gguf: .*{message}"):
        inspect(model)


def test_jobs_that_no_loader_could_use_are_refused(tmp_path):
    model = write_llama(tmp_path / "model.gguf", llama_weights(), LLAMA, Type.Q8_0)
    save_file(llama_weights(), tmp_path / "llama.sft")
    save_file({KEY: torch.full((64, 64), torch.inf)}, tmp_path / "broken.sft")
    odd = write_gguf(tmp_path / "odd.gguf", "flux", {KEY: (random_blocks(Type.Q8_K, 1), Type.Q8_K)})
    for source, name, dtype, message in [
        (model, "out.safetensors", "keep", "only a GGUF file can hold q8_0"),
        (model, "out.gguf", "fp8", "GGUF has no type fp8"),
        (model, "out", "bf16", "no config.json or tokenizer"),
        (tmp_path / "llama.sft", "out.gguf", "q8_0", "convert_hf_to_gguf"),
        (tmp_path / "broken.sft", "out.gguf", "q8_0", "NaN or infinity"),
        (odd, "out.gguf", "keep", "Q8_K"),
    ]:
        with pytest.raises(RefusalError, match=message):
            convert(source, tmp_path / name, dtype=dtype)
        assert not (tmp_path / name).exists()


def test_a_layer_that_llama_cpp_scales_is_refused(tmp_path):
    tensors = {
        "blk.0.ffn_up.weight": (torch.ones(4, 32), Type.Q8_0),
        "blk.0.ffn_up.scale": (torch.tensor([0.01]), Type.F32),
    }
    with pytest.raises(RefusalError, match=r"blk\.0\.ffn_up\.scale"):
        inspect(write_gguf(tmp_path / "model.gguf", "qwen3", tensors))


def test_a_scalar_gets_the_axis_that_comfyui_gguf_needs(tmp_path):
    weights = random_weights({KEY: (64, 64)}) | {"gain": torch.tensor(1.5).bfloat16()}
    gain = read_gguf(quantised(tmp_path, weights, "q8_0"))["gain"]
    assert gain.shape.tolist() == [1]
    assert gain.data.tolist() == [1.5]


def test_edits_reach_general_entries_and_spare_numbers(tmp_path):
    save_file(random_weights({KEY: (64, 64)}), tmp_path / "wide.sft", {"general.type": "adapter"})
    convert(tmp_path / "wide.sft", tmp_path / "a.gguf", metadata={"general.name": "Mine"})
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert fields["general.name"].contents() == "Mine"
    assert "general.type" not in fields
    model = write_llama(tmp_path / "llama.gguf", llama_weights(), LLAMA, Type.Q8_0)
    with pytest.raises(RefusalError, match=r"llama\.block_count.*not text"):
        convert(model, tmp_path / "b.gguf", metadata={"llama.block_count": "3"})


@pytest.mark.parametrize("name", ["vae", "clip_l"])
def test_a_part_that_llama_cpp_cannot_convert_is_not_sent_there(tmp_path, name):
    build(name).save_pretrained(tmp_path / "part")
    with pytest.raises(RefusalError, match=r"\.safetensors") as refused:
        convert(tmp_path / "part", tmp_path / "out.gguf")
    assert "convert_hf_to_gguf" not in str(refused.value)
