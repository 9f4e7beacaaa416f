"""The type in which each output tensor is written."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

from ..dtypes import DType
from ..errors import RefusalError
from ..families import Model
from ..geometry import Mosaic
from ..storage import Checkpoint, QuantisedTensor, Stored
from ..storage.codecs import WRITABLE_BLOCKS, BlockCodec, ScaledCodec
from ..storage.codecs.conventions import COMFY_QUANT
from ..storage.codecs.scaled import Marker
from ..storage.tensors import quantised_within
from ..units import counted, format_size
from .physical import Encoding, Piecework, unchanged_parts
from .recipe import Recipe

FLOAT_TYPES = {
    dtype.label: dtype for dtype in (DType.BF16, DType.F16, DType.F32, DType.F8_E4M3, DType.F8_E5M2)
}
FP8_SCALED = "fp8-scaled"
DTYPES = ("keep", *FLOAT_TYPES, FP8_SCALED, *WRITABLE_BLOCKS)

SMALL_TENSOR = 1024
"""ComfyUI-GGUF wants tensors of up to so many elements in fp32."""
RESHAPED_ROW = 256
_RESHAPED_ARCHITECTURES = ("sd1", "sdxl")
# What llama.cpp uses for rows that are not whole blocks of 256.
_SHORT_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
# With no measured input scales, fp8 matrix products would clip large activations.
_COMFY_LAYER = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
_SCALES = (".input_scale", ".scale_input", ".k_scale", ".v_scale", ".activation_scale")


class Cast(NamedTuple):
    """A quantised output is a float32 mosaic that has an encoding.

    `widened` are the outputs whose sources were quantised and which are not.
    """

    tensors: Mapping[str, Mosaic]
    encodings: Mapping[str, Encoding]
    widened: Sequence[str] = ()
    notes: Sequence[str] = ()


def cast(
    tensors: Mapping[str, Mosaic],
    recipe: Recipe,
    model: Model,
    patched: Collection[str],
    dtypes: Mapping[str, str],
) -> Cast:
    """`tensors` are mosaics of the model's, of which the LoRAs change those in `patched`.

    Those in `dtypes` take that type and not the recipe's.
    """
    for pattern in recipe.keep_wide:
        if not any(matches(key, pattern) for key in tensors):
            raise RefusalError(f"no tensor matches the keep-wide pattern {pattern!r}")
    return _Caster(tensors, recipe, model.checkpoint, patched, dtypes).cast()


def matches(key: str, pattern: str) -> bool:
    """Whether a key, or a run of its dotted parts, matches a shell-style pattern."""
    return fnmatchcase(f".{key}.", f"*.{pattern.strip('.')}.*")


def described(tensors: Mapping[str, Mosaic]) -> Model:
    """The model that these outputs make. Recognition needs only shapes and types."""
    shapes: Any = tensors
    return Model.of(Checkpoint(None, shapes))


class _Caster:
    def __init__(
        self,
        tensors: Mapping[str, Mosaic],
        recipe: Recipe,
        checkpoint: Checkpoint,
        patched: Collection[str],
        dtypes: Mapping[str, str],
    ) -> None:
        self._dtypes = dtypes
        self._tensors, self._recipe, self._patched = tensors, recipe, patched
        self._stored = checkpoint.tensors
        self._quantised = {k: q for k, t in self._stored.items() if (q := quantised_within(t))}
        self._notes: list[str] = []

    def cast(self) -> Cast:
        if self._recipe.dtype == "keep" and not self._quantised and not self._dtypes:
            return Cast(self._tensors, {})
        tensors, encodings, widened = {}, {}, []
        for key, mosaic in self._tensors.items():
            choice = self._choose(key, mosaic)
            if isinstance(choice, Encoding):
                encodings[key], choice = choice, DType.F32
            elif self._quantised and self._sources(mosaic):
                widened.append(key)
            tensors[key] = mosaic.cast(choice)
        kept = {key: each for key, each in encodings.items() if self._asked(key) == "keep"}
        self._move_markers(kept)
        self._note_changes(kept)
        encodings |= kept
        if self._recipe.dtype not in ("keep", *FLOAT_TYPES) and len(kept) == len(encodings):
            raise RefusalError(
                f"no tensor of this model can be stored as {self._recipe.dtype}",
                remedy="Only large weight matrices are quantised. Choose another dtype.",
            )
        return Cast(tensors, encodings, widened, self._notes)

    def _asked(self, key: str) -> str:
        return self._dtypes.get(key, self._recipe.dtype)

    def _choose(self, key: str, mosaic: Mosaic) -> DType | Encoding:
        # Empty tensors are markers, whose type may be their message.
        if not mosaic.dtype.is_weight or not mosaic.size or key.endswith(_SCALES):
            return mosaic.dtype
        asked = self._asked(key)
        sources = self._sources(mosaic) if self._quantised else []
        is_decoded = bool(sources) and not any(piece.casts for piece in mosaic.pieces)
        wide = self._wide_type if is_decoded else mosaic.dtype
        is_chosen = any(matches(key, pattern) for pattern in self._recipe.keep_wide)
        if asked == "keep":
            return self._kept(key, mosaic, sources) if is_decoded and not is_chosen else wide
        if target := FLOAT_TYPES.get(asked):
            stays = is_chosen or (target.bits == 8 and self._is_too_fine_for_fp8(key, mosaic))
            return wide if stays and wide.bits > target.bits else target
        if is_chosen or self._model.is_sensitive(key, mosaic.shape) or self._is_extra(key):
            return wide
        is_patched = self._is_patched(mosaic)
        if asked != FP8_SCALED:
            codec = self._fitting(asked, mosaic) if mosaic.size > SMALL_TENSOR else None
            return Encoding(codec, is_patched) if codec else wide
        if len(mosaic.shape) != 2 or not key.endswith(".weight"):
            return wide  # ComfyUI scales linear layers only
        described = Piecework.of_bytes(json.dumps(_COMFY_LAYER).encode())
        return Encoding(ScaledCodec(DType.F8_E4M3), is_patched, {COMFY_QUANT: described})

    def _kept(self, key: str, mosaic: Mosaic, sources: list[QuantisedTensor]) -> DType | Encoding:
        first, is_patched = sources[0], self._is_patched(mosaic)
        if isinstance(first.codec, ScaledCodec):
            companions = {name: Piecework.copy_of(t) for name, t in first.companions.items()}
            codec = first.codec.reshaped(key, first.shape, mosaic.shape)
            return Encoding(codec, is_patched, companions)
        codecs = (each.codec for each in sources if isinstance(each.codec, BlockCodec))
        codec = max(codecs, key=lambda each: each.size / each.count)
        is_same = mosaic.is_run and mosaic.shape == first.shape
        if codec.is_writable and is_same:
            return Encoding(codec, is_patched)
        fits = is_same or (mosaic.shape and mosaic.shape[-1] % codec.count == 0)
        if fits and not is_patched and unchanged_parts(mosaic, codec, self._stored):
            return Encoding(codec, is_patched)
        finer = "q4_k" if 8 * codec.size / codec.count < 4 else "q5_k"
        codec = self._fitting(codec.label if codec.is_writable else finer, mosaic)
        return Encoding(codec, is_patched) if codec else self._wide_type

    def _fitting(self, label: str, mosaic: Mosaic) -> BlockCodec | None:
        """This block type, or one with shorter blocks, if the tensor's rows are whole blocks."""
        row = mosaic.shape[-1] if 2 <= len(mosaic.shape) <= 4 else 1
        if self._reshapes and mosaic.size % RESHAPED_ROW == 0:
            row = RESHAPED_ROW
        codecs = (BlockCodec.named(each) for each in (label, _SHORT_BLOCKS.get(label, label)))
        return next((codec for codec in codecs if row % codec.count == 0), None)

    def _sources(self, mosaic: Mosaic) -> list[QuantisedTensor]:
        return [self._quantised[name] for name in mosaic.sources if name in self._quantised]

    def _is_patched(self, mosaic: Mosaic) -> bool:
        return any(name in self._patched for name in mosaic.sources)

    def _is_too_fine_for_fp8(self, key: str, mosaic: Mosaic) -> bool:
        """Beside a denoiser, a VAE, a vocoder and the like are narrowed only when asked by name."""
        if self._model.is_sensitive(key, mosaic.shape):
            return True
        is_decoder = self._model.component_of(key).role in ("vae", "other")
        return is_decoder and self._is_extra(key) and key not in self._dtypes

    def _is_extra(self, key: str) -> bool:
        """The VAE and text encoders in a denoiser's file, which ComfyUI loads as plain numbers."""
        main = self._model.components[0]
        return main.role == "denoiser" and self._model.component_of(key) is not main

    @cached_property
    def _model(self) -> Model:
        return described(self._tensors)

    @cached_property
    def _reshapes(self) -> bool:
        family = self._model.components[0].family
        return family is not None and family.gguf_architecture in _RESHAPED_ARCHITECTURES

    @cached_property
    def _wide_type(self) -> DType:
        counts = Counter(tensor.dtype for tensor in self._stored.values())
        return DType.F16 if counts[DType.F16] > counts[DType.BF16] else DType.BF16

    def _move_markers(self, encodings: dict[str, Encoding]) -> None:
        """Give each marker the prefix that its weights have in the output."""
        marked: dict[Marker, dict[str, ScaledCodec]] = defaultdict(dict)
        for key, encoding in encodings.items():
            if isinstance(codec := encoding.codec, ScaledCodec) and codec.marker:
                marked[codec.marker][key] = codec
        for marker, codecs in marked.items():
            moved = marker._replace(prefix=self._new_prefix(marker.prefix, list(codecs)))
            for key, codec in codecs.items():
                encodings[key] = replace(encodings[key], codec=replace(codec, marker=moved))

    def _new_prefix(self, old: str, keys: list[str]) -> str:
        names = [self._tensors[key].sources[0].removeprefix(old) for key in keys]
        pairs = zip(keys, names, strict=True)
        starts = {key.removesuffix(name) if key.endswith(name) else None for key, name in pairs}
        if len(starts) == 1 and (start := starts.pop()) is not None:
            return start
        component = self._model.component_of(keys[0])
        if component.family:
            return component.prefix
        return old if all(key.startswith(old) for key in keys) else ""

    def _note_changes(self, encodings: Mapping[str, Encoding]) -> None:
        retyped: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
        rounded = []
        for key, encoding in encodings.items():
            mosaic, codec = self._tensors[key], encoding.codec
            old = self._sources(mosaic)[0].codec
            if isinstance(old, BlockCodec) and isinstance(codec, BlockCodec) and old != codec:
                sizes = (old.nbytes(mosaic.size), codec.nbytes(mosaic.size))
                retyped[old.label, codec.label].append(sizes)
            elif not _keeps_grid(mosaic, codec, self._stored):
                rounded.append(key)
        for (old, new), sizes in retyped.items():
            before, after = (format_size(sum(each)) for each in zip(*sizes, strict=True))
            self._notes.append(
                f"{counted(len(sizes), f'changed {old} tensor')} cannot be written in that type, "
                f"and will be {new}: {after} instead of {before}."
            )
        if rounded:
            self._notes.append(
                f"{counted(len(rounded), 'tensor')}, such as {rounded[0]}, will be rounded again: "
                "the mapping joins differently scaled weights, or cuts across their blocks."
            )


def _keeps_grid(
    mosaic: Mosaic, codec: ScaledCodec | BlockCodec, stored: Mapping[str, Stored]
) -> bool:
    """Whether elements that share a scale in the output surely shared one before."""
    if isinstance(codec, BlockCodec):
        return bool(unchanged_parts(mosaic, codec, stored))
    if not all(isinstance(stored[name], QuantisedTensor) for name in mosaic.sources):
        return False
    if codec.is_per_tensor:
        return len(mosaic.sources) == 1
    groups = codec.groups(mosaic.shape)
    band = groups.height * groups.columns
    for piece in mosaic.pieces:
        position = piece.contiguous_at(mosaic.shape)
        same_rows = codec.groups(stored[piece.source].shape)[1:] == groups[1:]
        if position is None or position % band or piece.offset % band or not same_rows:
            return False
    return True
