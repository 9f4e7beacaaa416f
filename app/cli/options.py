"""The options that every command that writes a model shares."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ...core.errors import RefusalError

if TYPE_CHECKING:
    from ...core.api import RunOptions, WriteOptions
    from ...core.plan.planner import LoraSource

_BLOCKS = re.compile(r":(?:blocks|lbw)=([^:]*)", re.IGNORECASE)
_PARTS = "Components"

LORA_HELP = (
    "A file or PEFT folder. Repeatable. :text=0.5 sets the text encoders apart, and "
    ":blocks=WEIGHTS takes a preset, a list or rules such as all=0,double_blocks.3-7=1."
)
LORA_OPTION = Option("--lora", "-l", metavar="LORA[:STRENGTH]", help=LORA_HELP)
SkipAbsent = Annotated[
    bool, Option("--skip-absent", help="Leave out parts for components the model lacks.")
]
SkipUnmatched = Annotated[
    bool, Option("--skip-unmatched", help="Leave out any layer that has no place.")
]


def _option(help_text: str, *names: str, metavar: str | None = None, panel: str = "Output") -> Any:
    return Option(
        *names, help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class AnyJob:
    """The options that never change what is written."""

    force: Annotated[bool, _option("Replace an earlier output.", "--force")] = False
    memory: Annotated[
        str | None, _option("Budget for host buffers (600MB).", metavar="SIZE", panel="Running")
    ] = None
    threads: Annotated[
        int | None, _option("The most tiles in flight.", metavar="N", panel="Running")
    ] = None
    report: Annotated[
        Path | None, _option("Also write the summary as JSON.", metavar="FILE", panel="Running")
    ] = None
    dry_run: Annotated[
        bool, _option("Plan and summarise; write no output.", "--dry-run", panel="Running")
    ] = False
    save_recipe: Annotated[
        Path | None, _option("Also save the job as a TOML recipe.", metavar="FILE", panel="Running")
    ] = None

    def run_options(self) -> RunOptions:
        return self._given()

    def _given(self, *others: str) -> Any:
        own = ("report", "explain", "save_recipe", *others)
        given = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in own}
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True, slots=True, kw_only=True)
class Running(AnyJob):
    """Those of a job that may write a model."""

    device: Annotated[
        str | None,
        _option("auto (default), cpu, cuda, cuda:N or mps.", metavar="NAME", panel="Running"),
    ] = None
    vram: Annotated[
        str | None, _option("Budget for GPU buffers.", metavar="SIZE", panel="Running")
    ] = None
    explain: Annotated[
        bool, _option("Print which slice goes where.", "--explain", panel="Running")
    ] = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Writing(Running):
    output: Annotated[
        Path, _option("A .safetensors, .sft or .gguf file, or else a folder.", "--output", "-o")
    ]
    dtype: Annotated[
        str,
        _option(
            "keep (default), bf16, fp16, fp32, fp8, fp8-e5m2, fp8-scaled, "
            "or a GGUF type such as q8_0.",
            metavar="TYPE",
        ),
    ] = "keep"
    keep_wide: Annotated[
        list[str] | None, _option("Do not narrow these tensors. Repeatable.", metavar="PATTERN")
    ] = None
    rounding: Annotated[
        str, _option("auto (default), nearest, stochastic or best.", metavar="METHOD")
    ] = "auto"
    seed: Annotated[int, _option("Seed of the rounding's dither.", metavar="N")] = 0
    layout: Annotated[str | None, _option("native or diffusers.", metavar="NAME")] = None
    max_shard_size: Annotated[
        str | None, _option("Write Hugging Face shards of this size, such as 5GB.", metavar="SIZE")
    ] = None
    shards: Annotated[int | None, _option("Write N tensor-parallel shards.", metavar="N")] = None
    shard_axis: Annotated[
        list[str] | None,
        _option("Cut these tensors on this axis, or on none. Repeatable.", metavar="PATTERN=AXIS"),
    ] = None
    metadata: Annotated[
        list[str] | None, _option("Set a metadata entry. Repeatable.", metavar="KEY=TEXT")
    ] = None
    remove_metadata: Annotated[
        list[str] | None, _option("Leave a metadata entry out. Repeatable.", metavar="KEY")
    ] = None
    take: Annotated[
        list[str] | None,
        _option("Bake in or swap a component, as vae=FILE.", metavar="ROLE=FILE", panel=_PARTS),
    ] = None
    strip: Annotated[
        list[str] | None,
        _option("Leave out vae, text, ema or another.", metavar="ROLE", panel=_PARTS),
    ] = None
    only: Annotated[str | None, _option("Save this one alone.", metavar="ROLE", panel=_PARTS)] = (
        None
    )
    component_dtype: Annotated[
        list[str] | None,
        _option("Its own dtype, as vae=fp32.", metavar="ROLE=TYPE", panel=_PARTS),
    ] = None

    def library_options(self) -> WriteOptions:
        options = self._given(
            "output", "shard_axis", "metadata", "remove_metadata", "component_dtype"
        )
        options["take"] = {
            role: _in_home(file)
            for role, file in _pairs(self.take, "ROLE=FILE", "vae=vae.safetensors").items()
        }
        options["component_dtypes"] = _pairs(self.component_dtype, "ROLE=TYPE", "vae=fp32")
        options["shard_axes"] = dict(map(_shard_axis, self.shard_axis or ()))
        removed = dict.fromkeys(self.remove_metadata or ())
        options["metadata"] = removed | _pairs(self.metadata, "KEY=TEXT", "modelspec.title=Ink")
        return options


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraWriting(AnyJob):
    output: Annotated[
        Path | None, _option("A .safetensors file, or else a peft folder.", "--output", "-o")
    ] = None
    dtype: Annotated[str, _option("keep (default), bf16, fp16 or fp32.", metavar="TYPE")] = "keep"


def with_writing_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's first parameter, a kind of `AnyJob`, into the options it holds."""
    first, *own = inspect.signature(command, eval_str=True).parameters.values()
    group = first.annotation
    shared = inspect.signature(group.__init__).parameters
    types = {
        k: v for c in group.__mro__ for k, v in inspect.get_annotations(c, eval_str=True).items()
    }

    def expanded(**values: Any) -> None:
        command(group(**{name: values.pop(name) for name in types}), **values)

    parameters = [*own, *(shared[name].replace(annotation=hint) for name, hint in types.items())]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]
    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    expanded.__name__, expanded.__doc__ = command.__name__, command.__doc__
    return expanded


def _in_home(path: str) -> Path:
    """A shell leaves ~ alone inside an argument. pathlib's own raises for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def parse_lora(text: str) -> LoraSource:
    """PATH or PATH:STRENGTH, then any of :text=0.5 for a component and :blocks=WEIGHTS."""
    path, strengths, weights = text, {}, ""
    if found := _BLOCKS.search(text):
        path, weights = text[: found.start()] + text[found.end() :], found[1]
    while "*" not in strengths and not os.path.exists(path):  # noqa: PTH110 (it may be too long)
        head, colon, tail = path.rpartition(":")
        component, _, number = tail.rpartition("=")
        try:
            strengths[component.strip().lower() or "*"] = float(number if colon else "")
        except ValueError:
            if colon and os.path.exists(head):  # noqa: PTH110
                remedy = "Write it with a decimal point, like lora.safetensors:0.8."
                raise RefusalError(
                    f"{tail!r} is not a strength", file=head, remedy=remedy
                ) from None
            break
        path = head
    file = _in_home(path)
    return (file, strengths, weights) if weights else (file, strengths)


def _pairs(texts: list[str] | None, form: str, example: str) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        key, equals, pairs[key] = text.partition("=")
        if not equals:
            raise RefusalError(f"{text!r} is not {form}", remedy=f"Write it like {example}.")
    return pairs


def _shard_axis(text: str) -> tuple[str, int | None]:
    pattern, _, axis = text.rpartition("=")
    if not pattern or not (axis.lower() == "none" or axis.removeprefix("-").isdecimal()):
        remedy = "Write it like o_proj.weight=1 or embed_tokens=none."
        raise RefusalError(f"{text!r} is not PATTERN=AXIS", remedy=remedy)
    return pattern, None if axis.lower() == "none" else int(axis)
