"""A GGUF file's tensors, under their usual names and in their true shapes."""

from __future__ import annotations

from functools import cache
from math import prod
from pathlib import Path

from ...dtypes import DType
from ...errors import RefusalError, naming_file, refusing_os_errors
from ...geometry import Mosaic, Shape
from ..checkpoint import Checkpoint, WeightSet
from ..codecs import BlockCodec, foreign
from ..faults import cut_short, damaged
from ..tensors import CODES, AssembledTensor, FileTensor, InputFile, QuantisedTensor, Stored
from . import llama_names
from .header import Entry, Header, read_header

TRUE_SHAPE = "comfy.gguf.orig_shape."
PLAIN_TYPES = {
    DType.F32: 0,
    DType.F16: 1,
    DType.I8: 24,
    DType.I16: 25,
    DType.I32: 26,
    DType.I64: 27,
    DType.F64: 28,
    DType.BF16: 30,
}
_PLAIN_BY_NUMBER = {number: dtype for dtype, number in PLAIN_TYPES.items()}


def open_gguf(path: Path) -> Checkpoint:
    file = InputFile.at(path)
    with naming_file(path), refusing_os_errors(path, "read it"):
        with path.open("rb") as stream:
            header, start = read_header(stream)
        _check_kind(header)
        tensors = {
            llama_names.usual_name(header.architecture, name): _tensor(header, entry, file, start)
            for name, entry in header.entries.items()
        }
        if len(tensors) < len(header.entries):
            raise damaged("it holds a tensor under both llama.cpp's name and transformers'")
    config = None
    if llama_names.is_language_model(header):
        config = {"tie_word_embeddings": "output.weight" not in header.entries}
    weights = WeightSet(metadata=header.texts, config=config, gguf=header)
    return Checkpoint(path, tensors, (weights,), (file,))


def _check_kind(header: Header) -> None:
    if header.value("split.count") not in (None, 0, 1):
        raise RefusalError(
            "this is one part of a split GGUF",
            remedy="Join the parts with llama-gguf-split --merge.",
        )
    if header.value("general.type") == "adapter":
        raise RefusalError(
            "this is a llama.cpp adapter", remedy="Use the PEFT LoRA that it was converted from."
        )
    for name in header.entries:
        if _is_weight_scale(header, name):
            raise foreign.unknown("scales beside GGUF blocks", name)


def _is_weight_scale(header: Header, name: str) -> bool:
    """llama.cpp multiplies a layer's output by its `.scale`, so an update would be scaled too."""
    if not name.endswith(".scale"):
        return name.endswith((".weight_scale", ".scale_weight"))
    weight = name.removesuffix("scale") + "weight"
    takes_adapters = llama_names.usual_name(header.architecture, weight) != weight
    return takes_adapters and weight in header.entries


def _tensor(header: Header, entry: Entry, file: InputFile, start: int) -> Stored:
    shape, offset = _true_shape(header, entry), start + entry.offset
    heads = llama_names.interleaved_heads(header, entry.name)
    rows = Mosaic.whole("", shape, _PLAIN_BY_NUMBER.get(entry.type, DType.F32))
    codec = None if entry.type in _PLAIN_BY_NUMBER else _codec(entry.type)
    if codec and (not entry.shape or entry.shape[-1] % codec.count):
        raise damaged(
            f"{entry.name} is {list(entry.shape)}, which is not whole {codec.label} blocks"
        )
    size = (codec or rows.dtype).nbytes(rows.size)
    if offset + size > file.size:
        raise cut_short(file.size, f"but {entry.name} reaches {offset + size:,}")
    stored: Stored = FileTensor(
        (size,) if codec else shape, DType.U8 if codec else rows.dtype, file, offset
    )
    if heads and size:
        rows = llama_names.interleave(rows, heads, undo=True)
        moved = codec.moved_bytes(rows) if codec else rows
        if moved is None:
            raise damaged(f"the rows of {entry.name} are not whole blocks")
        stored = AssembledTensor(moved, {"": stored})
    return QuantisedTensor(shape, codec, {CODES: stored}) if codec else stored


def _true_shape(header: Header, entry: Entry) -> Shape:
    shape = header.value(TRUE_SHAPE + entry.name)
    if shape is None:
        return entry.shape
    is_shape = isinstance(shape, tuple) and all(type(n) is int and n > 0 for n in shape[:33])
    if not is_shape or len(shape) > 32 or prod(shape) != prod(entry.shape):
        raise damaged(f"{TRUE_SHAPE}{entry.name} does not fit the tensor's {list(entry.shape)}")
    return shape


@cache
def _codec(number: int) -> BlockCodec:
    import gguf
    import numpy as np

    name = f"GGUF type {number}"
    try:
        kind = gguf.GGMLQuantizationType(number)
        name, codec = kind.name, BlockCodec.named(kind.name.lower())
        gguf.dequantize(np.zeros(codec.size, np.uint8), kind)
    except (ValueError, NotImplementedError):
        raise foreign.unknown(name, "the gguf package has no decoder for it") from None
    return codec
