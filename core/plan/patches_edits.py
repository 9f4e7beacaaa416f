"""What a stack changes besides values: wider layers, added tokens and an untied head."""

from __future__ import annotations

import filecmp
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RefusalError, refusing_os_errors
from ..families import Model
from ..geometry import Mosaic, Shape
from ..storage import AssembledTensor, Checkpoint, Stored
from ..storage.json_files import read_json_object
from .match import Match, Placement, Vocabulary

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "added_tokens.json")
_TOKENIZER_FILES = (*_VOCABULARY_FILES, "merges.txt", "special_tokens_map.json")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/")


class Active(NamedTuple):
    """A LoRA that is turned on, and its placements that have a strength."""

    position: int
    match: Match
    strengths: Mapping[str, float]
    placements: list[Placement]


def edit_model(model: Model, stack: Sequence[Active]) -> tuple[Model, tuple[str, ...]]:
    """The model that the stack needs, and notes on it. Moves the stack's placements onto it."""
    draft = _Draft(model.checkpoint)
    vocabularies = [lora.match.vocabulary for lora in stack if lora.match.vocabulary]
    vocabulary = max(vocabularies, key=lambda each: each.tied, default=None)
    if vocabulary and vocabulary.tied:
        _follow_tie(draft, vocabulary, stack)
    _grow(draft, vocabulary, stack)
    if vocabulary:
        _take_tokenizer(draft, vocabulary, stack)
    return (Model.of(draft.checkpoint) if draft.notes else model), tuple(draft.notes)


class _Draft:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.notes: list[str] = []

    def put(self, key: str, tensor: Stored) -> None:
        self.checkpoint = replace(self.checkpoint, tensors={**self.checkpoint.tensors, key: tensor})

    def configure(self, key: str, fields: Mapping[str, Any]) -> None:
        """Set fields in the config.json of the weights that hold `key`, if they have one."""
        own = self.checkpoint.set_of(key)
        sets = (
            replace(each, config={**each.config, **fields}) if each is own and each.config else each
            for each in self.checkpoint.sets
        )
        self.checkpoint = replace(self.checkpoint, sets=tuple(sets))

    def configure_language(self, key: str, field: str, value: Any, always: bool) -> None:
        """A vision-language model has its language model's fields under text_config."""
        config = self.checkpoint.config_of(key)
        inner = config.get("text_config")
        if isinstance(inner, dict):
            self.configure(key, {"text_config": inner | {field: value}})
        if always or field in config or not isinstance(inner, dict):
            self.configure(key, {field: value})


def _follow_tie(draft: _Draft, vocabulary: Vocabulary, stack: Sequence[Active]) -> None:
    embedding, head, _ = vocabulary
    on_either = [p for lora in stack for p in lora.placements if p.key in (embedding, head)]
    if not all(each.change.shared for each in on_either):
        draft.put(head, draft.checkpoint.tensors.get(head, draft.checkpoint.tensors[embedding]))
        draft.configure_language(embedding, "tie_word_embeddings", False, always=True)
        draft.notes.append(
            f"{head} was tied to {embedding}, and they now differ, so each has its own tensor "
            "and tie_word_embeddings is false."
        )
    if head in draft.checkpoint.tensors:
        for lora in stack:
            shared = [p for p in lora.placements if p.change.shared and p.key == embedding]
            lora.placements[:0] = [each.moved(head, each.view.shape) for each in shared]


def _grow(draft: _Draft, vocabulary: Vocabulary | None, stack: Sequence[Active]) -> None:
    before = draft.checkpoint.tensors
    shapes: dict[str, Shape] = {}
    for lora in stack:
        for each in lora.placements:
            if each.needs and (key := each.key):
                shapes[key] = tuple(map(max, each.needs, shapes.get(key, before[key].shape)))
    if vocabulary and vocabulary.embedding in shapes:
        tokens = shapes[vocabulary.embedding][0]
        shapes |= {
            key: (tokens, *before[key].shape[1:]) for key in vocabulary.keys if key in before
        }
        draft.configure_language(vocabulary.embedding, "vocab_size", tokens, always=False)
    for key, shape in shapes.items():
        old = before[key]
        if shape == old.shape:
            continue
        draft.put(key, AssembledTensor.padded(old, shape))
        draft.notes.append(f"{key} grew from {list(old.shape)} to {list(shape)}.")
        if shape[1:] != old.shape[1:]:
            _widen(draft, key, old.shape, shape, stack)


def _widen(draft: _Draft, key: str, old: Shape, new: Shape, stack: Sequence[Active]) -> None:
    config = draft.checkpoint.config_of(key)
    for field in ("in_channels", "in_dim"):
        if isinstance(channels := config.get(field), int):
            draft.configure(key, {field: channels * new[1] // old[1]})
            # diffusers takes a missing out_channels to be in_channels.
            if field == "in_channels" and config.get("out_channels") is None:
                draft.configure(key, {"out_channels": channels})
    for lora in stack:
        for at, each in enumerate(lora.placements):
            if key not in each.view.sources:
                continue
            if each.view != Mosaic.whole(key, each.needs or old, each.view.dtype):
                raise RefusalError(
                    f"{each.name} changes part of {key}, which the stack also widens",
                    file=lora.match.adapter.checkpoint.path,
                    remedy="Fuse the LoRAs one after the other.",
                )
            lora.placements[at] = each.moved(key, new)


def _take_tokenizer(draft: _Draft, vocabulary: Vocabulary, stack: Sequence[Active]) -> None:
    """An adapter that has its own rows for tokens also says what those tokens are."""
    sources = [
        lora.match.adapter
        for lora in stack
        if any(name in lora.match.adapter.checkpoint.side_files for name in _VOCABULARY_FILES)
        if any(
            each.key == vocabulary.embedding and each.change.saves_rows for each in lora.placements
        )
    ]
    if not sources:
        return
    last = sources[-1]
    theirs = last.checkpoint.side_files
    for other in sources[:-1]:
        ours = other.checkpoint.side_files
        common = (name for name in _VOCABULARY_FILES if name in ours and name in theirs)
        with refusing_os_errors(Path(last.name), "read its tokenizer"):
            same = all(filecmp.cmp(ours[name], theirs[name]) for name in common)
        if not same:
            raise RefusalError(
                f"it has rows for its own tokenizer, and {other.name} has rows for a different one",
                file=last.checkpoint.path,
                remedy="Fuse only one of them.",
            )
    names = (*_TOKENIZER_FILES, _TOKENIZER_CONFIG, *(_TEMPLATES if _has_template(theirs) else ()))
    files = {n: path for n, path in draft.checkpoint.side_files.items() if not n.startswith(names)}
    files |= {name: path for name, path in theirs.items() if name.startswith(names)}
    draft.checkpoint = replace(draft.checkpoint, side_files=files)
    draft.notes.append(f"The tokenizer is that of {last.name}, which has its own token rows.")


def _has_template(files: Mapping[str, Path]) -> bool:
    config = files.get(_TOKENIZER_CONFIG)
    in_config = config is not None and "chat_template" in read_json_object(config)
    return in_config or any(name.startswith(_TEMPLATES) for name in files)
