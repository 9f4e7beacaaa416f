"""Reading stored tensors, wherever they live."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import numpy as np

from ..dtypes import DType
from ..errors import RefusalError
from ..geometry import Box, Mosaic, Piece, box_shape, flat_span, row_major_strides
from ..storage import AssembledTensor, FileTensor, MemoryTensor, QuantisedTensor, Stored
from .arrays import Array, as_codes, assign, strided, tensor_codes
from .gather import STRETCH, Sources, gather
from .lane import Codes, Lane

TILE_SLOT, SIDE_SLOT = "tile", "side"
"""A tile's base stays in its slot while the tile is made. Other reads are used at once."""


def read_codes(lane: Lane, tensor: Stored, span: range, slot: str = SIDE_SLOT) -> Array:
    """A row-major span of a tensor, valid until the slot is read into again."""
    dtype = tensor.dtype
    match tensor:
        case FileTensor(file=file, offset=offset):
            place = (file, offset + dtype.nbytes(span.start), dtype.nbytes(len(span)))
            data = lane.reader.held(*place, TILE_SLOT)
            return as_codes(lane.reader.read(*place, slot) if data is None else data, dtype)
        case MemoryTensor():
            return tensor_codes(tensor.tensor.contiguous(), dtype)[span.start : span.stop]
        case AssembledTensor():
            out = as_codes(lane.host_bytes(dtype.nbytes(len(span))), dtype)
            gather(tensor.mosaic, span, code_sources(lane, tensor.parts), out)
            return out
        case QuantisedTensor():
            from .quantised.decoding import read_values

            return read_values(lane, tensor, span, slot)


def code_sources(lane: Lane, tensors: Mapping[str, Stored]) -> Sources:
    def fetch(piece: Piece, box: Box) -> Array:
        tensor = tensors[piece.source]
        return boxed(read_codes(lane, tensor, flat_span(box, tensor.shape)), box, tensor)

    return Sources(lambda name: tensors[name].shape, fetch, by_span=True)


def boxed(span_values: Array, box: Box, tensor: Stored) -> Array:
    """A box of a tensor, from the values between its corners."""
    return strided(span_values, box_shape(box), row_major_strides(tensor.shape))


def read_floats(lane: Lane, tensor: Stored, span: range) -> Array:
    """A row-major span as a new float32 array on the lane's device."""
    out = lane.new(len(span))
    for start in range(0, len(span), STRETCH):
        part = span[start : start + STRETCH]
        codes, target = read_codes(lane, tensor, part), out[start : start + len(part)]
        if tensor.dtype.is_weight:
            lane.decode(Codes(codes, tensor.dtype), target)
        else:
            assign(target, _other_numbers(codes, tensor.dtype))
    return out


def _other_numbers(codes: Array, dtype: DType) -> np.ndarray:
    if not hasattr(np, dtype.torch_name) or dtype is DType.C64:
        raise RefusalError(f"Tensorweld cannot compute with {dtype.label} values")
    host = np.empty(len(codes), dtype.torch_name)
    assign(as_codes(host, dtype), codes)
    return host.astype(np.float32)


def read_mosaic(lane: Lane, mosaic: Mosaic, tensors: Mapping[str, Stored], span: range) -> Codes:
    """A span of an output before its last cast: as it is stored if possible, else as float32."""
    dtypes = {tensors[name].dtype for name in mosaic.sources} or {mosaic.dtype}
    if len(dtypes) > 1 or any(len(piece.casts) > 1 for piece in mosaic.pieces):
        out = lane.scratch("mixed", len(span))
        gather(mosaic, span, _cast_sources(lane, tensors), out)
        return Codes(out, DType.F32)
    dtype = dtypes.pop()
    if mosaic.is_run:
        source, offset = mosaic.pieces[0][:2]
        wanted = range(offset + span.start, offset + span.stop)
        return Codes(read_codes(lane, tensors[source], wanted, TILE_SLOT), dtype)
    out = as_codes(lane.buffer("gathered", dtype.nbytes(len(span))), dtype)
    gather(mosaic, span, code_sources(lane, tensors), out)
    return Codes(out, dtype)


def _cast_sources(lane: Lane, tensors: Mapping[str, Stored]) -> Sources:
    def fetch(piece: Piece, box: Box) -> Array:
        tensor = tensors[piece.source]
        values = read_floats(lane, tensor, flat_span(box, tensor.shape))
        for dtype in piece.casts[:-1]:
            narrow = Codes(as_codes(lane.buffer("cast", dtype.nbytes(len(values))), dtype), dtype)
            lane.round(Codes(values, DType.F32), None, narrow, "nearest", 0)
            lane.decode(narrow, values)
        return boxed(values, box, tensor)

    return Sources(lambda name: tensors[name].shape, fetch, by_span=True)


def load_adapter_tensor(lane: Lane, key: str, tensor: Stored, rows: slice | None = None) -> Array:
    shape, span = tensor.shape, range(prod(tensor.shape))
    if rows is not None:
        width = prod(shape[1:])
        shape, span = (
            (rows.stop - rows.start, *shape[1:]),
            span[rows.start * width : rows.stop * width],
        )
    values = read_floats(lane, tensor, span)
    if not lane.is_finite(values):
        raise RefusalError(
            f"{key} holds NaN or infinity, which would ruin the model",
            file=tensor.file.path if isinstance(tensor, FileTensor) else None,
            remedy="Its training probably diverged. Use an earlier checkpoint of this LoRA.",
        )
    return values.reshape(shape)
