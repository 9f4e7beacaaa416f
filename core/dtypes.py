"""Element types, under their safetensors names."""

from __future__ import annotations

from enum import Enum
from math import log2
from typing import NamedTuple


class FloatGrid(NamedTuple):
    """The values a narrow floating-point type can hold."""

    mantissa_bits: int
    min_exponent: int
    largest: float
    largest_code: int
    has_infinity: bool

    @property
    def reach(self) -> float:
        """Half a step past the largest value. Anything beyond counts as clipped."""
        return self.largest + 2.0 ** (int(log2(self.largest)) - self.mantissa_bits - 1)


class DType(Enum):
    """An element type. `label` is for people and `torch_name` is its name in torch and numpy."""

    bits: int
    label: str
    torch_name: str

    F64 = "F64", 64, "fp64", "float64"
    F32 = "F32", 32, "fp32", "float32"
    F16 = "F16", 16, "fp16", "float16"
    BF16 = "BF16", 16, "bf16", "bfloat16"
    F8_E4M3 = "F8_E4M3", 8, "fp8", "float8_e4m3fn"
    F8_E5M2 = "F8_E5M2", 8, "fp8-e5m2", "float8_e5m2"
    F8_E4M3FNUZ = "F8_E4M3FNUZ", 8, "fp8-e4m3fnuz", "float8_e4m3fnuz"
    F8_E5M2FNUZ = "F8_E5M2FNUZ", 8, "fp8-e5m2fnuz", "float8_e5m2fnuz"
    F8_E8M0 = "F8_E8M0", 8, "fp8-e8m0", "float8_e8m0fnu"
    F6_E2M3 = "F6_E2M3", 6, "fp6-e2m3", "float6_e2m3"
    F6_E3M2 = "F6_E3M2", 6, "fp6-e3m2", "float6_e3m2"
    F4 = "F4", 4, "fp4", "float4_e2m1"
    C64 = "C64", 64, "complex64", "complex64"
    I64 = "I64", 64, "int64", "int64"
    I32 = "I32", 32, "int32", "int32"
    I16 = "I16", 16, "int16", "int16"
    I8 = "I8", 8, "int8", "int8"
    U64 = "U64", 64, "uint64", "uint64"
    U32 = "U32", 32, "uint32", "uint32"
    U16 = "U16", 16, "uint16", "uint16"
    U8 = "U8", 8, "uint8", "uint8"
    BOOL = "BOOL", 8, "bool", "bool"

    def __new__(cls, code: str, bits: int = 0, label: str = "", torch_name: str = "") -> DType:
        member = object.__new__(cls)
        member._value_ = code
        member.bits, member.label, member.torch_name = bits, label, torch_name
        return member

    # Members are singletons, and Enum's own hash runs Python code for each of 100,000 tensors.
    __hash__ = object.__hash__

    def nbytes(self, count: int) -> int:
        return count * self.bits // 8

    @property
    def is_weight(self) -> bool:
        """Whether values of this type can be patched and cast. Other types pass through."""
        return self is DType.F32 or self in GRIDS


GRIDS = {
    DType.BF16: FloatGrid(7, -126, 255 * 2.0**120, 0x7F7F, has_infinity=True),
    DType.F16: FloatGrid(10, -14, 65504.0, 0x7BFF, has_infinity=True),
    DType.F8_E4M3: FloatGrid(3, -6, 448.0, 0x7E, has_infinity=False),
    DType.F8_E5M2: FloatGrid(2, -14, 57344.0, 0x7B, has_infinity=True),
}
BY_TORCH_NAME = {dtype.torch_name: dtype for dtype in DType}


def dtype_label(dtype: object) -> str:
    """Our name for a type given in any letter case, or as torch names it. None is "keep"."""
    name = str(dtype or "keep").lower().removeprefix("torch.")
    return BY_TORCH_NAME[name].label if name in BY_TORCH_NAME else name
