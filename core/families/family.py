"""What a family file holds. docs/families.md describes each field."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from ..errors import RefusalError

NATIVE = "native"
DIFFUSERS = "diffusers"
TOKENIZER, BUNDLED_TOKENIZER = "spiece_model", "text_encoders.spiece_model"
"""Where ComfyUI keeps a tokenizer: in an encoder's own file, and in an all-in-one file."""

Role = Literal["denoiser", "language", "clip_l", "clip_g", "clip_h", "t5", "text", "vae", "other"]
Patterns = tuple[str, ...]


class _Table(Struct, frozen=True, forbid_unknown_fields=True): ...


class Layout(_Table, frozen=True):
    """One naming. Files are recognised in it if it has marks; without, only adapters use it."""

    marks: Patterns = ()
    lacks: Patterns = ()
    when: str = ""
    after: str = ""
    aoa: str = ""
    more: str = ""
    unused: Patterns = ()


class Variant(_Table, frozen=True):
    title: str
    when: str


class Config(_Table, frozen=True):
    """diffusers' config.json: values that are the same throughout the family, and formulas."""

    when: str = ""
    fixed: dict[str, Any] = field(default_factory=dict)
    derived: dict[str, str] = field(default_factory=dict)


class Slot(_Table, frozen=True):
    """Where an all-in-one file keeps a component."""

    prefix: str
    layout: str = NATIVE

    def key_for(self, name: str) -> str:
        if name == TOKENIZER and self.prefix.startswith("text_encoders."):
            return BUNDLED_TOKENIZER
        return self.prefix + name


_COMFY_SLOTS: dict[Role, Slot] = {"denoiser": Slot("model.diffusion_model."), "vae": Slot("vae.")}


class Adapters(_Table, frozen=True):
    """What tells this family's adapters from others'."""

    modules: Patterns = ()
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    depths: dict[str, int] = field(default_factory=dict)


class Family(_Table, frozen=True, eq=False):
    name: str
    file: str
    title: str
    role: Role
    layouts: dict[str, Layout]
    priority: int = 0
    gguf_architecture: str | None = None
    blocks: Patterns = ()
    sensitive: Patterns = ()
    unmapped: Patterns = ()
    widens: Patterns = ()
    transposed: Patterns = ()
    optional: dict[str, Patterns] = field(default_factory=dict)
    variants: tuple[Variant, ...] = ()
    bundle: dict[Role, Slot] = field(default_factory=dict)
    encoders: dict[Role, Slot] = field(default_factory=dict)
    config: Config | None = None
    adapters: Adapters = Adapters()

    def __repr__(self) -> str:
        return f"Family({self.name!r})"

    @property
    def has_diffusers_names(self) -> bool:
        """Whether the native names are diffusers' own, so that only the packaging differs."""
        return DIFFUSERS in self.layouts and not self.program(DIFFUSERS)

    @property
    def slots(self) -> dict[Role, Slot]:
        """The components that an all-in-one file can hold. Where the makers publish no such file,
        they go where ComfyUI looks for them."""
        if self.role != "denoiser":
            return {}
        return self.bundle or _COMFY_SLOTS | self.encoders

    def patterns(self) -> Iterator[str]:
        yield from self.blocks + self.sensitive + self.unmapped + self.widens + self.transposed
        yield from (*self.adapters.modules, *self.adapters.inputs, *self.adapters.depths)
        for modules in self.optional.values():
            yield from modules
        for layout in self.layouts.values():
            yield from layout.marks + layout.lacks + layout.unused

    def layout(self, name: str, model: Path | None = None) -> Layout:
        if name not in self.layouts:
            raise RefusalError(
                f"{self.title} has no layout called {name}",
                file=model,
                remedy=f"Its layouts are: {', '.join(self.layouts)}.",
            )
        return self.layouts[name]

    def program(self, layout: str) -> str:
        """AOA text from the native naming to this one. It is empty where the names are the same."""
        own = self.layout(layout)
        texts = (own.after and self.program(own.after), own.aoa, own.more)
        return "\n".join(text.strip() + "\n" for text in texts if text)
