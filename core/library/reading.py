"""Mixes from whatever is pasted or dropped."""

from __future__ import annotations

import json
import re
from pathlib import Path

from ..errors import RefusalError, naming_file
from ..storage.safetensors_format import read_start
from ..user_files import read_text
from .comfy_graph import graph_of
from .comfy_mixes import workflow_mixes
from .mixes import Mix, prompt_mix
from .png_text import SIGNATURE, png_texts

MIX_SUFFIXES = (".json", ".png", ".txt")
MAX_TEXT = 32_000_000
# "prompt" is the graph that really ran, with every switch and subgraph resolved.
_IN_IMAGES = ("prompt", "workflow", "parameters")
# A prompt may start with a brace too, as in {red|blue}. Chat programs put a fence round JSON.
_JSON_START = re.compile(r'\ufeff?\s*+(?:```\w*\s*+)?(?=\{\s*")')


def parse_mixes(text: str) -> tuple[Mix, ...]:
    """From a prompt or a ComfyUI workflow's JSON: at least one mix, or else a refusal.

    A workflow gives one for each chain of LoRAs that ends in a sampler.
    """
    if len(text) > MAX_TEXT:
        raise RefusalError(f"the text is over the limit of {MAX_TEXT:,} characters")
    if start := _JSON_START.match(text):
        mixes = _from_json(text[start.end() :].rstrip().removesuffix("```"))
        problem = "no LoRA loader that is turned on leads to a sampler in this workflow"
    else:
        mixes, problem = [prompt_mix(text)], "the text has no tag such as <lora:name:0.8>"
    if found := tuple(mix for mix in mixes if mix.loras or mix.notes):
        return found
    raise RefusalError(problem)


def read_mixes(path: Path) -> tuple[Mix, ...]:
    """The same from a text or JSON file, or from a PNG that ComfyUI or Forge saved."""
    with naming_file(path):
        if not read_start(path).startswith(SIGNATURE):
            return parse_mixes(read_text(path, MAX_TEXT))
        texts, first = png_texts(path, _IN_IMAGES, MAX_TEXT), None
        for name in filter(texts.__contains__, _IN_IMAGES):
            try:
                return parse_mixes(texts[name])
            except RefusalError as refusal:
                first = first or refusal
        raise first or RefusalError(
            "the image holds no workflow or prompt",
            remedy="Sites and editors often remove it. Use the file as it was first saved.",
        )


def _from_json(text: str) -> list[Mix]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"this is not valid JSON ({error})") from None
    try:
        nodes = graph_of(document)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        nodes = []
    if not nodes:
        raise RefusalError("this JSON is not a ComfyUI workflow")
    return workflow_mixes(nodes)
