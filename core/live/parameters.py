"""A module's tensors, and whether writing to them changes just the layers meant."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..errors import RefusalError
from ..storage.plain import check_plain
from .jobs import StateDict


def tensors_of(module: torch.nn.Module) -> StateDict:
    return {
        key: tensor
        for key, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor)
    }


def check_separate(module: torch.nn.Module, keys: Iterable[str]) -> None:
    names: dict[tuple[int, str], str] = {}
    layers = dict(module.named_modules(remove_duplicate=False))
    for key in sorted(keys):
        path, _, name = key.rpartition(".")
        try:
            layer = layers[path] if path in layers else module.get_submodule(path)
        except AttributeError:
            raise _not_held(key) from None
        if (other := names.setdefault((id(layer), name), key)) != key:
            raise RefusalError(
                f"{other} and {key} belong to one layer that is used twice, so they cannot differ",
                remedy="Give the module a copy of that layer under one of the names.",
            )


def check_held(module: torch.nn.Module, tensors: StateDict) -> None:
    """A state dict may hand out copies, and fusing into those would change nothing."""
    check_plain(tensors)
    doubtful = {key: t for key, t in tensors.items() if not isinstance(t, torch.nn.Parameter)}
    again = tensors_of(module) if doubtful else {}
    for key, tensor in doubtful.items():
        if again[key].data_ptr() != tensor.data_ptr():
            raise _not_held(key)


def _not_held(key: str) -> RefusalError:
    return RefusalError(
        f"{key} is in the module's state dict, but the module holds no such tensor",
        remedy="Use fuse_state_dict, and load its result into the module.",
    )
