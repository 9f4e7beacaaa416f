"""Block weights: multipliers on a LoRA's strength, by block and by layer. Plain data and text."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from math import isfinite

from ..errors import RefusalError

MAX_TEXT = 100_000
_SYNTAX = "Write numbers such as 1,0,0.5,…, or rules such as all=0, double_blocks.3-7=1, mlp=0.5."
# Preset files put a name before each list, and prompts put lbw= there.
_LABEL = re.compile(r"^(?:[^,=:\n]*:|lbw=)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class BlockWeights:
    """`numbers` is a pasted list, and `rules` are (selector, weight) pairs that follow it.

    A selector names blocks or layers. A tensor's multiplier is that of the last block rule that
    matches it times that of the last layer rule. `blocks.Blocks` gives both their meaning for a
    model. The empty value is false and changes nothing, and `str` gives what `parse` reads.
    """

    numbers: tuple[float, ...] = ()
    rules: tuple[tuple[str, float], ...] = ()

    @staticmethod
    def parse(text: str) -> BlockWeights:
        """A list of numbers, rules, or a list and then rules. For presets see `block_presets`."""
        if len(text) > MAX_TEXT:
            raise RefusalError(f"block weights are limited to {MAX_TEXT:,} characters")
        text = _LABEL.sub("", text.strip().strip("\"'"), count=1).strip()
        text = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
        numbers: list[float] = []
        rules: list[tuple[str, float]] = []
        for line in filter(str.strip, text.replace("，", ",").splitlines()):
            for item in line.strip().removesuffix(",").split(","):
                selector, equals, value = item.rpartition("=")
                if equals and selector.strip():
                    rules.append((selector.strip(), _number(value, item)))
                elif equals or rules:
                    raise RefusalError(f"{item.strip()!r} is not a rule", remedy=_SYNTAX)
                else:
                    numbers += [_number(each, each) for each in item.split() or [""]]
        return BlockWeights(tuple(numbers), tuple(rules))

    def with_rule(self, selector: str, weight: float | None) -> BlockWeights:
        """With this as the last rule, in place of any for the same selector. None removes it."""
        rules = tuple(rule for rule in self.rules if rule[0] != selector)
        return replace(self, rules=rules if weight is None else (*rules, (selector, weight)))

    def __bool__(self) -> bool:
        return bool(self.numbers or self.rules)

    def __str__(self) -> str:
        rules = (f"{selector}={_shown(weight)}" for selector, weight in self.rules)
        return ", ".join(filter(None, (",".join(map(_shown, self.numbers)), *rules)))


NO_WEIGHTS = BlockWeights()


def _number(text: str, item: str) -> float:
    try:
        if isfinite(value := float(text.replace("−", "-"))):
            return value
    except ValueError:
        pass
    raise RefusalError(f"{item.strip()[:60]!r} is not a block weight", remedy=_SYNTAX)


def _shown(weight: float) -> str:
    return repr(float(weight)).removesuffix(".0")
