"""Each parser that we wrote, as a function of bytes, with valid inputs to start from.

A target may raise `RefusalError` and nothing else. It works in a folder of its own.
"""

import json
import os
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import NamedTuple

from tensorweld.core import RefusalError, aoa, convert, fuse, inspect
from tensorweld.core.dtypes import DType
from tensorweld.core.families import catalog, open_model
from tensorweld.core.geometry import Mosaic
from tensorweld.core.library import Item, facts, read_mixes
from tensorweld.core.plan.block_presets import read_weights
from tensorweld.core.plan.blocks import blocks_of
from tensorweld.core.recipes import baked_loras, open_recipe
from tensorweld.core.storage import open_checkpoint
from tensorweld.core.storage.gguf_files import header as gguf
from tensorweld.core.storage.safetensors_format import make_header

SHAPES = {f"stack.{n}.{name}.weight": (8, 4) for n in range(2) for name in ("qk", "mlp")}
FACTORS = {
    "base_model.model.stack.0.qk.lora_A.weight": (2, 4),
    "base_model.model.stack.0.qk.lora_B.weight": (8, 2),
}


class Target(NamedTuple):
    work: Callable
    seeds: list[bytes]


def safetensors(shapes, metadata=None):
    header = make_header(((k, s, DType.F32) for k, s in shapes.items()), metadata or {})
    return header + bytes(4 * sum(map(prod, shapes.values())))


def prepare(folder):
    """Makes the files that the inputs refer to, and keeps the user's settings out of it."""
    os.environ["XDG_CONFIG_HOME"] = str(folder / "config")
    (folder / "peft").mkdir()
    catalog.user_folder().mkdir(parents=True)
    (folder / "m.safetensors").write_bytes(safetensors(SHAPES))
    (folder / "peft/adapter_model.safetensors").write_bytes(safetensors(FACTORS))


def attempt(name, folder, data):
    """Whether the input gave a result."""
    with suppress(RefusalError):
        TARGETS[name].work(folder, data)
        return True
    return False


def _written(path, data):
    path.write_bytes(data)
    return path


def _open_and_plan(path, output="out.safetensors"):
    found = inspect(path)
    found.to_json()
    baked_loras(open_checkpoint(path))
    if found.type == "adapter":
        fuse(path.with_name("m.safetensors"), [path], path.with_name(output), dry_run=True)
    else:
        convert(path, path.with_name(output), dry_run=True)


def _header(folder, data):
    """The length and the data's size are made to fit, or almost no input would get past them."""
    size = 0
    with suppress(Exception):
        ends = (e["data_offsets"][1] for k, e in json.loads(data).items() if k != "__metadata__")
        size = len(bytes(min(max(ends), 1 << 16)))
    content = struct.pack("<Q", len(data)) + data + bytes(size)
    _open_and_plan(_written(folder / "x.safetensors", content))


def _header_seed(shapes, metadata=None, types=()):
    entries = ((k, s, dict(types).get(k, DType.F32)) for k, s in shapes.items())
    return make_header(entries, metadata or {})[8:]


def _gguf(folder, data):
    _open_and_plan(_written(folder / "x.gguf", data + bytes(2048)), "out.gguf")


def _gguf_seed(architecture, name, fields):
    entries = [gguf.Entry(name, (8, 32), 8), gguf.Entry("output_norm.weight", (4,), 0, 288)]
    fields = {"general.architecture": gguf.text_field(architecture), **fields}
    return gguf.Header(fields, {each.name: each for each in entries}).to_bytes()


def _index(folder, data):
    _open_and_plan(_written(folder / "model.safetensors.index.json", data), "out")


def _aoa(folder, data):
    text = data.decode(errors="replace")
    list(aoa.tokens(text))
    program = aoa.parse(text, "x.aoa")
    sources = {key: Mosaic.whole(key, shape, DType.F32) for key, shape in SHAPES.items()}
    remap = aoa.evaluate(program, sources)
    with suppress(RefusalError):
        aoa.evaluate(program, remap.tensors, reverse=True, recorded_shapes=remap.shapes_to_record)


def _family(folder, data):
    path = _written(catalog.user_folder() / "toy.toml", data)
    catalog._load.cache_clear()
    try:
        inspect(folder / "m.safetensors")
        convert(folder / "m.safetensors", folder / "out", layout="diffusers", dry_run=True)
    finally:
        path.unlink()
        catalog._load.cache_clear()


def _recipe(folder, data):
    open_recipe(_written(folder / "x.toml", data))


def _block_weights(folder, data):
    weights = read_weights(data.decode(errors="replace"))
    blocks_of(open_model(folder / "m.safetensors")).multipliers(weights, SHAPES)


def _peft_config(folder, data):
    _written(folder / "peft/adapter_config.json", data)
    inspect(folder / "peft").to_json()
    fuse(folder / "m.safetensors", [folder / "peft"], folder / "out", dry_run=True)


def _sidecar(folder, data):
    names = ("m.safetensors", "m.json", "m.txt")
    for name in names[1:]:
        _written(folder / name, data)
    facts.described(Item(str(folder / names[0]), "m", "", 0, tuple((n, 0, 0) for n in names)))


def _workflow(folder, data):
    read_mixes(_written(folder / "x.json", data))


def _json(value):
    return json.dumps(value).encode()


def _png(kind, data):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I", len(data)) + kind + data + bytes(4)


_RECIPE = {"version": 1, "job": "fuse", "lora": [{"path": "a", "fingerprint": "0"}]}
_TRAINED = {
    "ss_network_args": '{"rs_lora": "True"}',
    "ss_network_dim": "2",
    "ss_tag_frequency": '{"a": {"cat": 3}}',
    "lora_adapter_metadata": '{"r": 2, "lora_alpha": 4}',
}
_SCALED = {"_quantization_metadata": '{"layers": {"a": {"format": "float8_e4m3fn"}}}'}
_PROGRAMS = [
    "stack.$N.qk.** -> layers.$N.q.**, layers.$N.k.**, axis=0",
    "stack.$N.qk.weight, stack.$N.mlp.weight -> j.${2*N+1}, axis=1\n_ -> new",
    "stack.0.qk.weight^T -> a, dtype='bfloat16'\nstack.1.qk.weight -> _",
    "stack.*.mlp.weight -> all, axis=0\nstack.0.qk.weight -> p, permute='[1,0]'",
    "stack.$N.qk.weight -> stack.$N.qk.weight, fused_ffn, axis=0",
]
_FAMILY = f"""title = "Toy"
role = "denoiser"
blocks = ["stack.$N"]
sensitive = ["stack.{{0,1}}.**"]
variants = [{{ title = "XL", when = 'size("stack.0.qk.weight", 0) * 2 > 4 and has("a")' }}]
[layouts.native]
marks = ["stack.0.qk.weight"]
when = 'count("stack.$N") == 2 or under("x")'
[layouts.diffusers]
marks = ["layers.0.q.weight"]
aoa = '{_PROGRAMS[0]}'
[config.derived]
depth = '[count("layers.$N"), numbers("layers.$N"), axes("layers.0.q.weight") // 2]'
"""
_RECIPE_FILE = """version = 1
job = "fuse"
model = { path = "m.safetensors" }
aoa = { text = "a -> b", like = { path = "m.safetensors" } }
output = { path = "o", dtype = "fp8", max_shard_size = "5GB", shard_axes = [{ pattern = "a" }] }
metadata = { remove = ["a"], set = { b = "c" } }
resources = { memory = 100000000, threads = 2 }
[[lora]]
path = "peft"
strength = 0.5
component_strengths = { text = 0.2 }
block_weights = [1, 0.5]
"""
_PEFT = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": False, "peft_version": "0.18"}
_PEFT |= {"alpha_pattern": {"qk": 2, "s.*k": 1}, "rank_pattern": {}, "target_parameters": ["a.b"]}
_API_GRAPH = {
    "1": {"class_type": "UNETLoader", "inputs": {"unet_name": "m"}},
    "2": {
        "class_type": "LoraLoader",
        "inputs": {"model": ["1", 0], "lora_name": "a", "strength_model": 1, "block_vector": "1,0"},
    },
    "3": {"class_type": "KSampler", "inputs": {"model": ["2", 0]}},
}
_EDITOR_GRAPH = {
    "nodes": [
        {"id": 1, "type": "LoraLoader", "mode": 0, "widgets_values": ["a", 0.5, 1]},
        {"id": 2, "type": "Reroute", "inputs": [{"name": "", "link": 1}]},
        {"id": 3, "type": "KSampler", "inputs": [{"name": "model", "link": 2}]},
    ],
    "links": [[1, 1, 0, 2, 0], [2, 2, 0, 3, 0]],
    "definitions": {"subgraphs": [{"id": "s", "nodes": [], "inputs": []}]},
}
_HEADS = {f"llama.attention.head_count{end}": gguf.count_field(2) for end in ("", "_kv")}

TARGETS = {
    "safetensors": Target(
        _header,
        [
            _header_seed(SHAPES, {"tensorweld.recipe": json.dumps(_RECIPE)}),
            _header_seed(FACTORS | {"base_model.model.stack.0.qk.alpha": ()}, _TRAINED),
            _header_seed(
                {"a.weight": (4, 4), "a.weight_scale": ()}, _SCALED, {"a.weight": DType.F8_E4M3}
            ),
        ],
    ),
    "gguf": Target(
        _gguf,
        [
            _gguf_seed("llama", "blk.0.attn_q.weight", _HEADS),
            _gguf_seed("flux", "w", {"comfy.gguf.orig_shape.w": gguf.shape_field([4, 64])}),
        ],
    ),
    "index": Target(_index, [_json({"weight_map": dict.fromkeys(SHAPES, "m.safetensors")})]),
    "aoa": Target(_aoa, [each.encode() for each in _PROGRAMS]),
    "family": Target(_family, [_FAMILY.encode()]),
    "recipe": Target(_recipe, [_RECIPE_FILE.encode()]),
    "block-weights": Target(_block_weights, [b"NAME:1,0.5", b"all=0, stack.0-1=1, mlp=0.5"]),
    "peft-config": Target(_peft_config, [_json(_PEFT)]),
    "sidecar": Target(
        _sidecar,
        [
            _json({"trainedWords": ["a"], "model": {"name": "b"}, "preferred weight": 0.5}),
            _json({"activation text": "a, b", "description": "<p>c &amp; &#100;</p>"}),
            b"Trigger words: a, b",
        ],
    ),
    "workflow": Target(
        _workflow,
        [
            _json(_API_GRAPH),
            _json(_EDITOR_GRAPH),
            b"<lora:a:0.5:1:lbw=1,0>\nSteps: 2, Model: m",
            _png(b"zTXt", b"prompt\0\0" + zlib.compress(_json(_API_GRAPH))),
        ],
    ),
}
