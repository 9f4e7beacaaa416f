"""Changes to a text that tend to keep it well formed, so that they reach past the syntax."""

import re

_VALUE = re.compile(
    rb"""\[[^\[\]{}]*\]|"(?:[^"\\]|\\.)*"|'[^']*'|-?\d+(?:\.\d+)?|true|false""", re.DOTALL
)
_WORD = re.compile(rb"\w+")
_ODD = [
    *b'0 -1 1 3 0.5 1e999 NaN null true [] {} [[]] [0] "" "." ".." "\\u0000" "\\ud800"'.split(),
    *(str(number).encode() for number in (2**31, 2**62, 10**400)),
    b'"' + b"a" * 300 + b'"',
    b"[" * 600 + b"]" * 600,
]


def mutated(data, rng):
    found = list(rng.choice([_VALUE, _VALUE, _WORD]).finditer(data))
    if not found or rng.random() < 0.2:
        at = rng.randrange(len(data) + 1)
        return data[:at] + rng.randbytes(1) + data[at + 1 :]
    start, stop = rng.choice(found).span()
    return data[:start] + rng.choice([rng.choice(_ODD), rng.choice(found)[0]]) + data[stop:]
