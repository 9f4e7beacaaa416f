"""Names that hold placeholders: matching keys, and filling them in."""

from __future__ import annotations

import re
from functools import cached_property

from ..errors import RefusalError
from .arithmetic import Expression
from .lexer import PLACEHOLDER

STAR = "*"
OFFSET = "LAYER_ID_OFFSET"
PADDLE_FIELDS = frozenset(("LAYER_ID", "EXPERT_ID", OFFSET, f"={OFFSET}-1", STAR))
_MAX_FIELDS = 8
_MAX_GLOBS = 3

Binding = dict[str, str]
"""The text of each field: `N` for `$N`, `=N+1` for `${N+1}`, `**1` for a name's first `**`."""


class Pattern:
    def __init__(self, text: str, *, on_right: bool = False) -> None:
        self.expressions: dict[str, Expression] = {}
        self.slots: list[str] = []
        self.literals = [""]
        self._globs = 0
        position = 0
        for match in PLACEHOLDER.finditer(text):
            self._add_literal(text[position : match.start()])
            position = match.end()
            if match[0][0] == "\\":
                self.literals[-1] += match[0][1]
            else:
                self.slots.append(self._field(match[0], on_right))
                self.literals.append("")
        self._add_literal(text[position:])
        if len(self.slots) > _MAX_FIELDS or self._globs > _MAX_GLOBS:
            raise RefusalError(
                f"a name may hold {_MAX_FIELDS} placeholders, {_MAX_GLOBS} of them **"
            )
        if self.slots.count(STAR) > 1:
            raise RefusalError("a name may hold only one *")
        # Each of these multiplies the ways in which a key can be matched.
        if sum(not text or text.isdigit() for text in self.literals[1:-1]) > 1:
            raise RefusalError("too many placeholders run together; put text between them")
        self.fields = tuple(dict.fromkeys(self.slots))
        self.is_list = STAR in self.fields
        self.prefix = self.literals[0]
        self.landmark = max(self.literals[1:], key=len, default="")
        inner = [name for each in self.expressions.values() for name in each.variables]
        plain = [field for field in self.fields if field != STAR and field[0] != "="]
        self.variables = tuple(dict.fromkeys(plain + inner))
        escaped = [part.replace("{", "{{").replace("}", "}}") for part in self.literals]
        slots = [f"{{{slot}}}" for slot in self.slots]
        self.fill = "".join(map(str.__add__, escaped, [*slots, ""])).format_map

    def _add_literal(self, text: str) -> None:
        if "$" in text:
            raise RefusalError(
                "$ starts a placeholder, whose name is upper-case letters and _",
                remedy="Write $N or ${N+1}; inside quotes, \\$ is the character itself.",
            )
        self.literals[-1] += text

    def _field(self, spelling: str, on_right: bool) -> str:
        if spelling == "**":
            self._globs += 1
            return f"**{self._globs}"
        text = "".join(spelling.strip("${}").split())
        if text == OFFSET and on_right:
            text += "-1"
        if spelling == STAR or re.fullmatch(r"[A-Z][A-Z_]*", text):
            return text
        self.expressions[f"={text}"] = Expression(text)
        return f"={text}"

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """Its groups are the `fields`, in order."""
        parts = [re.escape(self.prefix)]
        for index, slot in enumerate(self.slots):
            if slot in self.slots[:index]:
                parts.append(f"(?:\\{self.fields.index(slot) + 1})")
            else:
                parts.append("(.+?)" if slot.startswith("**") else "([0-9]{1,18})")
            parts.append(re.escape(self.literals[index + 1]))
        return re.compile("".join(parts), re.DOTALL)


def spelling(variable: str) -> str:
    return "**" if variable.startswith("**") else f"${variable}"
