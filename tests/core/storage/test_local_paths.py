import base64
import json

import gguf
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, ModularPipeline, UNet2DModel
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

from tensorweld.core import convert, fuse
from tensorweld.core.adapters import open_adapter
from tests.support.jobs import make_job, run_cli
from tests.support.measures import assert_same_tensors
from tests.support.models import build, peft_lora, save_pipeline, state_of

PLACES = ["/home/alice/base", "C:\\Users\\alice\\base", "../alice/base", "runs/alice/base"]


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def files_naming_alice(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"alice" in path.read_bytes()]


@pytest.fixture
def base(tmp_path):
    build("gpt2").save_pretrained(tmp_path / "base")
    GPT2Tokenizer({"a": 0, "b": 1, "ab": 2}, [("a", "b")]).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("dtype", ["keep", "fp16"])
@pytest.mark.parametrize("place", PLACES)
def test_a_model_and_its_tokenizer_load_without_their_paths(base, tmp_path, place, dtype):
    edit(base / "config.json", _name_or_path=place, tower={"_name_or_path": place})
    edit(base / "tokenizer_config.json", name_or_path=place, vocab_file=f"{place}/vocab.json")
    out = tmp_path / "out"
    convert(base, out, dtype=dtype)
    assert not files_naming_alice(out)
    assert AutoTokenizer.from_pretrained(out).encode("abb") == [2, 1]
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert_same_tensors(state_of(loaded), state_of(build("gpt2").to(loaded.dtype)))


def test_files_with_hub_names_or_no_json_keep_their_bytes(base, tmp_path):
    edit(base / "config.json", _name_or_path="openai-community/gpt2", odd=float("nan"))
    edit(base / "tokenizer_config.json", name_or_path="gpt2", eos_token="</s>", vocab_file=None)
    (base / "generation_config.json").write_text("{,")
    convert(base, tmp_path / "out")
    for path in base.glob("*.json"):
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


def test_a_pipeline_loads_without_its_paths(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "base")
    for path in (tmp_path / "base").rglob("*.json"):
        edit(path, _name_or_path=PLACES[0])
    convert(tmp_path / "base", tmp_path / "out")
    assert not files_naming_alice(tmp_path / "out")
    again = DDPMPipeline.from_pretrained(tmp_path / "out")
    assert_same_tensors(again.unet.state_dict(), unet.state_dict())


def test_a_modular_pipeline_loads_its_own_parts(tmp_path):
    base = save_pipeline(tmp_path / "base", vae=build("vae"))
    kind = ["diffusers", "AutoencoderKL"]
    part = {"pretrained_model_name_or_path": PLACES[0], "subfolder": "vae", "type_hint": kind}
    index = {"_class_name": "StableDiffusionXLModularPipeline", "vae": [*kind, part]}
    index["_blocks_class_name"] = "StableDiffusionXLAutoBlocks"
    (base / "modular_model_index.json").write_text(json.dumps(index))
    convert(base, tmp_path / "out")
    assert not files_naming_alice(tmp_path / "out")
    again = ModularPipeline.from_pretrained(tmp_path / "out")
    again.load_components("vae")
    assert_same_tensors(state_of(again.vae), state_of(build("vae")))


def test_a_resized_peft_folder_loads_without_its_path(tmp_path):
    tuned = peft_lora(build("llama"))
    tuned.save_pretrained(tmp_path / "big", save_embedding_layers=False)
    edit(tmp_path / "big" / "adapter_config.json", base_model_name_or_path=PLACES[0])
    assert run_cli("lora", "resize", tmp_path / "big", "--rank", 2, "-o", tmp_path / "out") == 0
    assert not files_naming_alice(tmp_path / "out")
    again, words = (
        PeftModel.from_pretrained(build("llama"), tmp_path / "out"),
        torch.arange(9)[None],
    )
    torch.testing.assert_close(again(words).logits, tuned(words).logits)


KEPT = {
    "modelspec.trigger_phrase": "/\\/\\/\\, d:, ink/wash",
    "modelspec.implementation": "https://example.com/a/b",
    "ss_network_args": '{ "algo":"lora" }',
}
TAGS = {"/home/alice/a/img": {"ink": 9}, "D:\\alice\\img": {"wash": 8, "/\\/\\/\\": 7}}
TRAINED = KEPT | {
    "ss_sd_model_name": "/home/alice/models/flux.safetensors",
    "ss_tag_frequency": json.dumps(TAGS),
    "ot_config": json.dumps({"dirs": ["C:\\Users\\alice\\", "\\\\nas\\alice\\run"], "steps": 5}),
}


@pytest.mark.parametrize(
    "tool", [("resize", "--rank", 2), ("convert", "--to", "comfy", "--family", "flux1")]
)
def test_a_loras_metadata_keeps_its_tags_and_loses_its_folders(tmp_path, tool):
    job, out = make_job(tmp_path), tmp_path / "made"
    save_file(job.factors, job.lora, {k: v for k, v in TRAINED.items() if "trigger" not in k})
    outputs = ("-o", out / "a.safetensors", "--report", out / "a.json")
    assert run_cli("lora", *tool, job.lora, *outputs) == 0
    assert not files_naming_alice(out)
    assert open_adapter(out / "a.safetensors").trigger_words == ("ink", "wash", "/\\/\\/\\")


def test_a_models_metadata_loses_its_folders_but_not_what_was_typed(tmp_path):
    job = make_job(tmp_path, metadata=TRAINED)
    fuse(job.model, [job.lora], job.out, metadata={"typed": "/srv/models/x"})
    with safe_open(job.out, "pt") as file:
        found = file.metadata()
    assert found.items() >= (KEPT | {"typed": "/srv/models/x"}).items()
    assert found["ss_sd_model_name"] == "flux.safetensors"
    assert json.loads(found["ot_config"]) == {"dirs": ["~", "run"], "steps": 5}


def test_a_ggufs_fields_lose_their_folders(tmp_path):
    job, first, second = make_job(tmp_path), tmp_path / "a.gguf", tmp_path / "b.gguf"
    convert(job.model, first, metadata={"quantize.imatrix.file": "/home/alice/flux.imatrix"})
    fuse(first, [job.lora], second)
    assert b"alice" not in second.read_bytes()
    assert gguf.GGUFReader(second).fields["quantize.imatrix.file"].contents() == "flux.imatrix"


JPEG = b"\xff\xd8\xff\xe0" + bytes(range(256)) * 3


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("/r/StableDiffusion favourite, in 3/4 view", None),
        ("/imagine/ a cat w/ a hat", None),
        ("/g/", None),
        pytest.param(base64.b64encode(JPEG).decode(), None, id="a cover image"),
        pytest.param(base64.encodebytes(JPEG).decode(), None, id="a cover image in lines"),
        ("see https://example.com/home/alice/a", None),
        ("merged from /home/alice/a.ckpt", "merged from ~/a.ckpt"),
        ("train --data='C:\\Users\\alice\\cats'", "train --data='~\\cats'"),
        ("/home/alice/a.ckpt at 3/4 strength", "a.ckpt at 3/4 strength"),
        ("D:\\alice\\base, see https://example.com/a", "base, see https://example.com/a"),
        ("/home/alice/a.ckpt\nand/or b", "a.ckpt\nand/or b"),
        ("/home/alice/a.pt, /home/alice/b /srv/alice/c", "a.pt, b c"),
        ("C:\\Users\\Smith, alice\\My Models\\v1.5 final\\a b.ckpt", "a b.ckpt"),
        ("/content/My Drive/alice/10_red hair, hat", "10_red hair, hat"),
    ],
)
def test_text_that_starts_like_a_path_keeps_its_words(tmp_path, text, written):
    job = make_job(tmp_path, metadata={"about": text, "prompt": json.dumps({"text": text})})
    convert(job.model, job.out)
    with safe_open(job.out, "pt") as file:
        found = file.metadata()
    assert found["about"] == json.loads(found["prompt"])["text"] == (written or text)
