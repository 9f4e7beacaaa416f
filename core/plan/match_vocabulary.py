"""A language model's token embedding and output head, which may be one tensor."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..storage import Checkpoint, MemoryTensor

_EMBEDDING_ENDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
_EMBEDDING = re.compile(
    r"(.*?)(?:model\.(?:language_model\.|text_model\.|decoder\.)?|transformer\.)?"
    r"(?:embed_tokens|wte|word_embeddings)\.weight"
)
_WITH_HEAD = ("CausalLM", "LMHead", "ConditionalGeneration")


class Vocabulary(NamedTuple):
    """Two keys. When `tied`, the checkpoint may lack the head's."""

    embedding: str
    head: str
    tied: bool


def find_vocabulary(checkpoint: Checkpoint) -> Vocabulary | None:
    tensors = checkpoint.tensors
    keys = [key for key in tensors if key.endswith(_EMBEDDING_ENDINGS)]
    named = _EMBEDDING.fullmatch(keys[0]) if len(keys) == 1 else None
    if not named or len(tensors[named[0]].shape) != 2:
        return None
    embedding, head = named[0], f"{named[1]}lm_head.weight"
    weights = checkpoint.set_of(embedding)
    config = (weights and weights.config) or {}
    inner = config.get("text_config")
    flag = (inner if isinstance(inner, dict) else {}) | dict(config)
    if head in tensors:
        ours, theirs = tensors[embedding], tensors[head]
        if isinstance(ours, MemoryTensor) and isinstance(theirs, MemoryTensor):
            return Vocabulary(embedding, head, ours.tensor.data_ptr() == theirs.tensor.data_ptr())
        tied = ours.shape == theirs.shape and flag.get("tie_word_embeddings") is True
    else:
        # Configurations leave the flag out where it is their model's default.
        has_head = any(sign in str(config.get("architectures")) for sign in _WITH_HEAD)
        stated = flag.get("tie_word_embeddings")
        tied = stated is not False if has_head else bool(stated) and "architectures" not in config
    return Vocabulary(embedding, head, tied)
