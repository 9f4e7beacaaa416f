"""Quantised storage: how several stored tensors, or packed bytes, stand for one weight."""

from .blocks import WRITABLE_BLOCKS, BlockCodec
from .scaled import ScaledCodec

__all__ = ["WRITABLE_BLOCKS", "BlockCodec", "ScaledCodec"]
