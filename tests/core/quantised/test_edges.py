"""Quantised storage where it meets the rest of the engine."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import convert, fuse, fuse_state_dict
from tensorweld.core.engine.cpu.lane import CpuLane
from tensorweld.core.engine.gpu import torch_maths
from tensorweld.core.engine.gpu.lane import GpuLane
from tensorweld.core.engine.ledger import Ledger
from tensorweld.core.engine.tiles import Tiler, TileSizes
from tensorweld.core.engine.updates import PatchIndex
from tensorweld.core.families import open_model
from tensorweld.core.plan.planner import open_stack, plan_recipe
from tensorweld.core.plan.recipe import Recipe
from tests.core.quantised.conventions import CONVENTIONS, E4M3
from tests.core.quantised.gguf_files import Type, read_gguf, values_of, write_gguf
from tests.support.flux import exact_update, flux_shapes, random_lora, random_weights
from tests.support.measures import assert_same_tensors, kept_and_noise

MODULE = "blocks.0.proj"
KEY = f"{MODULE}.weight"
SHAPES = {KEY: (300, 256)}


def filled(plan, lane, sizes, order):
    tiler = Tiler(
        PatchIndex(plan.model.checkpoint.tensors, plan.patches), sizes, plan.recipe.rounding, 0
    )
    found = {}
    with lane.running():
        for key in order(list(plan.outputs)):
            output, parts = plan.outputs[key], []
            for tile in tiler.tiles(key, output):
                tile.fill(lane, out := lane.buffer("out", tile.size))
                parts.append(torch.tensor(out))
            dtype = getattr(torch, output.dtype.torch_name)
            found[key] = torch.cat(parts).view(dtype).reshape(output.shape)
    return found


@pytest.mark.parametrize("rounding", ["auto", "best"])
@pytest.mark.parametrize("name", ["flux-fp8-api", "deepseek", "compressed-zeros"])
def test_outputs_are_the_same_in_any_order_and_tile_size_and_right_on_torch(
    tmp_path, name, rounding
):
    convention, stack = CONVENTIONS[name], [(random_lora(SHAPES, 4, 0.01), 1.0)]
    model = convention.quantise(random_weights(SHAPES))
    save_file(model, tmp_path / "model.sft")
    plan = plan_recipe(
        Recipe(rounding=rounding), open_model(tmp_path / "model.sft"), open_stack(stack)
    )
    roomy, tight = TileSizes(25_000, 1 << 20, 1 << 20), TileSizes(25_000, 16, 30_000)
    first = filled(plan, CpuLane(Ledger()), roomy, list)
    assert_same_tensors(filled(plan, CpuLane(Ledger()), tight, reversed), first)
    on_torch = filled(plan, GpuLane(torch.device("cpu"), torch_maths, Ledger()), tight, list)
    for out in (first, on_torch):
        values = map(partial(convention.decode, module=MODULE), (out, model))
        kept, noise = kept_and_noise(*values, exact_update(KEY, stack))
        assert 0.99 <= kept <= 1.01
        assert noise < 0.08


@pytest.mark.parametrize("name", ["comfy-old", "flux-fp8-api", "deepseek", "lightx2v-int8"])
def test_state_dicts_are_fused_as_files_are(tmp_path, name, device):
    convention, stack = CONVENTIONS[name], [(random_lora(SHAPES, 4, 0.002), 1.0)]
    model = convention.quantise(random_weights(SHAPES))
    out = fuse_state_dict({key: tensor.to(device) for key, tensor in model.items()}, stack)
    assert out.keys() == model.keys()
    values = (convention.decode({k: t.cpu() for k, t in e.items()}, MODULE) for e in (out, model))
    assert 0.99 <= kept_and_noise(*values, exact_update(KEY, stack))[0] <= 1.01


def test_the_model_is_read_once_although_its_scales_need_a_survey(tmp_path):
    shapes = {f"blocks.{n}.proj.weight": (2500, 2048) for n in range(3)}
    save_file(random_weights(shapes), tmp_path / "model.sft")
    report = fuse(
        tmp_path / "model.sft",
        [random_lora(shapes)],
        tmp_path / "out.sft",
        dtype="fp8-scaled",
        threads=3,
    )
    assert report.memory.moved["disk → host"] < 1.1 * (tmp_path / "model.sft").stat().st_size


def test_dora_and_biases_see_the_decoded_weights():
    convention, lora = CONVENTIONS["lightx2v"], random_lora(SHAPES, 4, 0.01)
    model = convention.quantise(random_weights(SHAPES))
    model |= {
        f"{MODULE}.bias": torch.full((300,), 96).to(E4M3),
        f"{MODULE}.bias_scale": torch.tensor(0.01),
    }
    extras = {"dora_scale": torch.ones(300, 1), "diff_b": torch.full((300,), 0.16)}
    out = fuse_state_dict(
        model, [lora | {f"diffusion_model.{MODULE}.{k}": t for k, t in extras.items()}]
    )
    summed = convention.decode(model, MODULE) + exact_update(KEY, [(lora, 1)])
    exact = summed / summed.norm(dim=1, keepdim=True)
    assert (convention.decode(out, MODULE) - exact).norm() < 0.03 * exact.norm()
    assert out[f"{MODULE}.bias"].float().unique().tolist() == [112]


def test_a_layer_of_zeros_takes_its_update(tmp_path):
    stack = [(random_lora(SHAPES, 4, 0.01), 1.0)]
    update, zeros = exact_update(KEY, stack), torch.zeros(SHAPES[KEY])
    model = {KEY: zeros.to(E4M3), f"{MODULE}.weight_scale": torch.zeros(300, 1)}
    out = CONVENTIONS["lightx2v"].decode(fuse_state_dict(model, stack), MODULE)
    assert kept_and_noise(out, zeros, update)[1] < 0.03
    fuse(
        write_gguf(tmp_path / "a.gguf", "flux", {KEY: (zeros, Type.Q5_1)}),
        stack,
        tmp_path / "b.gguf",
    )
    assert kept_and_noise(values_of(read_gguf(tmp_path / "b.gguf")[KEY]), zeros, update)[1] < 0.05


def test_a_wide_layer_joins_quantised_ones(tmp_path):
    convention, paths = CONVENTIONS["comfy-new"], [tmp_path / f"{n}.sft" for n in range(3)]
    model = convention.quantise(random_weights(flux_shapes(1, 1, 128)))
    save_file(model, paths[0])
    convert(paths[0], paths[1], layout="diffusers", keep_wide=["to_q"])
    convert(paths[1], paths[2], layout="native", dtype="fp32")
    module = "double_blocks.0.img_attn.qkv"
    expected = convention.decode(model, module).float()
    torch.testing.assert_close(
        load_file(paths[2])[f"{module}.weight"], expected, rtol=0.005, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_best_clears_the_error_along_the_adapter(dtype):
    shapes = {KEY: (512, 1024)}
    base, lora = (
        random_weights(shapes, dtype),
        random_lora(shapes, 8, 2e-4 if dtype is E4M3 else 2e-5),
    )
    up, down = (lora[f"diffusion_model.{MODULE}.lora_{n}.weight"].double() for n in "BA")
    exact = base[KEY].double() + up @ down
    outs = [
        fuse_state_dict(base, [lora], rounding=each)[KEY] for each in ("auto", "best", "nearest")
    ]
    auto, best, nearest = (out.double() - exact for out in outs)
    assert 0.99 <= kept_and_noise(outs[1], base[KEY], up @ down)[0] <= 1.01
    assert (best @ down.T).norm() < min((auto @ down.T).norm(), 0.25 * (nearest @ down.T).norm())
    assert (up.T @ best).norm() < 0.6 * (up.T @ auto).norm()
    assert best.norm() < 0.85 * auto.norm()
