import json
import threading

import pytest
from safetensors.torch import save_file

from tensorweld.core import CancelledError
from tensorweld.core.families import open_model
from tensorweld.core.library import Library, fits, save_folders, saved_folders, scanning, search
from tests.support.adapters import factors


def put(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def comfy(job, tmp_path):
    root = tmp_path / "portable" / "ComfyUI"
    (root / "comfy").mkdir(parents=True)
    put(root / "models/diffusion_models/flux.safetensors", job.model.read_bytes())
    put(root / "models/loras/styles/Ink v1.5.safetensors", job.lora.read_bytes())
    for elsewhere in (
        "models/upscale_models/x4.pth",
        "custom_nodes/a/b.pt",
        "models/loras/._a.sft",
    ):
        put(root / elsewhere)
    layer = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k"
    metadata = {"ss_output_name": "anna_v3", "modelspec.trigger_phrase": "anna"}
    save_file(factors(layer, 640, 2048, 8)[0], root / "models/loras/anna.safetensors", metadata)
    return root


def test_finds_an_apps_models_and_what_they_are(comfy, job):
    put(comfy / "models/loras/page.safetensors", b"<html>")
    anna, flux, ink, page = Library([comfy.parent]).scan()

    assert (anna.kind, anna.ranks, anna.trigger_words) == ("lora", (8,), ("anna",))
    assert "SDXL" in anna.families and anna.alias == "anna_v3"
    assert flux.kind == "model" and "Flux" in flux.family
    assert (ink.name, ink.folder) == ("Ink v1.5", "ComfyUI/loras/styles")
    assert page.kind == "unreadable" and "web page" in page.problem
    model = open_model(job.model)
    assert [fits(item, model) for item in (anna, ink, page)] == [False, True, None]
    assert search([anna, flux, ink], "LORA flux") == [ink]
    assert search([anna, flux, ink], "anna_v3") == [anna]


@pytest.mark.parametrize(
    ("ending", "content"),
    [
        (".json", json.dumps({"activation text": "ink wash, sumi-e", "preferred weight": 0})),
        (".CIVITAI.info", json.dumps({"trainedWords": ["ink wash,", "sumi-e", 3], "model": []})),
        (".txt", "ink wash, sumi-e\r\n"),
        (".txt", "My ink LoRA.\r\n\r\nTrigger words: ink wash, sumi-e\r\n"),
    ],
)
def test_sidecars_and_previews_are_noticed(comfy, ending, content):
    library = Library([comfy])
    ink = library.scan()[2]
    assert (ink.trigger_words, ink.preview) == ((), None)
    put(ink.path.with_name(ink.name + ending), content.encode("utf-8-sig"))
    preview = put(ink.path.with_name(f"{ink.name}.preview.PNG"))

    ink = library.scan()[2]

    assert (ink.trigger_words, ink.preview, ink.strength) == (("ink wash", "sumi-e"), preview, None)


def test_links_are_followed_once(comfy, job, tmp_path):
    loras, disk = comfy / "models/loras", tmp_path / "disk"
    put(disk / "far.safetensors", job.lora.read_bytes())
    links = {"disk": disk, "up": loras, "self": loras / "self", "gone.safetensors": disk / "gone"}
    for name, target in links.items():
        (loras / name).symlink_to(target)
    library = Library([comfy, disk, tmp_path / "unplugged"])

    assert [item.name for item in library.scan()] == ["anna", "far", "flux", "Ink v1.5"]
    assert loras / "disk" in library.watched
    assert library.unreadable == (tmp_path / "unplugged",)


def test_hugging_face_folders_are_one_item(job, tmp_path):
    from tensorweld.core import convert

    root = tmp_path / "hub"
    convert(job.model, root / "sharded", max_shard_size="200KB")
    put(root / "tuned/adapter_model.safetensors", job.lora.read_bytes())
    put(root / "tuned/adapter_config.json", b'{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    put(root / "sharded/config.json", b"{}")
    found = [(item.path.name, item.kind) for item in Library([root]).scan()]
    assert found == [("sharded", "model"), ("tuned", "lora")]


def test_rows_come_before_headers_and_only_changes_are_read_again(comfy, job, monkeypatch):
    shown = []
    first = Library([comfy]).scan(shown.append)
    assert {item.kind for item in shown[0]} == {"pending"} and shown[-1] == first

    read, described = [], scanning.described
    monkeypatch.setattr(scanning, "described", lambda i: read.append(i.name) or described(i))
    library = Library([comfy])
    assert library.scan() == first
    library.scan(lambda _: pytest.fail("nothing changed"))
    first[0].path.unlink()
    put(comfy / "models/loras/new.safetensors", job.lora.read_bytes())
    assert [item.name for item in library.scan()] == ["flux", "Ink v1.5", "new"]
    assert read == ["new"]


def test_scan_can_be_cancelled_and_folders_are_remembered(comfy):
    save_folders([comfy, comfy])
    assert saved_folders() == [comfy]
    cancel, library = threading.Event(), Library(saved_folders())
    with pytest.raises(CancelledError):
        library.scan(lambda _: cancel.set(), cancel)
    assert "pending" in {item.kind for item in library.items}
