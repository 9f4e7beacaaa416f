"""The AOA language: how one checkpoint's tensors are made from another's. See docs/aoa.md."""

from .errors import AoaError
from .lexer import ATTRIBUTES, FUSED_FLAGS, Token, quote, tokens
from .namespace import TensorLike
from .parser import parse
from .queries import Slice, box_text, destinations_of, shard_box, slice_table, slices_of
from .remap import Remap, evaluate
from .syntax import Program, Statement

__all__ = [
    "ATTRIBUTES",
    "FUSED_FLAGS",
    "AoaError",
    "Program",
    "Remap",
    "Slice",
    "Statement",
    "TensorLike",
    "Token",
    "box_text",
    "destinations_of",
    "evaluate",
    "parse",
    "quote",
    "shard_box",
    "slice_table",
    "slices_of",
    "tokens",
]
