"""What a person should know about a LoRA that can be fused."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..adapters import Adapter, Layer, kinds
from ..families import Model

_NOISE = re.compile(r"(?<![a-z])(high|low)[\W_]*(noise)?(?![a-z])|(high|low)[\W_]*noise")


def warnings_for(model: Model, adapter: Adapter, placed: Iterable[Layer]) -> Iterator[str]:
    yield from dict.fromkeys(remark for layer in placed for remark in kinds.remarks(layer))
    if names := adapter.embeddings:
        yield (
            f"It bundles prompt embeddings, which are not part of a model: install "
            f"{', '.join(names)} separately."
        )
    ours, theirs = _expert(adapter.name, model), _expert(model.checkpoint.name, model)
    if ours and theirs and ours != theirs:
        yield (
            f"Its name says {ours} noise and the model's says {theirs} noise. The two models have "
            "the same shapes, so check that this is the right pair."
        )


def _expert(file_name: str, model: Model) -> str | None:
    """Which of Wan 2.2's twin models a name points to. Only for Wan is "high" alone enough."""
    levels = {
        found[1] or found[3]
        for found in _NOISE.finditer(file_name.lower())
        if found[2] or found[3] or "Wan" in model.title
    }
    return levels.pop() if len(levels) == 1 else None
