import pytest
import torch

from tensorweld.core import RefusalError
from tensorweld.core.aoa import parse
from tensorweld.core.families import all_families, catalog, family_named
from tensorweld.core.families.formulas import Shapes
from tests.support.models import assert_same, build, in_layout, model_of, state_of

TOY = """
title = "Toy"
role = "denoiser"
blocks = ["stack.$N"]
variants = [{ title = "Toy XL", when = 'size("stack.0.qk.weight", 0) > 4' }]

[layouts.native]
marks = ["stack.0.qk.weight"]

[layouts.diffusers]
marks = ["layers.0.q.weight"]
aoa = '''
stack.$N.qk.** -> layers.$N.q.**, layers.$N.k.**, axis=0
'''
"""


@pytest.fixture
def add(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "user_folder", lambda: tmp_path)
    return lambda name, text: (tmp_path / name).write_bytes(text.encode())


def test_built_in_files_pass_the_checks_of_a_users_file():
    for family in all_families():
        catalog.check(family)
        assert all(parse(family.program(name)) is not None for name in family.layouts)


@pytest.mark.parametrize(
    ("name", "text"), [("toy.toml", TOY), ("Toy.TOML", "\ufeff" + TOY.replace("\n", "\r\n"))]
)
def test_a_dropped_file_adds_a_family(add, name, text):
    add(name, text)
    weight = torch.randn(6, 2)
    state = {"model.stack.0.qk.weight": weight}

    assert model_of(state).title == "Toy XL"
    expected = {"layers.0.q.weight": weight[:3], "layers.0.k.weight": weight[3:]}
    assert_same(in_layout(state, "diffusers"), expected)


def test_a_file_of_the_same_name_replaces_the_built_in_one(add):
    add("wan.toml", TOY)
    assert family_named("wan").title == "Toy"
    assert model_of(state_of(build("wan"))).title is None


def test_a_file_may_extend_a_built_in_one(add):
    add("mine.toml", 'extends = "wan"\ntitle = "Mine"\nlayouts.mine.aoa = "blocks.** -> b.**"')
    model = model_of(state_of(build("wan")))

    assert model.title == "Mine"
    assert "b.0.self_attn.q.weight" in model.components[0].view("mine")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"Toy"', "Toy", "TOML.*line 2"),
        ("blocks =", "blokcs =", "blokcs"),
        ('"denoiser"', '"unet"', "role"),
        ("[layouts.native]", "[layouts.original]", "layouts.native"),
        ("marks", "lacks", "marks"),
        ("size(", "open(", "formula"),
        ("> 4", ">", "formula"),
        ("[layouts.native]", '[config.derived]\ndepth = ""\n[layouts.native]', "formula"),
        ("role =", 'extends = "toy"\nrole =', "extends"),
        ("role =", 'extends = "nothing"\nrole =', "extends"),
        ("aoa =", 'after = "diffusers"\naoa =', "after"),
        ("axis=0", "axes=0", "line 1.*axes"),
        ('["stack.$N', '["' + "{a,b}" * 40, "10,000"),
        ('["stack.$N', "[" * 2000, "TOML"),
        ('["stack.$N', '["' + "{a}" * 2000, "recursion"),
        ("title", "#" * 2**20 + "\ntitle", "bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused_by_name(add, old, new, cause):
    add("toy.toml", TOY.replace(old, new))
    with pytest.raises(RefusalError, match=rf"(?s)toy\.toml.*{cause}"):
        model_of({"a": torch.ones(1)})


@pytest.mark.parametrize("formula", ['"a" * 9000000000', "[1] * 9000000000", "9" * 400 + " / 1"])
def test_a_formula_beyond_arithmetic_has_no_answer(formula):
    assert not Shapes({}).hold(formula)


def test_a_role_may_be_capitalised(add):
    add("toy.toml", TOY.replace('"denoiser"', '"Denoiser"'))
    assert family_named("toy").role == "denoiser"
