"""Named block weights: the built-in ones, and the user's in their config folder."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import RefusalError, naming_file
from ..families import Model
from ..user_files import config_folder, read_text, read_toml, replace_file
from .block_weights import BlockWeights
from .blocks import blocks_of

FILE_NAME = "block_presets.toml"
_BUILT_IN = Path(__file__).parents[2] / "resources" / FILE_NAME


def read_weights(text: str) -> BlockWeights:
    """Whatever a person types or pastes: a preset's name, a list of numbers, or rules."""
    name = text.strip().casefold()
    if "=" not in name and "," not in name:
        known = presets()
        for title, weights in reversed(known.items()):
            if title.casefold() == name:
                return weights
        if name[:1].isalpha() and ":" not in name:
            raise RefusalError(
                f"there is no block-weight preset {text.strip()[:60]!r}",
                remedy=f"Choose from {', '.join(known)}; or write rules such as mlp=0.5.",
            )
    return BlockWeights.parse(text)


def presets(model: Model | None = None) -> dict[str, BlockWeights]:
    """By name, the built-in ones first. With a model, only those that fit it."""
    known = _read(_BUILT_IN) | user_presets()
    if model is None:
        return known
    fitting = {}
    for name, weights in known.items():
        with suppress(RefusalError):
            blocks_of(model).check(weights)
            fitting[name] = weights
    return fitting


def user_presets() -> dict[str, BlockWeights]:
    path = config_folder() / FILE_NAME
    return _read(path) if path.exists() else {}


def save_preset(name: str, weights: BlockWeights | None) -> None:
    """Add or replace one of the user's presets. None deletes it."""
    import tomlkit

    if not (name := name.strip()) or not set(name).isdisjoint("=,:"):
        raise RefusalError("a preset needs a name with no comma, colon or equals sign")
    path = config_folder() / FILE_NAME
    table = tomlkit.parse(read_text(path, 1 << 20) if user_presets() else "")
    if weights is None:
        table.pop(name, None)
    else:
        table[name] = str(weights)
    replace_file(path, tomlkit.dumps(table).encode())


def _read(path: Path) -> dict[str, BlockWeights]:
    table: Mapping[str, object] = read_toml(path)
    with naming_file(path):
        return {name: BlockWeights.parse(str(text)) for name, text in table.items()}
