"""Each construct against the same steps in numpy, and back again."""

import numpy as np
import pytest

from tensorweld.core.aoa import evaluate, parse, quote, tokens
from tensorweld.core.dtypes import DType
from tests.core.aoa.arrays import Header, assert_same, headers, numbered, run, values_of


def both_ways(text, source, expected, *, recorded=False):
    assert_same(run(text, source), expected)
    shapes = evaluate(parse(text), headers(source)).shapes_to_record if recorded else None
    assert_same(run(text, expected, reverse=True, recorded_shapes=shapes), source)


def renames(text, names):
    source = numbered(dict.fromkeys(names, (2,)))
    both_ways(text, source, {names[name]: array for name, array in source.items()})


def test_prefix_renames_take_whole_names_only():
    names = {"in.fc.weight": "x.lin.weight", "in.fc.a.b": "x.lin.a.b", "my.in.fc.w": "my.in.fc.w"}
    renames("in.fc.** -> x.lin.**", names)


def test_renumbering_chains_into_renames_inside_blocks():
    text = """
    input_blocks.${3*I+J+1}.0.** -> down.$I.resnets.$J.**, I="0:4", J="0:2"
    input_blocks.${3*I+3}.0.op.** -> down.$I.sampler.**
    **.in_layers.0.** -> **.norm1.**
    """
    names = {
        "input_blocks.0.0.weight": "input_blocks.0.0.weight",
        "input_blocks.1.0.in_layers.0.bias": "down.0.resnets.0.norm1.bias",
        "input_blocks.3.0.op.weight": "down.0.sampler.weight",
        "input_blocks.5.0.in_layers.0.weight": "down.1.resnets.1.norm1.weight",
        "input_blocks.9.0.op.bias": "down.2.sampler.bias",
        "input_blocks.11.0.skip.weight": "down.3.resnets.1.skip.weight",
    }
    renames(text, names)


def test_names_trade_places():
    text = "**.norm2.** -> **.held.**\n**.norm3.** -> **.norm2.**\n**.held.** -> **.norm3.**"
    renames(text, {"b.0.norm2.w": "b.0.norm3.w", "b.0.norm3.w": "b.0.norm2.w"})


def test_a_shift_reads_every_block_before_it_writes_any():
    renames("b.$N.w -> b.${N+1}.w", {"b.0.w": "b.1.w", "b.1.w": "b.2.w", "b.2.w": "b.3.w"})


def test_division_reverses_within_bounds():
    names = {f"a.{n}": f"b.{n // 2}.{n % 2}" for n in range(5)}
    renames('a.$N -> b.${N//2}.${N%2}, N="0:8"', names)


def test_padding_braces_quotes_and_a_repeated_placeholder():
    text = """
    h.$LAYER_ID.x$LAYER_ID -> g.$LAYER_ID_w
    p${N}q -> "0.a-b.$N"
    'price\\$' -> "_"
    """
    renames(text, {"h.007.x007": "g.007_w", "h.1.x2": "h.1.x2", "p3q": "0.a-b.3", "price$": "_"})


@pytest.mark.parametrize("key", ["a.b", "0.w", 'a"\\$*#b', "_", "fused_ffn", "é ü", "axis", "x^T"])
def test_any_key_can_be_quoted(key):
    renames(f"{quote(key)} -> out", {key: "out"})
    renames(f"src -> {quote(key)}", {"src": key})


def test_only_the_last_block_is_swapped():
    text = """
    j.$N.mod.** -> shift.$N.**, scale.$N.**, axis=0, N="last"
    scale.$N.**, shift.$N.** -> t.$N.lin.**, axis=0, N="last"
    j.$N.mod.** -> t.$N.lin.**, N=":last"
    """
    source = numbered({f"j.{n}.mod.w": (4, 2) for n in (8, 9, 10)})
    expected = {f"t.{n}.lin.w": source[f"j.{n}.mod.w"] for n in (8, 9)}
    both_ways(text, source, expected | {"t.10.lin.w": np.roll(source["j.10.mod.w"], 2, 0)})


@pytest.mark.parametrize("ratio", ["", ', ratio="[1,1]"'])
def test_halves_swap_with_nothing_recorded(ratio):
    text = f"m.** -> shift.**, scale.**, axis=0\nscale.**, shift.** -> n.**, axis=0{ratio}"
    source = numbered({"m.weight": (6, 2), "m.bias": (6,)})
    both_ways(text, source, {f"n{k[1:]}": np.roll(v, 3, 0) for k, v in source.items()})


def test_uneven_parts_rejoin_through_a_transpose():
    text = 'w -> a, b, axis=0, sizes="[1,3]"\nb^T, a^T -> v, axis=1'
    source = numbered({"w": (4, 2)})
    both_ways(text, source, {"v": np.roll(source["w"], -1, 0).T})


@pytest.mark.parametrize(
    "sizes",
    ['sizes="[2,2,4]"', 'sizes="[2, *, 4]"', 'ratio="[1,1,2]"', 'sizes="[o.$N:0,o.$N:-2,*]"'],
)
def test_uneven_split(sizes):
    text = f"o.$N -> p.$N\nw.$N -> q.$N, k.$N, m.$N, axis=0, {sizes}"
    source = numbered({"w.0": (8, 3), "o.0": (2, 5)})
    q, k, m = np.split(source["w.0"], [2, 4])
    both_ways(text, source, {"q.0": q, "k.0": k, "m.0": m, "p.0": source["o.0"]})


def test_concats_record_what_layers_share_once():
    text = "q.$N, k.$N -> qk.$N, axis=0"
    shapes = {f"{x}.{n}": (4 if x == "q" else 2, 3) for n in range(20) for x in "qk"}
    source = numbered(shapes | {"k.7": (5, 3)})
    expected = {f"qk.{n}": np.concatenate([source[f"q.{n}"], source[f"k.{n}"]]) for n in range(20)}
    recorded = evaluate(parse(text), headers(source)).shapes_to_record
    assert len(recorded) == 2
    edited = f"# A new first line\n{text}"
    assert_same(run(edited, expected, reverse=True, recorded_shapes=recorded), source)


def test_steps_compose_in_written_order():
    text = 'w -> v, reshape="[2,2,2,-1]", permute="[0,2,1,3]", reshape="[8,-1]", src_shape="[8,3]"'
    source = numbered({"w": (8, 3)})
    both_ways(text, source, {"v": source["w"].reshape(2, 2, 2, 3).swapaxes(1, 2).reshape(8, 3)})


def test_a_reshape_reverses_from_its_record():
    source = numbered({"w": (2, 3)})
    both_ways(
        'w -> v, reshape="[0,0,1,1]"', source, {"v": source["w"][..., None, None]}, recorded=True
    )


def test_a_widening_cast_reverses_from_its_record():
    program, source = parse("w -> v, dtype='float32'"), {"w": Header((2,), DType.BF16)}
    forward = evaluate(program, source)
    back = evaluate(
        program, forward.tensors, reverse=True, recorded_shapes=forward.shapes_to_record
    )
    assert back.tensors["w"].dtype is DType.BF16


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_experts_stack_and_unstack(axis):
    counts = {0: 3, 1: 11}
    source = numbered({f"l.{n}.e.{e}.w": (2, 3) for n in counts for e in range(counts[n])})
    expected = {
        f"l.{n}.all": np.stack([source[f"l.{n}.e.{e}.w"].T for e in range(count)], axis)
        for n, count in counts.items()
    }
    both_ways(f"l.$N.e.*.w^T -> l.$N.all, stack={axis}", source, expected)


def test_a_list_with_gaps_reverses_from_its_record():
    source = numbered({"e.0": (1, 2), "e.2": (3, 2), "e.10": (2, 2)})
    expected = {"all": np.concatenate(list(source.values()))}
    both_ways("e.*->all,axis=0", source, expected, recorded=True)


def test_a_list_on_the_right_takes_the_destination_keys():
    source = numbered({"all": (4, 2)})
    expected = {"e.2": source["all"][:2], "e.10": source["all"][2:]}
    assert_same(run("all -> e.*, axis=0", source, like=headers(expected)), expected)


def heads(order):
    """A fused tensor of one element a head, from labels such as "Q0 K0"."""
    return np.array([["QKVGU".index(label[0]) * 10 + int(label[1]) for label in order.split()]])


@pytest.mark.parametrize(
    ("flag", "one", "two"),
    [
        (
            "fused_qkv_old, num_heads=4, num_key_value_groups=2",
            "Q0 Q1 Q2 Q3 K0 K1 V0 V1",
            "Q0 Q1 K0 V0 Q2 Q3 K1 V1",
        ),
        ("fused_ffn", "G0 G1 U0 U1", "G0 U0 G1 U1"),
    ],
)
def test_fused_tensors_follow_the_degree(flag, one, two):
    whole, sharded = heads(one), heads(two)
    both_ways(f"w -> v, {flag}, dst_tp=2", {"w": whole}, {"v": sharded})
    assert_same(run(f"w -> v, {flag}", {"w": whole}, destination_degree=2), {"v": sharded})
    for axis, expected in [(0, whole), (1, sharded)]:
        degree = {("w", axis): 2}
        result = run(
            f"w -> t\nt^T -> v, {flag}",
            {"w": sharded.T},
            source_degree=lambda *where, degree=degree: degree.get(where, 1),
        )
        assert_same(result, {"v": expected})


def test_wider_value_heads_reverse_from_their_record():
    source = numbered({"q": (2,), "k": (2,), "v": (4,)})
    text = "q, k, v -> w, fused_qkv, num_heads=2, num_key_value_groups=2, axis=0"
    both_ways(text, source, {"w": np.array([0, 2, 4, 5, 1, 3, 6, 7])}, recorded=True)


@pytest.mark.parametrize("text", ["e -> e\ne^T -> head", "e^T -> head, keep=true"])
def test_tied_weights_stay(text):
    source = numbered({"e": (2, 3)})
    both_ways(text, source, {"e": source["e"], "head": source["e"].T})


def test_a_self_renamed_tensor_goes_when_it_is_joined():
    source = numbered({"a": (1,), "b": (1,)})
    assert list(run("a -> a\na, b -> c, axis=0", source)) == ["c"]


def test_paddle_placeholders_reread_sources_and_fall_back_to_assigned_names():
    text = "a.$LAYER_ID -> b.$LAYER_ID\na.$LAYER_ID -> c.$LAYER_ID\nb.$LAYER_ID -> d.$LAYER_ID"
    source = numbered({"a.3": (2,)})
    assert_same(run(text, source), {"c.3": source["a.3"], "d.3": source["a.3"]})


def test_state_is_not_cast_and_leaves_with_its_parameter():
    source = headers(numbered({k + s: (2,) for k in "ab" for s in ("", ".w_0")}))
    remap = evaluate(parse("a -> c, dtype='bfloat16'\nb -> _"), source)
    assert {k: t.dtype for k, t in remap.tensors.items()} == {"c": DType.BF16, "c.w_0": DType.F32}
    assert remap.dropped == ("b", "b.w_0")


def test_a_suffix_that_the_program_spells_is_an_ordinary_name():
    renames("linear_0.w_0 -> fc.weight", {"linear_0.w_0": "fc.weight"})


ACCOUNT = """gone -> _
half -> x, _, axis=0
tied -> y
tied -> _
new -> old
_ -> hole
_ -> zero, shape="[2]", dtype='float16'
none.$N -> other.$N
x^T -> z
empty -> _
"""


@pytest.mark.parametrize("chained", [False, True])
def test_every_key_is_accounted_for(chained):
    shapes = dict.fromkeys(["gone", "half", "same", "tied", "new", "old"], (2, 2))
    source = headers(numbered(shapes | {"empty": (0,), "marker": (0,)}))
    if chained:
        source = evaluate(parse("p.** -> **"), {f"p.{k}": v for k, v in source.items()}).tensors
    remap = evaluate(parse(ACCOUNT), source)
    assert list(remap.tensors) == ["z", "same", "y", "old", "marker", "zero"]
    assert remap.dropped == ("gone", "old", "empty")
    assert remap.partly_dropped == ("half",)
    assert remap.overwritten == ("old",)
    assert remap.added == ("hole", "zero")
    assert remap.passed == ("same", "marker")
    assert remap.idle_lines == (8,)
    assert (remap.lines["z"], remap.lines["same"]) == ((2, 9), ())
    assert remap.tensors["zero"] == ((2,), DType.F16, ())


def test_a_part_used_twice_does_not_hide_a_lost_one():
    remap = evaluate(parse("w -> a, _, axis=0\na, a -> b, axis=0"), {"w": Header((4, 2))})
    assert remap.partly_dropped == ("w",)


def test_a_model_to_imitate_chooses_the_outputs():
    source = headers(numbered({"a": (2,), "b": (2,), "c": (2,)}))
    like = dict.fromkeys(["x", "a", "fresh"], Header((2,)))
    remap = evaluate(parse("a -> x\nb -> y\n_ -> fresh"), source, like=like)
    assert (list(remap.tensors), remap.dropped, remap.added) == (["x", "a"], ("b", "c"), ("fresh",))


def test_programs_chain():
    source = numbered({"w": (4, 2)})
    first = evaluate(parse("w^T -> t"), headers(source)).tensors
    second = evaluate(parse("t -> a, b, axis=1"), first).tensors
    np.testing.assert_array_equal(values_of(second["b"], source), source["w"][2:].T)


def test_text_as_people_save_it():
    text = "\ufeff# Title\r\n\r\n\ta -> b, axis=0c -> d,  # two by accident\re -> '#f'"
    renames(text, {"a": "b", "c": "d", "e": "#f"})


def test_tokens_for_highlighting():
    line = 'a.$N.**^T -> "b", fused_ffn, axis=-1 ? # c'
    assert [(token.kind, line[token.start : token.stop]) for token in tokens(line)] == [
        ("name", "a."),
        ("placeholder", "$N"),
        ("name", "."),
        ("placeholder", "**"),
        ("transpose", "^T"),
        ("arrow", "->"),
        ("string", '"b"'),
        ("punctuation", ","),
        ("attribute", "fused_ffn"),
        ("punctuation", ","),
        ("attribute", "axis"),
        ("punctuation", "="),
        ("number", "-1"),
        ("error", "?"),
        ("comment", "# c"),
    ]


def test_layers_of_one_shape_keep_their_own_degrees_and_sizes():
    source = numbered({"w.0": (1, 4), "w.1": (1, 4), "o.0": (1,), "o.1": (3,)})
    w0, w1 = source["w.0"], source["w.1"]
    result = run("w.$N -> w.$N, fused_ffn", source, source_degree=lambda key, _: 1 + int(key[-1]))
    assert_same(result, source | {"w.1": w1[:, [0, 2, 1, 3]]})
    result = run('w.$N -> a.$N, _, axis=1, sizes="[o.$N:0,*]"\no.$N -> _', source)
    assert_same(result, {"a.0": w0[:, :1], "a.1": w1[:, :3]})


def test_a_tensor_joined_to_itself_is_no_model_for_later_joins():
    source = numbered({"a": (2,), "b": (2,)})
    a, b = source.values()
    result = run("a, a -> x, axis=0\na, b -> y, axis=0\nb, a -> z, axis=0", source)
    assert_same(result, {"x": np.r_[a, a], "y": np.r_[a, b], "z": np.r_[b, a]})
