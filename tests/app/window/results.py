"""Checking what the window wrote."""

from safetensors.torch import load_file

from tests.app.window.driving import click
from tests.support.flux import exact_update
from tests.support.measures import assert_accurate, same_bits

QKV = "double_blocks.0.img_attn.qkv.weight"


def fuse(window):
    click(window, window.output_bar.start)
    return load_file(window.session.job.outcome.output)


def assert_fused(fused, flux, *strengths):
    assert fused.keys() == flux.weights.keys()
    for key, base in flux.weights.items():
        update = exact_update(key, zip(flux.tensors, strengths, strict=False))
        if isinstance(update, int):
            assert same_bits(fused[key], base)
        else:
            assert_accurate(fused[key], base.double() + update)
    assert not same_bits(fused[QKV], flux.weights[QKV])


def changed_keys(fused, flux):
    return {key for key, base in flux.weights.items() if not same_bits(fused[key], base)}
