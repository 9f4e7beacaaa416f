"""From a program's text to its statements."""

from __future__ import annotations

import re
from string import ascii_letters

from ..collector import collector_paused
from ..errors import RefusalError
from .attributes import Attribute, integer, read_options
from .errors import AoaError, TokenError
from .lexer import FUSED_FLAGS, QUOTES, words
from .limits import (
    MAX_COMMAS,
    MAX_NAME_LENGTH,
    MAX_NAMES,
    MAX_PARTS,
    MAX_PROGRAM_CHARACTERS,
    MAX_STATEMENTS,
    Budget,
)
from .patterns import Pattern
from .syntax import NOTHING, Cast, Form, Name, Options, Program, Statement, located

_NAME_STARTS = frozenset(ascii_letters + "_$*")
_END = "\n"
_PATTERN_COST = 10


@collector_paused()
def parse(text: str, name: str = "program") -> Program:
    _check_length(text, name)
    parser = _Parser()
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        try:
            parser.read_line(line, number)
        except RefusalError as fault:
            error = located(fault, number, line, parser.first, parser.at - 1)
            error.file = name
            raise error from None
    return Program(text, name, tuple(parser.statements))


def _check_length(text: str, name: str) -> None:
    for count, limit, unit in (
        (len(text), MAX_PROGRAM_CHARACTERS, "characters"),
        (text.count("->"), MAX_STATEMENTS, "statements"),
        (text.count(","), MAX_COMMAS, "commas"),
    ):
        if count > limit:
            problem = f"a program may have {limit:,} {unit}, not {count:,}"
            error = AoaError(problem, line=1, column=1, length=1, remedy="Use placeholders.")
            error.file = name
            raise error


class _Parser:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.first = self.at = 0
        self._words: list[str] = []
        self._is_pattern = False
        self._listed = Budget(MAX_NAMES, "names")

    def read_line(self, line: str, number: int) -> None:
        self._words = found = words(line)
        found += (_END, _END)
        self.at = 0
        # Programs joined from lists of strings sometimes have two statements on a line.
        while found[self.at] != _END:
            self.first, self._is_pattern = self.at, False
            left = self._names(on_right=False)
            self._expect("->")
            right = self._names(on_right=True)
            options = read_options(self._attributes())
            if found[self.at] != _END and "->" not in found[self.at :]:
                raise self._unexpected("a comma")
            form = _form(left, right, options)
            is_pattern = self._is_pattern or bool(options.bounds)
            self.statements.append(
                Statement(
                    form, left, right, options, is_pattern, number, line, self.first, self.at - 1
                )
            )

    def _names(self, *, on_right: bool) -> tuple[Name, ...]:
        found, names = self._words, []
        while True:
            token = self.at
            text = found[token]
            quoted = text[0] in QUOTES and len(text) > 2
            if not quoted and text[0] not in _NAME_STARTS:
                raise self._unexpected("a name")
            if len(text) > MAX_NAME_LENGTH:
                raise TokenError(f"a name may have {MAX_NAME_LENGTH:,} characters", token)
            self.at += 1
            text = text[1:-1] if quoted else NOTHING if text == "_" else text
            texts = self._range(text) if found[self.at] == "[" else (text,)
            transposed = found[self.at] == "^T"
            if transposed:
                if on_right:
                    raise TokenError("^T is allowed on the left only", self.at)
                self.at += 1
            if "$" in text or "*" in text or "\\" in text:
                names += [self._pattern(each, token, transposed, on_right) for each in texts]
            else:
                for each in texts:
                    names.append(Name(each, token, None, transposed))
            if found[self.at] != ",":
                return tuple(names)
            following = found[self.at + 1]
            if on_right and (
                following == _END or following in FUSED_FLAGS or found[self.at + 2] == "="
            ):
                return tuple(names)
            self.at += 1

    def _pattern(self, text: str, token: int, transposed: bool, on_right: bool) -> Name:
        try:
            pattern = Pattern(text, on_right=on_right)
        except RefusalError as error:
            raise TokenError(error.problem, token, error.remedy) from None
        if not pattern.fields:
            return Name(pattern.prefix, token, None, transposed)
        self._is_pattern = True
        return Name(text, token, pattern, transposed)

    def _range(self, stem: str) -> list[str]:
        self._expect("[")
        start = self._index()
        self._expect(":")
        stop = self._index()
        self._expect("]")
        if not 0 < stop - start <= MAX_PARTS:
            problem = f"a range lists 1 to {MAX_PARTS:,} names, not {stop - start:,}"
            raise TokenError(problem, self.at - 2)
        self._listed.spend((stop - start) * (_PATTERN_COST if "$" in stem or "*" in stem else 1))
        # Braces keep the added `_` out of a placeholder's name.
        stem = re.sub(r"(?<!\\)\$([A-Z][A-Z_]*)$", r"${\1}", stem)
        return [f"{stem}_{index}" for index in range(start, stop)]

    def _index(self) -> int:
        if not self._words[self.at].isdecimal():
            raise self._unexpected("an index")
        self.at += 1
        return integer(self._words[self.at - 1], 0)

    def _attributes(self) -> tuple[Attribute, ...]:
        found, attributes = self._words, []
        while found[self.at] == ",":
            token = self.at = self.at + 1
            name = found[token]
            if name == _END:
                break
            if found[token + 1] == "=":
                self.at += 2
                value = found[self.at]
                if not value[-1].isalnum() and not (value[0] in QUOTES and len(value) > 1):
                    raise self._unexpected("a number or a quoted value")
                attributes.append((name, value, token))
            elif name in FUSED_FLAGS:
                attributes.append((name, "", token))
            else:
                raise self._unexpected("an attribute such as axis=0")
            self.at += 1
        return tuple(attributes)

    def _expect(self, word: str) -> None:
        if self._words[self.at] != word:
            raise self._unexpected(word)
        self.at += 1

    def _unexpected(self, wanted: str) -> TokenError:
        word = self._words[self.at]
        found = "the end of the line" if word == _END else repr(word[:40])
        remedy = ""
        if word in QUOTES:
            remedy = "Close the quotation."
        elif word == "[":
            remedy = 'Put a list in quotes, as in permute="[1,0]".'
        elif word[0] not in _NAME_STARTS and word not in (_END, "->", ",", "=", "^T"):
            remedy = "Put quotes round a name that starts with a digit or holds other signs."
        return TokenError(f"expected {wanted}, found {found}", self.at, remedy)


def _is_list(names: tuple[Name, ...]) -> bool:
    pattern = names[0].pattern
    return len(names) > 1 or (pattern is not None and pattern.is_list)


def _form(left: tuple[Name, ...], right: tuple[Name, ...], options: Options) -> Form:
    if len(right) == 1 and not right[0].text:
        form = Form.REMOVE
    elif len(left) == 1 and not left[0].text:
        _check_addition(options)
        return Form.ADD
    elif _is_list(right):
        if _is_list(left):
            raise RefusalError(
                "a statement cannot have several names on both sides",
                remedy="Concat into one name, then split it. To rename by pattern, use $N or **.",
            )
        form = Form.SPLIT
    else:
        form = Form.JOIN if _is_list(left) or options.stack else Form.MOVE
    for name in left:
        if not name.text:
            raise TokenError("_ must stand alone on the left", name.token)
    if options.shape is not None:
        raise RefusalError("shape belongs to `_ -> name`", remedy="Did you mean reshape?")
    if options.axis is None and form in (Form.SPLIT, Form.JOIN):
        action = "split" if form is Form.SPLIT else "concat"
        raise RefusalError(f"a {action} needs an axis", remedy="Add axis=0, for rows.")
    if options.fused:
        _check_fused(options.fused, left, right)
    elif form is Form.MOVE and (options.sizes or options.ratio):
        raise RefusalError("sizes and ratio belong to a split or a concat")
    return form


def _check_addition(options: Options) -> None:
    only_casts = all(isinstance(step, Cast) for step in options.steps)
    if options.axis is not None or not only_casts:
        raise RefusalError("`_ -> name` takes only shape and dtype")
    if options.shape is not None and not options.steps:
        raise RefusalError("a tensor of zeros needs a dtype beside its shape")


def _check_fused(flag: str, left: tuple[Name, ...], right: tuple[Name, ...]) -> None:
    count = 2 if flag == "fused_ffn" else 3
    allowed = [(1, count), (count, 1)] + ([] if flag == "fused_qkv" else [(1, 1)])
    if (len(left), len(right)) not in allowed or any(_is_list((n,)) for n in left + right):
        forms = ", ".join(f"{inputs} -> {outputs}" for inputs, outputs in allowed)
        raise RefusalError(f"{flag} takes {forms} names, not {len(left)} -> {len(right)}")
