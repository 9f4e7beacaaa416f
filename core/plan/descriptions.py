"""Keeping a model's metadata and config true to its new tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..storage import WeightSet
from ..storage.codecs import ScaledCodec
from ..storage.codecs.conventions import QUANTISATION_CONFIG
from ..storage.codecs.scaled import LAYER_METADATA, module_of
from ..storage.folders import NAMED_WEIGHTS
from .casting import FLOAT_TYPES, Cast
from .embedded import is_editable
from .local_paths import shareable_text
from .recipe import Recipe

_STALE_HASHES = ("modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash")


def redescribed(
    weights: WeightSet, recipe: Recipe, cast: Cast, dtypes: Mapping[str, str]
) -> WeightSet:
    """`dtypes` are those of the outputs that do not take the recipe's."""
    metadata = {
        key: shareable_text(text) if is_editable(key) else text
        for key, text in weights.metadata.items()
        if key not in _STALE_HASHES
    }
    if LAYER_METADATA in metadata:
        described = json.loads(metadata[LAYER_METADATA])
        if not (layers := _layer_entries(weights.prefix, cast)):
            del metadata[LAYER_METADATA]
        elif layers != described.get("layers"):
            metadata[LAYER_METADATA] = json.dumps(described | {"layers": layers})
    config = weights.config
    if config is not None:
        first = next((key for key in cast.tensors if key.startswith(weights.prefix)), "")
        config = _config(config, dtypes.get(first, recipe.dtype), weights.prefix, cast)
    return replace(weights, metadata=metadata, config=config)


def _layer_entries(prefix: str, cast: Cast) -> dict[str, Any]:
    layers = {}
    for key, encoding in cast.encodings.items():
        codec = encoding.codec
        if isinstance(codec, ScaledCodec) and codec.entry and key.startswith(prefix):
            name = module_of(key.removeprefix(prefix))[:-1].removeprefix(codec.entry.prefix)
            layers[name] = json.loads(codec.entry.text)
    return layers


def _config(config: Mapping[str, Any], asked: str, prefix: str, cast: Cast) -> dict[str, Any]:
    config, dtype = dict(config), FLOAT_TYPES.get(asked)
    config.pop(NAMED_WEIGHTS, None)  # the output's files have the usual names
    # transformers computes in the type that its config names, which fp8 cannot be.
    if dtype is not None and dtype.bits >= 16:
        config = _retyped(config, dtype.torch_name)
    settings = config.get(QUANTISATION_CONFIG)
    wide = [module_of(k.removeprefix(prefix))[:-1] for k in cast.widened if k.startswith(prefix)]
    if wide and isinstance(settings, dict):
        if any(key.startswith(prefix) for key in cast.encodings):
            field = "ignore" if "config_groups" in settings else "modules_to_not_convert"
            # Left unsaid, the list is the head alone.
            before = settings.get(field) or ([] if field == "ignore" else ["lm_head"])
            config[QUANTISATION_CONFIG] = settings | {field: [*before, *wide]}
        else:
            del config[QUANTISATION_CONFIG]
    return config


def _retyped(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A model of several towers has a config, and a type, for each."""
    towers = (k for k, v in config.items() if k.endswith("_config") and isinstance(v, dict))
    return {
        **config,
        **{key: _retyped(config[key], name) for key in towers if key != QUANTISATION_CONFIG},
        **{key: name for key in ("dtype", "torch_dtype") if key in config},
    }
