"""The values of quantised tensors, as float32 on the host."""

from __future__ import annotations

import numpy as np

from ...dtypes import DType
from ...storage import QuantisedTensor
from ...storage.codecs import BlockCodec, ScaledCodec
from ...storage.codecs.conventions import POWER_TYPES
from ...storage.codecs.scaled import SCALE, ZERO, Groups
from ...storage.tensors import CODES
from ..cpu import floats, levels
from ..cpu.lane import KERNEL_GRIDS
from ..lane import Codes, Lane
from ..values import read_codes
from .block_layouts import LAYOUTS


def host_floats(lane: Lane, slot: str, count: int) -> np.ndarray:
    return lane.buffer(slot, 4 * count).view(np.float32)


def numbers(lane: Lane, codes: Codes, out: np.ndarray) -> np.ndarray:
    """Write codes into `out` as the numbers they are, before any scale."""
    array = lane.to_host("numbers", codes.array)
    if codes.dtype.is_weight:
        floats.decode(array, KERNEL_GRIDS[codes.dtype], out)
    elif codes.dtype in POWER_TYPES:
        out[:] = np.ldexp(1.0, array.astype(np.int32) - 127)
    else:
        out[:] = array.view(codes.dtype.torch_name)
    return out


def read_grid(lane: Lane, tensor: QuantisedTensor, role: str, span: range) -> np.ndarray:
    """The rows of a scaled tensor's scales or zeros that a span of it uses, as stored."""
    assert isinstance(tensor.codec, ScaledCodec)
    groups, part = tensor.codec.groups(tensor.shape), tensor.parts[role]
    bands, across = groups.bands(span), groups.grid[1]
    wanted = range(bands.start * across, bands.stop * across)
    codes = Codes(read_codes(lane, part, wanted, "scales"), part.dtype)
    return numbers(lane, codes, np.empty(len(wanted), np.float32)).reshape(-1, across)


def multipliers(codec: ScaledCodec, scales: np.ndarray) -> np.ndarray:
    """From stored scales, or the reverse."""
    return 1 / scales if codec.naming.divides else scales


def spread(lane: Lane, slot: str, grid: np.ndarray, groups: Groups, span: range) -> np.ndarray:
    """Each element's entry of the grid rows that the span lies in."""
    out = host_floats(lane, slot, len(span))
    levels.spread(grid, tuple(groups), span.start, out)
    return out


def spread_flat(lane: Lane, slot: str, grid: np.ndarray, group: int) -> np.ndarray:
    count = grid.size * group
    return spread(lane, slot, grid.reshape(1, -1), Groups(1, count, 1, group), range(count))


def unscale(
    lane: Lane, tensor: QuantisedTensor, codes: Codes, span: range, out: np.ndarray
) -> np.ndarray:
    """The values of a span of a scaled tensor whose codes have been read."""
    codec = tensor.codec
    assert isinstance(codec, ScaledCodec)

    def each(grid: np.ndarray) -> np.ndarray:
        groups = codec.groups(tensor.shape)
        return grid[0] if grid.size == 1 else spread(lane, "spread", grid, groups, span)

    numbers(lane, codes, out)
    if ZERO in tensor.parts:
        out -= each(read_grid(lane, tensor, ZERO, span))
    out *= each(multipliers(codec, read_grid(lane, tensor, SCALE, span)))
    return out


def read_values(lane: Lane, tensor: QuantisedTensor, span: range, slot: str) -> np.ndarray:
    """A row-major span, valid until the slot is read into again."""
    codec, stored = tensor.codec, tensor.parts[CODES]
    if not isinstance(codec, BlockCodec):
        codes = Codes(read_codes(lane, stored, span, slot), stored.dtype)
        return unscale(lane, tensor, codes, span, host_floats(lane, f"{slot} values", len(span)))
    first, stop = span.start // codec.count, -(-span.stop // codec.count)
    data = read_codes(lane, stored, range(first * codec.size, stop * codec.size), slot)
    out = host_floats(lane, f"{slot} values", (stop - first) * codec.count)
    decode_blocks(lane, codec, data.reshape(-1, codec.size), out)
    return out[span.start % codec.count :][: len(span)]


def decode_blocks(lane: Lane, codec: BlockCodec, blocks: np.ndarray, out: np.ndarray) -> None:
    if (layout := LAYOUTS.get(codec.label)) is None:
        import gguf

        out[:] = gguf.dequantize(blocks.reshape(-1), gguf.GGMLQuantizationType(codec.number))
        return
    whole = lane.buffer("unpacked", out.size).view(np.int8)
    layout.unpack(blocks, whole)
    steps, offsets = layout.grid(blocks)
    np.multiply(whole, spread_flat(lane, "spread", steps, layout.group), out=out)
    if offsets is not None:
        out += spread_flat(lane, "spread", offsets, layout.group)


def encode_grid(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Scales or zeros as codes. A scale that the type cannot hold goes up, so nothing clips."""
    values = np.ascontiguousarray(values, np.float32).reshape(-1)
    if dtype is DType.BF16:
        return (values.view(np.uint32) + 0xFFFF >> 16).astype(np.uint16)
    if dtype in POWER_TYPES:
        return (values.view(np.uint32) + 0x7FFFFF >> 23).astype(np.uint8)
    codes = values.astype(dtype.torch_name)
    if dtype is DType.F16:
        return codes.view(np.uint16) + (abs(codes) < abs(values))
    return codes if dtype is DType.F32 else codes.view(f"uint{dtype.bits}")
