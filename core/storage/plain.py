"""Telling ordinary torch tensors from those that wrap or defer their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..errors import RefusalError


def is_plain(tensor: object) -> bool:
    """Whether its memory holds its values. Kernels and copies go by addresses alone."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # pyright: ignore[reportAttributeAccessIssue]
        and tensor.layout is torch.strided
        and not (torch.nn.parameter.is_lazy(tensor) or tensor.is_conj() or tensor.is_neg())
    )


def check_plain(tensors: Mapping[str, Any]) -> None:
    for name, tensor in tensors.items():
        if not is_plain(tensor):
            is_sparse = getattr(tensor, "is_sparse", False)
            what = "sparse" if is_sparse else f"a {type(tensor).__name__}"
            raise RefusalError(
                f"{name} is {what}, and does not hold its values in plain memory",
                remedy="Leave it out, or dequantise, gather or clone it into an ordinary tensor.",
            )
