import json
from pathlib import Path

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tensorweld.core import RefusalError
from tensorweld.core.library import Item, Mix, Wanted, parse_mixes, read_mixes, resolve
from tensorweld.core.plan.block_weights import BlockWeights

LIST = "1,0,0,0,0,0,1,1,1,0,0,0"


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("<lora:ink>", Wanted("ink")),
        ("<LoRA: ink v2 : -.5 >", Wanted("ink v2", -0.5)),
        ("<lora:ink:0.3:0.8>", Wanted("ink", 0.8, 0.3)),
        ("<lyco:ink:unet=0.8:te=0>", Wanted("ink", 0.8, 0.0)),
        (f"<lora:ink:1:1:lbw={LIST}>", Wanted("ink", block_weights=BlockWeights.parse(LIST))),
        (f"<lora:ink:1:{LIST}>", Wanted("ink", block_weights=BlockWeights.parse(LIST))),
        ("<lora:ink:1:lbw=all>", Wanted("ink", block_weights=BlockWeights.parse("all=1"))),
    ],
)
def test_tags(tag, expected):
    assert parse_mixes(f"{{red|blue}} cat, {tag}, (sharp:1.2)") == (Mix((expected,)),)


def test_generation_text_names_what_it_cannot_use():
    text = (
        "cat <lora:a:0,8> <lora:b:1:stop=10> <lora:c:1:lbw=MINE>\r\nNegative prompt: <lora:d:1>\r\n"
        "Steps: 20, Model hash: 31e35c80fc, Model: sd_xl_base_1.0, Version: f2"
    )
    [mix] = parse_mixes(text)
    assert (mix.loras, mix.model) == ((Wanted("b"),), "sd_xl_base_1.0")
    for note, cause in zip(mix.notes, ("'0,8'", "stop=10", "MINE"), strict=True):
        assert cause in note


class Editor:
    """Builds a workflow as ComfyUI's editor saves it."""

    def __init__(self):
        self.nodes, self.links = [], []

    def add(self, kind, *values, mode=0, **sources):
        at, inputs = len(self.nodes) + 1, []
        for slot, (name, source) in enumerate(sources.items()):
            link = [len(self.links) + 1, source, int(name == "clip"), at, slot, name.upper()]
            self.links.append(link)
            inputs.append({"name": name, "type": name.upper(), "link": link[0]})
        outputs = [{"type": "MODEL"}, {"type": "CLIP"}]
        node = {"id": at, "type": kind, "mode": mode, "inputs": inputs, "outputs": outputs}
        self.nodes.append(node | {"widgets_values": list(values)})
        return at

    def sample(self, model, clip):
        self.add("KSampler", model=model, positive=self.add("CLIPTextEncode", "cat", clip=clip))

    def text(self, **more):
        return json.dumps({"nodes": self.nodes, "links": self.links, **more})


def test_only_loaders_that_reach_a_sampler_count():
    flow = Editor()
    base = flow.add("CheckpointLoaderSimple", "xl\\base.safetensors")
    a = flow.add("LoraLoader", "a.safetensors", 0.8, 0.5, model=base, clip=base)
    off = flow.add("LoraLoader", "bypassed", 1, 1, mode=4, model=a, clip=a)
    rows = [
        {"on": True, "lora": "b", "strength": 0.6, "strengthTwo": None},
        {"on": False, "lora": "unticked", "strength": 1},
    ]
    power = flow.add("Power Lora Loader (rgthree)", {}, *rows, "", model=off, clip=off)
    flow.add("SetNode", "M", model=flow.add("Reroute", model=power))
    level = flow.add("PrimitiveFloat", 0.25)
    last = flow.add(
        "LoraLoader", "c", 1, 1, model=flow.add("GetNode", "M"), clip=power, strength_model=level
    )
    flow.sample(flow.add("ModelSamplingFlux", model=last), clip=power)
    flow.add("LoraLoader", "disconnected", 1, 1, model=base, clip=base)
    flow.sample(flow.add("LoraLoaderModelOnly", "muted", 1, mode=2, model=base), base)

    loras = (Wanted("a.safetensors", 0.8, 0.5), Wanted("b", 0.6), Wanted("c", 0.25, 0.0))
    assert parse_mixes(flow.text()) == (Mix(loras, "xl\\base.safetensors"),)


@pytest.mark.parametrize("is_on", [True, False])
def test_a_switch_chooses_the_branch_and_the_strength(is_on):
    flow = Editor()
    base = flow.add("UNETLoader", "qwen", "default")
    setting = flow.add("PrimitiveBoolean", not is_on, value=flow.add("PrimitiveBoolean", is_on))
    fast = flow.add("LoraLoaderModelOnly", "fast", 1, model=base)
    model = flow.add("ComfySwitchNode", not is_on, on_false=base, on_true=fast, switch=setting)
    low, high = (flow.add("PrimitiveFloat", value) for value in (0.25, 0.75))
    level = flow.add("ComfySwitchNode", is_on, on_false=low, on_true=high)
    model = flow.add("LoraLoaderModelOnly", "ink", 1, model=model, strength_model=level)
    muted = flow.add("LoraLoaderModelOnly", "muted", 1, mode=2, model=base)
    model = flow.add("Any Switch (rgthree)", any_01=muted, any_02=model, any_03=base)
    flow.sample(model, flow.add("CLIPLoader"))

    on, off = (Wanted("fast", 1, 0), Wanted("ink", 0.75, 0)), (Wanted("ink", 0.25, 0),)
    assert parse_mixes(flow.text()) == (Mix(on if is_on else off, "qwen"),)


def test_a_computed_switch_is_named():
    flow = Editor()
    base = flow.add("UNETLoader", "qwen", "default")
    fast = flow.add("LoraLoaderModelOnly", "fast", 1, model=base)
    setting = flow.add("StringContains", True)
    flow.sample(
        flow.add("ComfySwitchNode", True, on_false=base, on_true=fast, switch=setting), base
    )
    [mix] = parse_mixes(flow.text())
    assert not mix.loras and "ComfySwitchNode" in mix.notes[0]


@pytest.mark.parametrize(
    ("values", "proxies", "name"),
    [
        (["outside"], None, "outside"),
        ([None, "outside"], [["3", "seed"], ["-1", "unet_name"]], "outside"),
        ([], [["1", "unet_name"]], "inside"),
    ],
)
def test_a_subgraph_shows_a_value_as_its_own(values, proxies, name):
    inner = Editor()
    base = inner.add("UNETLoader", "inside", "default", unet_name=-10)
    inner.sample(inner.add("LoraLoaderModelOnly", "ink", 1, model=base), inner.add("CLIPLoader"))
    inputs = [{"name": "unet_name", "type": "COMBO"}]
    subgraph = {"id": "uuid", "nodes": inner.nodes, "links": inner.links, "inputs": inputs}
    flow = Editor()
    flow.add("uuid", *values)
    flow.nodes[0]["properties"] = {"proxyWidgets": proxies}
    [mix] = parse_mixes(flow.text(definitions={"subgraphs": [subgraph]}))
    assert mix.model == name


def test_loader_inside_a_subgraph():
    inner = Editor()
    loader = inner.add("LoraLoaderModelOnly", "inside", 0.7, model=-10)
    inner.links.append([9, loader, 0, -20, 0, "MODEL"])
    names = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
    links = [dict(zip(names, link, strict=True)) for link in inner.links]
    inputs = [{"name": "model", "type": "MODEL"}]
    subgraph = {"id": "uuid", "nodes": inner.nodes, "links": links, "inputs": inputs}
    flow = Editor()
    base = flow.add("UNETLoader", "flux", "default")
    flow.sample(flow.add("uuid", model=base), flow.add("DualCLIPLoader"))
    text = flow.text(definitions={"subgraphs": [subgraph]})
    assert parse_mixes(text) == (Mix((Wanted("inside", 0.7, 0.0),), "flux"),)


def wan_pair():
    graph = {}
    for level in ("high", "low"):
        lora = {"model": [level, 0], "lora_name": f"fast_{level}", "strength_model": 1.5}
        graph |= {
            level: {"class_type": "UNETLoader", "inputs": {"unet_name": f"wan_{level}"}},
            f"{level}:1": {"class_type": "LoraLoaderModelOnly", "inputs": lora},
            f"{level}:2": {
                "class_type": "KSamplerAdvanced",
                "inputs": {"model": [f"{level}:1", 0]},
            },
        }
    return graph


@pytest.mark.parametrize("method", ["add_text", "add_itxt"])
@pytest.mark.parametrize("packed", [False, True])
def test_png_gives_a_mix_for_each_model(tmp_path, method, packed):
    info, path = PngInfo(), tmp_path / "out.png"
    getattr(info, method)("prompt", json.dumps(wan_pair()), zip=packed)
    Image.new("RGB", (8, 8)).save(path, pnginfo=info)
    assert read_mixes(path) == tuple(
        Mix((Wanted(f"fast_{level}", 1.5, 0.0),), f"wan_{level}") for level in ("high", "low")
    )


def test_unknown_loader_and_computed_strength_are_named():
    graph = wan_pair()
    graph["high:1"] = {"class_type": "CR Apply LoRA Stack", "inputs": {"model": ["high", 0]}}
    graph["low:1"]["inputs"]["strength_model"] = ["sum", 0]
    graph["sum"] = {"class_type": "MathExpression", "inputs": {"text": "1+1"}}
    high, low = parse_mixes(json.dumps(graph))
    assert high.loras == low.loras == ()
    assert "CR Apply LoRA Stack" in high.notes[0] and "MathExpression" in low.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a cat", "no tag"),
        ('{"nodes": [', "not valid JSON"),
        ('{"nodes": [1]}', "not a ComfyUI workflow"),
        ('{"1": {"class_type": "KSampler", "inputs": {}}}', "no LoRA loader"),
    ],
)
def test_text_without_a_mix(text, cause):
    with pytest.raises(RefusalError, match=cause):
        parse_mixes(text)


def test_names_resolve_by_folder_and_alias_or_are_reported():
    def item(location, kind="lora", **facts):
        return Item(location, Path(location).stem, "", 0, (), kind=kind, **facts)

    items = [
        item("/l/xl/Ink.safetensors"),
        item("/l/flux/ink.safetensors"),
        item("/l/download(3).safetensors", alias="anna_v3"),
        item("/m/ink.safetensors", "model"),
    ]
    names = ("XL\\ink.safetensors", "anna_v3", "ink", "lost")
    found = resolve(Mix(tuple(Wanted(name, 0.8, 0.2) for name in names), "ink"), items)

    assert found.model == items[3].path
    assert [entry.path for entry in found.loras] == [items[0].path, items[2].path]
    assert (found.loras[0].strength, found.loras[0].component_strengths) == (0.8, {"text": 0.2})
    assert [(p.name, len(p.candidates)) for p in found.problems] == [("ink", 2), ("lost", 0)]
