import json
import os
import threading

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tensorweld.core import CancelledError, RefusalError, fuse
from tensorweld.core.storage import reading
from tests.support.flux import exact_update, flux_shapes, random_lora, random_weights
from tests.support.jobs import make_job
from tests.support.measures import (
    assert_accurate,
    assert_same_tensors,
    kept_and_noise,
    same_bits,
)


def test_mixed_types_prefix_and_metadata_survive(tmp_path, device):
    shapes = flux_shapes()
    types = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    base = {k: v.to(types[i % 5]) for i, (k, v) in enumerate(random_weights(shapes).items())}
    others = {
        "position_ids": torch.arange(77),
        "v_pred": torch.empty(0),
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(0.1, dtype=torch.float64),
    }
    prefixed = {f"model.diffusion_model.{key}": value for key, value in base.items()} | others
    stale = dict.fromkeys(["modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash"], "0x1")
    save_file(prefixed, tmp_path / "m.sft", {"config": '{"a": "模型"}', **stale})
    stack = [
        (random_lora(shapes, 4, 0.01), 0.8),
        (random_lora(shapes, 9, 0.01, 2, where="attn"), -3),
    ]

    report = fuse(tmp_path / "m.sft", stack, tmp_path / "o.SFT", rounding="nearest", device=device)

    out = load_file(tmp_path / "o.SFT")
    assert {k: v.dtype for k, v in out.items()} == {k: v.dtype for k, v in prefixed.items()}
    changed = [key for key in base if len(shapes[key]) == 2 and "blocks." in key]
    for key in changed:
        exact = prefixed.pop(f"model.diffusion_model.{key}").double() + exact_update(key, stack)
        assert_accurate(out.pop(f"model.diffusion_model.{key}"), exact)
    assert_same_tensors(out, prefixed)
    assert [lora.tensors_changed for lora in report.loras] == [len(changed), 8]
    with safe_open(tmp_path / "o.SFT", "pt") as written:
        assert written.metadata()["config"] == '{"a": "模型"}'
        assert stale.keys().isdisjoint(written.metadata())


def test_narrowing_keeps_sensitive_and_integer_tensors(job):
    save_file(job.base | {"position_ids": torch.arange(77)}, job.model)
    fuse(job.model, [job.lora], job.out, dtype="fp8", keep_wide=["single_blocks.1"])
    out = load_file(job.out)
    assert out["double_blocks.0.img_attn.qkv.weight"].dtype == torch.float8_e4m3fn
    assert out["single_blocks.1.linear1.weight"].dtype == torch.bfloat16
    assert torch.equal(out["position_ids"], torch.arange(77))
    for key in job.base:
        if key.endswith((".bias", ".scale")) or key.startswith("time_in"):
            assert same_bits(out[key], job.base[key])


@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
def test_bytes_do_not_depend_on_threads_or_budget(tmp_path, rounding, device):
    shapes = {
        "blocks.0.weight": (4099, 2050),
        "blocks.0.bias": (4099,),
        "blocks.1.weight": (999, 3001),
    }
    save_file(random_weights(shapes), tmp_path / "m.safetensors")
    stack, out, results = [random_lora(shapes, 8, 2e-5)], tmp_path / "o.safetensors", set()
    for options in ({"threads": 1}, {"threads": 3}, {"threads": 8}, {"memory": "128MB"}):
        options |= {"rounding": rounding, "device": device, "force": True}
        fuse(tmp_path / "m.safetensors", stack, out, **options)
        results.add(out.read_bytes())
    assert len(results) == 1


def test_the_report_measures_what_the_file_holds(job, device):
    report = fuse(
        job.model, [(job.lora, 0.1)], job.out, dtype="fp8", rounding="nearest", device=device
    )
    key = "single_blocks.0.linear1.weight"
    update = exact_update(key, [(job.factors, 0.1)])
    measured = report.fidelity_by_tensor[key]
    expected = kept_and_noise(load_file(job.out)[key], job.base[key], update)
    assert (measured.kept, measured.noise) == pytest.approx(expected, rel=1e-3)
    assert report.size == job.out.stat().st_size
    assert job.out.parent.name not in report.to_json().decode()


def test_clipped_values_are_reported(tmp_path, device):
    save_file({"w": torch.tensor([[70000.0, 1.0]]).bfloat16()}, tmp_path / "m.safetensors")
    out = tmp_path / "o.safetensors"
    report = fuse(tmp_path / "m.safetensors", [], out, dtype="fp16", device=device)
    assert report.clipped == {"w": 1}
    assert "beyond" in report.notes[0]


def test_strength_zero_copies_the_tensors(job):
    fuse(job.model, [(job.lora, 0)], job.out)
    assert_same_tensors(load_file(job.out), job.base)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_lora_with_nan_is_refused_by_file_and_key(job, bad, device):
    key = max(job.factors)
    job.factors[key][1, 1] = bad
    save_file(job.factors, job.lora)
    with pytest.raises(RefusalError, match=f"style.safetensors: {key} holds NaN"):
        fuse(job.model, [job.lora], job.out, device=device)
    assert {path.name for path in job.out.parent.iterdir()} == {job.model.name, job.lora.name}


@pytest.mark.parametrize("strength", [1e45, float("nan")])
def test_an_impossible_strength_is_refused(job, strength, device):
    with pytest.raises(RefusalError, match=r"too large|must be a number"):
        fuse(job.model, [(job.lora, strength)], job.out, device=device)


def test_cancelling_leaves_the_earlier_output(job):
    job.out.write_bytes(b"earlier")
    cancel = threading.Event()

    def progress(update):
        if update.done:
            cancel.set()

    with pytest.raises(CancelledError):
        fuse(job.model, [job.lora], job.out, force=True, progress=progress, cancel=cancel)
    assert job.out.read_bytes() == b"earlier"
    assert len(list(job.out.parent.iterdir())) == 3


@pytest.mark.parametrize("change", ["truncate", "replace"])
def test_an_input_that_changes_mid_job_is_refused(job, change):
    def tamper(update):
        if not update.done and change == "truncate":
            os.truncate(job.model, 9000)
        elif not update.done:
            save_file(random_weights(job.shapes, seed=5), job.out.with_name("other"))
            job.out.with_name("other").replace(job.model)

    with pytest.raises(RefusalError, match="changed after it was opened"):
        fuse(job.model, [job.lora], job.out, progress=tamper)
    assert not job.out.exists()


def test_systems_without_direct_io_write_the_same_bytes(tmp_path, monkeypatch):
    job = make_job(tmp_path, hidden=256)
    fuse(job.model, [job.lora], job.out)
    for name in ("O_DIRECT", "RWF_NOWAIT", "posix_fallocate", "pread", "pwrite"):
        monkeypatch.delattr(os, name, raising=False)
    fuse(job.model, [job.lora], tmp_path / "portable.safetensors")
    assert (tmp_path / "portable.safetensors").read_bytes() == job.out.read_bytes()


def test_a_file_larger_than_memory_is_planned_from_its_header(tmp_path):
    size = 46 * 10**9
    entry = {"dtype": "BF16", "shape": [size // 2000, 1000], "data_offsets": [0, size]}
    header = json.dumps({"w": entry}).encode()
    with (tmp_path / "m.safetensors").open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(8 + len(header) + size)
    (tmp_path / "p.aoa").write_text('w -> _, last, axis=0, sizes="[*, 2]"')
    fuse(tmp_path / "m.safetensors", [], tmp_path / "o.safetensors", aoa=tmp_path / "p.aoa")
    assert_same_tensors(
        load_file(tmp_path / "o.safetensors"), {"last": torch.zeros(2, 1000).bfloat16()}
    )


def test_direct_reads_give_what_cached_reads_give(tmp_path, monkeypatch):
    job, results = make_job(tmp_path, hidden=256), set()
    for cached in (True, False):
        monkeypatch.setattr(reading, "is_cached", lambda *_, answer=cached: answer)
        fuse(job.model, [job.lora], job.out, force=True)
        results.add(job.out.read_bytes())
    assert len(results) == 1
