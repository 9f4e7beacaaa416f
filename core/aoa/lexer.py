"""The lexical rules, for the parser and the editor's highlighter."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

FUSED_FLAGS = ("fused_qkv", "fused_qkv_old", "fused_ffn")
ATTRIBUTES = (
    *("axis", "sizes", "ratio", "stack", "permute", "reshape", "src_shape", "shape", "keep"),
    *("dtype", "src_dtype", "dst_dtype", "num_heads", "num_key_value_groups", "src_tp", "dst_tp"),
)
QUOTES = "\"'"

# Paddle's placeholders need no braces before `_`, as in `$LAYER_ID_weight`.
PLACEHOLDER = re.compile(
    r"\\.|\*\*?|\$\{[^}]*\}|\$(?:LAYER_ID_OFFSET|LAYER_ID|EXPERT_ID)(?![A-Z])|\$[A-Z][A-Z_]*"
)
_RULES = {
    "name": r"(?=[A-Za-z_$*])(?:[A-Za-z0-9_.*]+|\$\{[^}]*\}|\$|\^(?!T(?![\w.])))+",
    "arrow": r"->",
    "punctuation": r"[,=\[:\]]",
    "number": r"-?[0-9]+",
    "transpose": r"\^T",
    "string": r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""",
    "comment": r"\#.*",
    "error": r"\S",
}
_WORD = re.compile("|".join(_RULES.values()))
_TOKEN = re.compile("|".join(f"(?P<{kind}>{rule})" for kind, rule in _RULES.items()))

Kind = Literal[
    "name",
    "placeholder",
    "attribute",
    "arrow",
    "punctuation",
    "number",
    "transpose",
    "string",
    "comment",
    "error",
]


class Token(NamedTuple):
    """The characters `line[start:stop]`."""

    kind: Kind
    start: int
    stop: int


def words(line: str) -> list[str]:
    """The text of each token before the comment."""
    found = _WORD.findall(line)
    if found and found[-1][0] == "#":
        found.pop()
    return found


def span(line: str, first: int, last: int) -> tuple[int, int]:
    """The column and length of a stretch of `words`. Past the last word is the line's end."""
    spans = [match.span() for match in _WORD.finditer(line) if match[0][0] != "#"]
    if first >= len(spans):
        return (spans[-1][1] if spans else 0) + 1, 1
    return spans[first][0] + 1, spans[min(last, len(spans) - 1)][1] - spans[first][0]


def tokens(line: str) -> list[Token]:
    """What to highlight, in order and without overlap. Any text is accepted."""
    matches = list(_TOKEN.finditer(line))
    found: list[Token] = []
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        kind: Kind = match.lastgroup  # pyright: ignore[reportAssignmentType]
        start, stop = match.span()
        if kind == "name" and (match[0] in FUSED_FLAGS or (following and following[0] == "=")):
            kind = "attribute"
        elif kind == "name":
            for placeholder in PLACEHOLDER.finditer(line, start, stop):
                found += [Token(kind, start, placeholder.start())]
                found += [Token("placeholder", *placeholder.span())]
                start = placeholder.end()
        found.append(Token(kind, start, stop))
    return [token for token in found if token.stop > token.start]


def quote(key: str) -> str:
    """A tensor's key as a program must spell it."""
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.]*", key) and key not in ("_", *FUSED_FLAGS):
        return key
    return '"' + re.sub(r'["\\$*]', r"\\\g<0>", key) + '"'
