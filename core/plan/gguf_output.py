"""Laying out a GGUF file, for llama.cpp or for ComfyUI-GGUF."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count

from ..dtypes import DType
from ..errors import RefusalError
from ..families import Model
from ..geometry import Mosaic, Shape
from ..storage import Checkpoint, WeightSet
from ..storage.codecs import WRITABLE_BLOCKS, BlockCodec
from ..storage.gguf_files import llama_names
from ..storage.gguf_files.header import (
    SUFFIX,
    Entry,
    Header,
    count_field,
    shape_field,
    text_field,
)
from ..storage.gguf_files.opening import PLAIN_TYPES, TRUE_SHAPE
from .casting import FLOAT_TYPES, RESHAPED_ROW, SMALL_TENSOR, Cast, described
from .physical import Output, Piecework, layer_of, size_of
from .plan import OutputFile
from .recipe import Recipe

_MAX_NAME = 127
_FILE_TYPES = {
    "fp32": "ALL_F32",
    "fp16": "MOSTLY_F16",
    "q4_k": "MOSTLY_Q4_K_S",
    "q5_k": "MOSTLY_Q5_K_S",
}
_ALWAYS_FP32 = ("ffn_gate_inp.weight", ".gate.weight", "conv1d.weight")
_GGUF_DTYPES = ("keep", "bf16", "fp16", "fp32", *WRITABLE_BLOCKS)


def writes_gguf(recipe: Recipe, checkpoint: Checkpoint) -> bool:
    """With no output chosen yet, whether only GGUF would do."""
    if recipe.output:
        return recipe.output.suffix.lower() == SUFFIX
    stays = recipe.dtype == "keep" and checkpoint.sets[0].gguf is not None
    return stays or (recipe.dtype in WRITABLE_BLOCKS and checkpoint.path is not None)


def check_gguf(recipe: Recipe, model: Model) -> None:
    """Refuse what GGUF's loaders could not load."""
    source, main = model.checkpoint.sets[0].gguf, model.components[0]
    if recipe.dtype not in _GGUF_DTYPES:
        choices = ", ".join(_GGUF_DTYPES)
        raise RefusalError(f"GGUF has no type {recipe.dtype}", remedy=f"Choose from {choices}.")
    if recipe.sharding or recipe.max_shard_size:
        raise RefusalError("a GGUF is one file, so it has no shards", file=recipe.output)
    if source and llama_names.is_language_model(source):
        if recipe.aoa or recipe.layout not in (None, main.layout):
            raise RefusalError(
                "llama.cpp fixes the names and shapes in a language model's GGUF",
                remedy="Leave out the layout and the AOA program.",
            )
    elif source is None and main.role in ("vae", "clip_l", "clip_g", "clip_h"):
        raise RefusalError(
            f"Tensorweld writes no GGUF of a lone {main.title}",
            file=model.checkpoint.path,
            remedy="End the output's name in .safetensors, with a dtype such as fp16.",
        )
    elif source is None and main.role not in ("denoiser", "other"):
        raise RefusalError(
            f"a GGUF of {main.title} needs the tokenizer that llama.cpp's converter writes",
            file=model.checkpoint.path,
            remedy="Convert it with convert_hf_to_gguf.py, then fuse into that file.",
        )


def with_gguf_types(cast: Cast, recipe: Recipe, checkpoint: Checkpoint) -> Cast:
    """Norms, biases and bare parameters in fp32, which is how the loaders take them."""
    if recipe.dtype == "keep" and checkpoint.sets[0].gguf:
        return cast
    tensors = dict(cast.tensors)
    for key, mosaic in tensors.items():
        if key in cast.encodings or not mosaic.dtype.is_weight:
            continue
        is_matrix = 2 <= len(mosaic.shape) <= 4 and key.endswith("weight")
        if not mosaic.shape:  # ComfyUI-GGUF cannot load a tensor with no axes
            mosaic = mosaic.with_axis(0)
        if not is_matrix or mosaic.size <= SMALL_TENSOR or key.endswith(_ALWAYS_FP32):
            dtype = DType.F32
        else:
            dtype = DType.BF16 if mosaic.dtype.bits == 8 else mosaic.dtype
        tensors[key] = _recast(mosaic, dtype, checkpoint, FLOAT_TYPES.get(recipe.dtype))
    return cast._replace(tensors=tensors)


def _recast(mosaic: Mosaic, dtype: DType, checkpoint: Checkpoint, asked: DType | None) -> Mosaic:
    """Cast without first narrowing to the type that was asked for."""
    own = {checkpoint.tensors[name].dtype for name in mosaic.sources}
    if len(own) == 1 and all(piece.casts == (asked,) for piece in mosaic.pieces):
        pieces = tuple(piece._replace(casts=()) for piece in mosaic.pieces)
        mosaic = Mosaic(mosaic.shape, own.pop(), pieces)
    return mosaic.cast(dtype)


def lay_out_gguf(
    recipe: Recipe, cast: Cast, weights: WeightSet, checkpoint: Checkpoint
) -> tuple[OutputFile, list[str]]:
    """The file, and notes on it."""
    notes: list[str] = []
    source = weights.gguf or _new_header(cast.tensors, notes)
    fields = _fields(source, weights, recipe)
    names = llama_names.stored_names(source) if weights.gguf else {}
    is_language = llama_names.is_language_model(source)
    entries: dict[str, Entry] = {}
    outputs: dict[str, Output] = {}
    gaps = (name for number in count() if (name := f" {number}") not in cast.tensors)
    position = 0
    for key, mosaic in cast.tensors.items():
        name, encoding = names.get(key, key), cast.encodings.get(key)
        old = source.entries.get(name)
        if is_language and old and old.shape != mosaic.shape:
            raise RefusalError(
                f"{key} would grow to {list(mosaic.shape)}, past the GGUF's vocabulary",
                remedy="Fuse into the model's Hugging Face folder, and convert that.",
            )
        if old and (heads := llama_names.interleaved_heads(source, name)):
            mosaic = llama_names.interleave(mosaic, heads)
        codec = encoding.codec if encoding else None
        if isinstance(codec, BlockCodec):
            number, block = codec.number, codec.count
        elif codec is None and mosaic.dtype in PLAIN_TYPES:
            number, block = PLAIN_TYPES[mosaic.dtype], 1
        else:
            raise RefusalError(
                f"{key} is {(codec or mosaic.dtype).label}, which GGUF cannot hold",
                remedy="Choose a GGUF dtype such as q8_0." if codec else "Write safetensors.",
            )
        if len(name.encode()) > _MAX_NAME and not old:
            raise RefusalError(f"the name {name} is over GGUF's limit of {_MAX_NAME} bytes")
        shape = _stored_shape(mosaic, block, old, source.value(TRUE_SHAPE + name))
        if shape != mosaic.shape:
            fields[TRUE_SHAPE + name] = shape_field(mosaic.shape)
        elif source.value(TRUE_SHAPE + name) != shape:
            fields.pop(TRUE_SHAPE + name, None)
        entries[name] = Entry(name, shape, number, position)
        layer = layer_of(key, mosaic, encoding, checkpoint.tensors)
        size = size_of(layer)
        if padding := -size % source.alignment:
            layer[next(gaps)] = Piecework.of_bytes(bytes(padding))
        outputs |= layer
        position += size + padding
    for name in source.entries.keys() - entries.keys():
        fields.pop(TRUE_SHAPE + name, None)
    return OutputFile("", Header(fields, entries, source.version).to_bytes(), outputs), notes


def _stored_shape(mosaic: Mosaic, block: int, old: Entry | None, true_shape: object) -> Shape:
    if old and true_shape == mosaic.shape and old.shape[-1] % block == 0:
        return old.shape
    if block > 1 and mosaic.shape[-1] % block:
        row = RESHAPED_ROW if mosaic.size % RESHAPED_ROW == 0 else block
        return mosaic.size // row, row
    return mosaic.shape


def _new_header(tensors: Mapping[str, Mosaic], notes: list[str]) -> Header:
    import gguf

    main = described(tensors).components[0]
    fields = {"general.quantization_version": count_field(gguf.GGML_QUANT_VERSION)}
    if main.family is None or not main.family.gguf_architecture:
        notes.append("The model has no GGUF architecture that Tensorweld knows, so none is named.")
        return Header(fields)
    return Header({"general.architecture": text_field(main.family.gguf_architecture)} | fields)


def _fields(source: Header, weights: WeightSet, recipe: Recipe) -> dict[str, bytes]:
    """The source's fields, but with the set's metadata as its texts."""
    import gguf

    texts = source.texts
    dropped = texts.keys() - weights.metadata.keys() if weights.gguf else ()
    fields = {name: data for name, data in source.fields.items() if name not in dropped}
    for name, text in weights.metadata.items():
        # A safetensors file's own entries must not pass for ones that GGUF's loaders act on.
        is_reserved = not weights.gguf and name.startswith(("general.", "split.", TRUE_SHAPE))
        if texts.get(name) == text or (is_reserved and name not in recipe.metadata):
            continue
        if name in fields and name not in texts:
            raise RefusalError(
                f"the GGUF's entry {name!r} is not text, so it cannot be edited",
                remedy="Leave it out of the edits.",
            )
        fields[name] = text_field(text)
    if recipe.dtype != "keep":
        kind = _FILE_TYPES.get(recipe.dtype, f"MOSTLY_{recipe.dtype.upper()}")
        fields["general.file_type"] = count_field(gguf.LlamaFileType[kind])
        fields["general.quantization_version"] = count_field(gguf.GGML_QUANT_VERSION)
    return fields
