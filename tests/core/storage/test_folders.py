import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from tensorweld.core import RefusalError, convert, inspect
from tests.support.measures import assert_same_tensors

INDEX = "model.safetensors.index.json"


@pytest.fixture
def llama(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    )
    model.save_pretrained(tmp_path / "base", max_shard_size="30KB")
    return tmp_path / "base", model.state_dict()


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize("entry", ["", INDEX, "config.json", "model-00002-*"])
def test_any_way_in_opens_the_whole_model(llama, tmp_path, entry):
    base, tensors = llama
    convert(next(base.glob(entry)) if entry else base, tmp_path / "out")
    assert_same_tensors(loaded(tmp_path / "out"), tensors)


def test_shard_size_and_dtype_reach_the_folder(llama, tmp_path):
    base, tensors = llama
    convert(base, tmp_path / "out", dtype="bf16", max_shard_size="10KB")
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert max(sum(t.nbytes for t in shard.values()) for shard in shards) <= 10_000
    assert_same_tensors(loaded(tmp_path / "out"), {k: v.bfloat16() for k, v in tensors.items()})
    convert(base, tmp_path / "out", max_shard_size="1GB", force=True)
    assert [path.name for path in (tmp_path / "out").glob("model*")] == ["model.safetensors"]


def test_a_cache_of_links_gives_real_side_files_and_no_stale_weights(llama, tmp_path):
    base, _ = llama
    wanted = {"chat_template.jinja", "modeling_x.py", "tokenizer.json"}
    for name in (*wanted, "adapter_config.json", "pytorch_model.bin", "model.onnx"):
        (base / name).write_text("{}")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"auto_map": {"X": "modeling_x.X"}}))
    snapshot, blobs = tmp_path / "snapshots/abc", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(sorted(base.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    convert(snapshot, tmp_path / "out", max_shard_size="1GB")
    written = list((tmp_path / "out").iterdir())
    usual = {"config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in written} == wanted | usual
    assert not any(path.is_symlink() for path in written)


def test_a_link_cannot_bring_another_file_into_the_output(llama, tmp_path):
    (tmp_path / "private.txt").write_text("secret")
    (llama[0] / "vocab.txt").symlink_to(tmp_path / "private.txt")
    with pytest.raises(RefusalError, match=r"vocab\.txt: this is a link"):
        convert(llama[0], tmp_path / "out")


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "..\\x", "C:x", "..", 5])
def test_an_index_names_only_files_beside_it(llama, name):
    (llama[0] / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(RefusalError, match="not a file beside it"):
        inspect(llama[0])


def test_a_missing_shard_or_tensor_is_named(llama):
    shard = next(llama[0].glob("model-00002-*"))
    key = min(load_file(shard))
    save_file({"other": torch.ones(1)}, shard)
    with pytest.raises(RefusalError, match=f"{shard.name}: the index expects {key}"):
        inspect(llama[0])
    shard.unlink()
    with pytest.raises(RefusalError, match=f"{shard.name}: cannot open it"):
        inspect(llama[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_opens(llama, tmp_path, encoding):
    base, tensors = llama
    for path in (base / INDEX, base / "config.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    convert(base, tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), tensors)


def test_a_pipeline_keeps_its_sub_folders(tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "base")
    convert(tmp_path / "base", tmp_path / "out")
    again = DDPMPipeline.from_pretrained(tmp_path / "out")
    assert_same_tensors(again.unet.state_dict(), unet.state_dict())
    with pytest.raises(RefusalError, match="several models"):
        convert(tmp_path / "base", tmp_path / "out.safetensors")


def test_only_files_that_loaders_read_reach_the_output(llama, tmp_path):
    base, _ = llama
    (base / "tax").mkdir()
    for name in (
        "passport.jpg",
        "notes.txt",
        "keys.json",
        "train.py",
        "tax/config.json",
        "LICENSE",
    ):
        (base / name).write_text("{}")
    convert(base, tmp_path / "out", max_shard_size="1GB")
    written = {path.name for path in (tmp_path / "out").rglob("*")}
    assert written == {"config.json", "generation_config.json", "model.safetensors", "LICENSE"}


def test_an_output_may_not_shadow_its_input(llama):
    with pytest.raises(RefusalError, match="load this file in place of"):
        convert(llama[0], llama[0] / "model.safetensors")


def test_nested_configs_take_the_new_dtype(llama, tmp_path):
    config = json.loads((llama[0] / "config.json").read_text())
    (llama[0] / "config.json").write_text(
        json.dumps(config | {"text_config": {"dtype": "float32"}})
    )
    convert(llama[0], tmp_path / "out", dtype="float16")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["dtype"] == written["text_config"]["dtype"] == "float16"


def other_values(tensors):
    return {key: tensor + 1 for key, tensor in tensors.items()}


def save_single_file(base, tensors):
    save_file(other_values(tensors), base / "model.safetensors", {"format": "pt"})


def save_under_a_name_of_its_own(base, tensors):
    save_file(other_values(tensors), base / "consolidated.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    config["transformers_weights"] = "consolidated.safetensors"
    (base / "config.json").write_text(json.dumps(config))


def save_pickle_beside_a_variant(base, tensors):
    for path in base.glob("model*"):
        path.unlink()
    torch.save(other_values(tensors), base / "pytorch_model.bin")
    save_file(tensors, base / "model.fp16.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "save", [save_single_file, save_under_a_name_of_its_own, save_pickle_beside_a_variant]
)
def test_of_several_files_the_one_that_transformers_loads_is_read(llama, tmp_path, save):
    base, tensors = llama
    save(base, tensors)
    convert(base, tmp_path / "out")
    assert_same_tensors(loaded(base), other_values(tensors))
    assert_same_tensors(loaded(tmp_path / "out"), other_values(tensors))


def test_diffusers_shards_go_before_a_single_file(tmp_path):
    from diffusers import UNet2DModel

    base = tmp_path / "base"
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    unet.save_pretrained(base, max_shard_size="200KB")
    save_file(other_values(unet.state_dict()), base / "diffusion_pytorch_model.safetensors")
    convert(base, tmp_path / "out.safetensors")
    theirs = UNet2DModel.from_pretrained(base).state_dict()
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), theirs)


def test_a_shard_numbered_without_zeros_opens_the_whole_model(llama, tmp_path):
    base, tensors = llama
    (base / INDEX).write_text((base / INDEX).read_text().replace("-0000", "-"))
    for path in base.glob("model-*"):
        path.rename(base / path.name.replace("-0000", "-"))
    first = next(base.glob("model-1-of-*"))
    assert inspect(first).tensors.keys() == tensors.keys()
    held = load_file(first).keys()
    assert inspect(first.rename(tmp_path / first.name)).tensors.keys() == held


def test_a_sentence_transformers_last_layer_goes_along(llama, tmp_path):
    dense = llama[0] / "2_Dense"
    dense.mkdir()
    (dense / "config.json").write_text("{}")
    save_file({"linear.weight": torch.ones(4, 32)}, dense / "model.safetensors")
    convert(llama[0], tmp_path / "out")
    for path in dense.iterdir():
        assert (tmp_path / "out/2_Dense" / path.name).read_bytes() == path.read_bytes()
