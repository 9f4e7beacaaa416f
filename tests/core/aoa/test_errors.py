"""Refusals: where they point, and what they say."""

import random

import pytest

from tensorweld.core.aoa import AoaError, evaluate, parse, tokens
from tensorweld.core.dtypes import DType
from tensorweld.core.errors import RefusalError
from tests.core.aoa.arrays import Header

SOURCES = {
    "a": Header((4, 3)),
    "b": Header((2, 5)),
    "half": Header((4, 3), DType.F16),
    "ids": Header((4,), DType.I64),
    "h.0.weight": Header((4, 3)),
    "h.1.weight": Header((4, 3)),
    "s": Header((4, 3)),
    "s.w_0": Header((4, 3)),
}
QKV = "num_heads=2, num_key_value_groups=1"


def refusal(text, **options):
    with pytest.raises(AoaError) as caught:
        evaluate(parse(text, "my.aoa"), SOURCES, **options)
    return caught.value


@pytest.mark.parametrize(
    ("line", "marked", "words"),
    [
        ("h.1.wieght -> x", "h.1.wieght", "nearest key is h.1.weight"),
        ("h.$N.weight, h.$N.bias -> x.$N, axis=0", "h.$N.bias", "no tensor named h.0.bias"),
        ("a - > b", "-", "expected ->"),
        ("a -> 0.w", "0", "Put quotes"),
        ("a -> b c", "c", "expected a comma"),
        ("a ->", "", "end of the line"),
        ("a -> b^T", "^T", "left only"),
        ("a -> x, axsi=0", "axsi", "Did you mean axis?"),
        ("a -> x, permute=[1,0]", "[", "in quotes"),
        ("a -> x, dtype='int8'", "'int8'", "bfloat16"),
        ("a -> x.$n", "x.$n", "upper-case"),
        ("h$A$B$C -> x", "h$A$B$C", "run together"),
        ("a -> x.$N", "x.$N", "$N has no value"),
        ("h.$N.weight -> x.${N**9}", "x.${N**9}", "arithmetic"),
        ("a -> x.*, axis=0", "x.*", "range"),
        ("e.*.w -> x, axis=0", "e.*.w", "no tensor named e.*.w"),
        ('a -> x, y, axis=0, sizes="[c:0,*]"', '"[c:0,*]"', "no tensor named c"),
        ("a -> p[0:999999999], axis=0", "999999999", "65,536"),
        ("a -> x, y", None, "needs an axis"),
        ("a, b -> x, y, axis=0", None, "both sides"),
        ("a -> x, y, axis=1", None, "a [4, 3] does not divide into 2"),
        ("a -> x, y, axis=2", None, "a [4, 3] has no axis 2"),
        ("a -> x, x, axis=0", None, "x more than once"),
        ("h.$N.weight -> x", None, "x more than once"),
        ("h.$LAYER_ID.weight -> x", None, "x more than once"),
        ('a -> x, y, axis=0, sizes="[1,2]"', None, "do not add up"),
        ('a, a -> x, axis=0, ratio="[1,3]"', None, "[4, 4] on axis 0, not [2, 6]"),
        ("a, b -> x, axis=0", None, "a [4, 3] and b [2, 5]"),
        ("a, b -> x, stack=0", None, "a [4, 3] and b [2, 5]"),
        ("a, half -> x, axis=0", None, "float32 and half is float16"),
        ("a, s -> x, axis=0", None, "s.w_0 but no a.w_0"),
        ('a -> x, permute="[0,0]"', None, "no order of the axes"),
        ('a -> x, reshape="[5,-1]"', None, "12 elements"),
        ("a -> x, src_dtype='float16', dst_dtype='float32'", None, "float32, not float16"),
        ("ids -> x, dtype='float32'", None, "int64"),
        ("h.$LAYER_ID_OFFSET.weight -> g.$LAYER_ID_OFFSET", None, "is -1"),
        ("h.$N.weight -> g.${1//N}", None, "divides by zero"),
        ("h.${I+J}.weight -> g.$I.$J", None, 'J="0:4"'),
        (f"a -> x, fused_qkv_old, {QKV}, axis=0, dst_tp=2", None, "among 2 shards"),
        ("a -> q, k, v, fused_qkv", None, "needs num_heads"),
        ('a -> x.$I.$J, I="0:99999", J="0:99999"', None, "combinations"),
        ('h.${I*J}.weight -> x.$I.$J, I="0:99999", J="0:99999"', None, "combinations"),
        ("_ -> x, shape='[9999999,9999999]', dtype='float32'", None, "past the limit"),
    ],
)
def test_the_fault_is_marked(line, marked, words):
    error = refusal(f"# comment\n\n{line}")
    assert error.line == 3
    assert line[error.column - 1 :][: error.length] == (line if marked is None else marked)
    assert str(error).startswith(f"my.aoa, line 3, column {error.column}: ")
    assert words in str(error)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x, y -> a, axis=0", "where to cut a [4, 3]"),
        ("x -> p, q, axis=0\ny -> r, t, axis=0\np, r -> a, axis=0", "where to cut"),
        ("x -> p, q, axis=0\ny -> q\np, q -> a, axis=0", "where to cut"),
        ("x -> p, q, axis=0\nz.** -> **\np, q -> a, axis=0", "where to cut"),
        ("x -> a, _, axis=0", "discards a part"),
        ("x -> a, y, axis=0\ny -> _", "y has no data"),
        ("x -> a, dtype='float32'", "src_dtype"),
        ("x -> a, reshape='[4,3]'", "src_shape"),
        ("e.* -> a, axis=0", "which numbers"),
        ('x.$I.$J -> h.${I+J}.weight, I="0:2", J="0:2"', "several values"),
    ],
)
def test_a_reverse_never_guesses(text, words):
    assert words in str(refusal(text, reverse=True))


def test_the_model_to_imitate_is_checked():
    assert "x is [4, 3], but [3, 4]" in str(refusal("a -> x", like={"x": Header((3, 4))}))
    with pytest.raises(RefusalError, match=r"nothing makes out\.bias .* nearest key is out\.b\."):
        evaluate(parse("a -> out.b"), SOURCES, like={"out.bias": Header((4, 3))})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a, a -> a, axis=0", "pieces"),
        ("a -> p[0:60000], axis=0", "200,000 names"),
        ("a -> a " * 1300, "250,000 statements"),
        ("h.** -> h.**" + "x" * 100, "characters long"),
        ("a -> a, dtype='float16', dtype='float32'", "16 times"),
    ],
    ids=lambda text: text[:24],
)
def test_runaway_programs_stop(line, words):
    assert words in str(refusal(f"{line}\n" * 200))


def test_half_typed_programs_are_refused_cleanly():
    """The editor evaluates after every keystroke, so no text may raise anything else."""
    lines = [
        'h.$N.** -> x.${N+1}.**, y.$N.**, axis=0, sizes="[b:0, *]", N="0:last"',
        "h.*.weight^T -> all, stack=-1, permute='[0,2,1]', reshape='[-1]', src_shape='[3,4,2]'",
        f"a -> q, k, v, fused_qkv_old, {QKV}, axis=0, src_dtype='float32', dst_dtype='float16'",
        "a -> p[0:2], axis=0 p_1, p_0 -> 'r', axis=0, ratio='[1,1]', keep=true",
        "_ -> z.$I, shape='[0,2]', dtype=bf16, I='0:2' z.* -> _",
        "_ -> z z -> y y^T -> x x, a -> w, fused_ffn",
    ]
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        line = rng.choice(lines)
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(line) + 1)
            line = (
                line[:at]
                + rng.choice(["", "", *"_*$0-,'\"{}[]:\\ ²é"])
                + line[at + rng.choice([0, 1, 1, 5, 20]) :]
            )
        assert all(0 <= token.start < token.stop <= len(line) for token in tokens(line))
        try:
            program = parse(line)
            evaluate(program, evaluate(program, SOURCES).tensors, reverse=True)
            outcomes.add("ran")
        except AoaError as error:
            assert 1 <= error.column <= len(line) + 1
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
