"""A language model's token embedding and output head, which may be one tensor and may grow."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...adapters import Adapter, kinds
from ...families import Model
from ...geometry import Mosaic
from ...storage import Checkpoint, MemoryTensor, Stored
from .placement import Placement
from .places import Place

_EMBEDDING_ENDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
_EMBEDDING = re.compile(
    r"(.*?)(?:model\.(?:language_model\.|text_model\.|decoder\.)?|transformer\.)?"
    r"(?:embed_tokens|wte|word_embeddings)\.weight"
)
_WITH_HEAD = ("CausalLM", "LMHead", "ConditionalGeneration")


class Vocabulary(NamedTuple):
    """Two keys. The checkpoint may lack the head's, because it is `tied` or because it has none."""

    embedding: str
    head: str
    tied: bool

    @property
    def keys(self) -> tuple[str, str, str]:
        """Every tensor with a row per token."""
        return self.embedding, self.head, self.head.removesuffix("weight") + "bias"


def find_vocabulary(model: Model, adapter: Adapter) -> Vocabulary | None:
    main, tensors = model.components[0], model.checkpoint.tensors
    if main.role not in ("language", "other"):
        return None
    keys = [key for key in tensors if key.endswith(_EMBEDDING_ENDINGS)]
    named = _EMBEDDING.fullmatch(keys[0]) if len(keys) == 1 else None
    if not named or len(tensors[named[0]].shape) != 2:
        return None
    embedding, head = named[0], f"{named[1]}lm_head.weight"
    config = _config(model.checkpoint, embedding)
    stated = config.get("tie_word_embeddings")
    if head in tensors:
        tied = _are_one(tensors[embedding], tensors[head], stated is True)
    elif "architectures" in config:
        # Configurations leave the flag out where it is their model's default.
        has_head = any(sign in str(config["architectures"]) for sign in _WITH_HEAD)
        tied = has_head and stated is not False and not config.get("is_encoder_decoder")
    else:
        tied = _names_head(adapter) if stated is None else bool(stated)
    return Vocabulary(embedding, head, tied)


def table_with_hidden_head(model: Model) -> str | None:
    """The key of an embedding that serves as a head too, in a model whose head's name is unknown.

    T5, BART, Whisper, BERT and Mamba are saved so.
    """
    config = model.checkpoint.sets[0].config or {}
    has_head = any(sign in str(config.get("architectures")) for sign in (*_WITH_HEAD, "MaskedLM"))
    if not has_head or config.get("tie_word_embeddings") is False:
        return None
    tensors, tokens = model.checkpoint.tensors.items(), config.get("vocab_size")
    tables = [key for key, each in tensors if len(each.shape) == 2 and each.shape[0] == tokens]
    return tables[0] if len(tables) == 1 else None


def _config(checkpoint: Checkpoint, key: str) -> Mapping[str, Any]:
    config = checkpoint.config_of(key)
    inner = config.get("text_config")
    return {**inner, **config} if isinstance(inner, dict) else config


def _are_one(embedding: Stored, head: Stored, stated: bool) -> bool:
    if isinstance(embedding, MemoryTensor) and isinstance(head, MemoryTensor):
        stated = embedding.tensor.data_ptr() == head.tensor.data_ptr()
    return stated and embedding.shape == head.shape


def _names_head(adapter: Adapter) -> bool:
    return any(layer.name.endswith("lm_head") for layer in adapter.layers)


def with_head(model: Model, adapter: Adapter, vocabulary: Vocabulary | None) -> Model:
    """The model with a name for its tied head, if the adapter has a layer for it."""
    tensors = model.checkpoint.tensors
    if not (vocabulary and vocabulary.tied and _names_head(adapter)) or vocabulary.head in tensors:
        return model
    headed = {**tensors, vocabulary.head: tensors[vocabulary.embedding]}
    return Model.of(replace(model.checkpoint, tensors=headed))


def resize_for_saved_tokens(model: Model, vocabulary: Vocabulary, places: Sequence[Place]) -> None:
    """Give the places the adapter's number of tokens, if it has saved every table at that size."""
    tensors = model.checkpoint.tensors
    embedding, head, _ = vocabulary.keys
    table = tensors[embedding]
    saved: dict[str, int] = {}
    for place in places:
        tensor, keys = kinds.saved_weight(place.layer), place.stored.sources
        if tensor and keys in ((embedding,), (head,)) and tensor.shape[1:] == table.shape[1:]:
            both = vocabulary.tied and kinds.replaces_tied_head(place.layer)
            saved |= dict.fromkeys((embedding, head) if both else keys, tensor.shape[0])
    tokens = saved.get(embedding, table.shape[0])
    if head in tensors or vocabulary.tied:
        complete = saved.get(head) == tokens
    else:  # a head under another name would be left at the old size
        complete = sum(each.shape[:1] == table.shape[:1] for each in tensors.values()) == 1
    if tokens == table.shape[0] or not complete:
        return
    known = {head: table} | {key: tensors[key] for key in vocabulary.keys if key in tensors}
    resized = {
        key: Mosaic.whole(key, (tokens, *stored.shape[1:]), stored.dtype)
        for key, stored in known.items()
    }
    for place in places:
        place.resized = resized


def shared_once(vocabulary: Vocabulary, placements: Sequence[Placement]) -> list[Placement]:
    """What changes the one tied tensor, under the embedding's key and ahead of the rest."""
    shared: dict[str | None, list[Placement]] = {vocabulary.embedding: [], vocabulary.head: []}
    others: list[Placement] = []
    for each in placements:
        (shared.get(each.key, others) if each.change.shared else others).append(each)
    moved = [each.moved(vocabulary.embedding, each.view.shape) for each in shared[vocabulary.head]]
    return (shared[vocabulary.embedding] or moved) + others
