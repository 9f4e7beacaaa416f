"""One network in a checkpoint: the denoiser, a text encoder, the VAE."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..errors import RefusalError
from ..geometry import Mosaic
from ..storage import Checkpoint
from . import programs
from .family import NATIVE, Family, Role
from .formulas import Shapes
from .fused_parts import Seams
from .patterns import compiled, underscored, within

Block = tuple[str, int]
TEXT_ENCODERS = ("clip_l", "clip_g", "clip_h", "t5", "text")


@dataclass(frozen=True, eq=False)
class Component:
    """`keys` are the checkpoint's, and all start with `prefix`."""

    checkpoint: Checkpoint = field(repr=False)
    role: Role
    family: Family | None
    layout: str
    prefix: str
    keys: tuple[str, ...] = field(repr=False)
    _views: dict[str, Mapping[str, Mosaic]] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_text_encoder(self) -> bool:
        return self.role in TEXT_ENCODERS

    @cached_property
    def title(self) -> str:
        if self.family is None:
            return "Other tensors"
        shapes = Shapes(self.view(NATIVE) if self.family.variants else {})
        titles = (variant.title for variant in self.family.variants if shapes.hold(variant.when))
        return next(titles, self.family.title)

    @cached_property
    def layouts(self) -> tuple[str, ...]:
        """Every naming that an adapter may use, the component's own first."""
        return tuple(dict.fromkeys((self.layout, *(self.family.layouts if self.family else ()))))

    def view(self, layout: str) -> Mapping[str, Mosaic]:
        """That naming's tensors, without a prefix, as mosaics over the checkpoint's keys.

        It is empty if the model does not fit that naming, as when a q has no k to be joined with.
        Such a model cannot be converted, but adapters in its other namings still find their place.
        """
        if layout not in self._views:
            try:
                self.checked_view(layout)
            except programs.MisfitError:
                self._views[layout] = {}
        return self._views[layout]

    def checked_view(self, layout: str) -> Mapping[str, Mosaic]:
        """As `view`, but refused if the model does not fit."""
        if not self._views.get(layout):
            self._views[layout] = self._evaluate(layout)
        return self._views[layout]

    def family_with(self, layout: str) -> Family:
        """Its family, or a refusal if that has no such layout."""
        if self.family is None:
            raise RefusalError(
                f"the model is of no known family, so it has no layout called {layout}",
                file=self.checkpoint.path,
                remedy="Keep its layout, rename its tensors with AOA, or add a family file.",
            )
        self.family.layout(layout, self.checkpoint.path)
        return self.family

    def parts(self, name: str, layout: str) -> tuple[int, ...]:
        """The row counts of the layers that this tensor of that naming holds."""
        return self._seams.parts(self.view(layout)[name])

    def native_name(self, key: str) -> str:
        """The native tensor that holds all or part of this key."""
        return self._native_names.get(key) or key.removeprefix(self.prefix)

    def block_of(self, key: str) -> Block | None:
        """Blocks go by their native names, so they mean the same in every layout."""
        name = self.native_name(key)
        for block_list, pattern in self._block_lists.items():
            if match := pattern.match(name):
                return block_list, int(match[1]) if match.lastindex else 0
        return None

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        order = list(self._block_lists)
        found = {block for block in map(self.block_of, self.keys) if block}
        return tuple(sorted(found, key=lambda block: (order.index(block[0]), block[1])))

    def may_widen(self, key: str) -> bool:
        """Whether this is an input layer that has more columns in some variants."""
        return self.family is not None and self._is_within(self.family.widens, key)

    def is_transposed(self, key: str) -> bool:
        """Whether the weight is stored as [in, out]."""
        return self.family is not None and self._is_within(self.family.transposed, key)

    def is_sensitive(self, key: str) -> bool:
        """What the family lists, and all outside the blocks: input layers, embedders, heads."""
        return self.family is not None and (
            self.block_of(key) is None or self._is_within(self.family.sensitive, key)
        )

    def optional_group(self, name: str) -> str | None:
        """The part that this module belongs to, if other variants have it and this one does not."""
        name = underscored(name)
        return next((label for label, p in self._absent.items() if p.fullmatch(name)), None)

    def _is_within(self, patterns: tuple[str, ...], key: str) -> bool:
        return bool(patterns and within(patterns).match(self.native_name(key)))

    def _evaluate(self, layout: str) -> Mapping[str, Mosaic]:
        if layout == self.layout:
            mosaics, start = self.checkpoint.mosaics, len(self.prefix)
            if not start and len(self.keys) == len(mosaics):
                return mosaics
            return {key[start:]: mosaics[key] for key in self.keys}
        family = self.family_with(layout)
        if family.program(layout) == family.program(self.layout):
            return self.view(self.layout)
        if layout == NATIVE:
            own = self.view(self.layout)
            return programs.run(family, self.layout, own, self.checkpoint, reverse=True)
        return programs.run(family, layout, self.checked_view(NATIVE), self.checkpoint)

    @cached_property
    def _native_names(self) -> dict[str, str]:
        if self.layout == NATIVE:
            return {}
        tensors = self.view(NATIVE).items()
        return {piece.source: name for name, mosaic in tensors for piece in mosaic.pieces}

    @cached_property
    def _block_lists(self) -> dict[str, re.Pattern[str]]:
        patterns = self.family.blocks if self.family else ()
        return {pattern.removesuffix(".$N"): within((pattern,)) for pattern in patterns}

    @cached_property
    def _absent(self) -> dict[str, re.Pattern[str]]:
        groups = self.family.optional if self.family else {}
        names = [underscored(key[len(self.prefix) :]) for key in self.keys] if groups else []
        regexes = {
            label: compiled(tuple(map(underscored, modules)), "(?:_weight|_bias)?")
            for label, modules in groups.items()
        }
        return {label: p for label, p in regexes.items() if not any(map(p.fullmatch, names))}

    @cached_property
    def _seams(self) -> Seams:
        return Seams(map(self.view, self.layouts))
