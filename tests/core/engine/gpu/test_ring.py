"""Buffer reuse, budgets and running out of memory."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import RefusalError, fuse, fuse_state_dict
from tensorweld.core.adapters.update import Factors
from tensorweld.core.collector import collector_paused
from tensorweld.core.dtypes import DType
from tensorweld.core.engine import devices, executor
from tensorweld.core.engine.gpu import torch_maths
from tensorweld.core.engine.gpu.fetching import fetch_together
from tensorweld.core.engine.gpu.lane import Cell, GpuLane
from tensorweld.core.engine.lane import Codes, Product
from tensorweld.core.engine.ledger import Ledger
from tensorweld.core.engine.tiles import TileSizes
from tensorweld.core.storage import open_checkpoint
from tensorweld.core.storage.reading import Reader
from tests.support.flux import exact_update, random_lora, random_weights
from tests.support.measures import assert_accurate, assert_same_tensors

SHAPES = {f"blocks.{n}.weight": (1024, 1024) for n in range(6)}


@pytest.fixture
def run(tmp_path):
    base, lora = random_weights(SHAPES), random_lora(SHAPES)
    save_file(base, tmp_path / "m.safetensors")

    def checked(**options):
        out = tmp_path / "o.safetensors"
        report = fuse(
            tmp_path / "m.safetensors", [lora], out, rounding="nearest", force=True, **options
        )
        for key, tensor in load_file(out).items():
            assert_accurate(tensor, base[key].double() + exact_update(key, [(lora, 1)]))
        return report

    return checked


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Three GPU lanes on the CPU, with 96 small tiles to share."""
    lanes = []

    def lane(ledger):
        lanes.append(GpuLane(torch.device("cpu"), torch_maths, ledger))
        return lanes[-1]

    device = devices.Device("the card", 3, TileSizes(65536, 131072, 131072), lane)
    monkeypatch.setattr(executor, "choose_device", lambda _: device)
    return lanes


def fail_when(monkeypatch, condition):
    original = GpuLane.round

    def failing(lane, *arguments):
        if condition(lane):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
        return original(lane, *arguments)

    monkeypatch.setattr(GpuLane, "round", failing)


def test_tiles_reuse_each_lanes_buffers(run, pretend_gpu, monkeypatch):
    launch, buffers = torch_maths.launch, []

    def watched(base, update, out, *rest):
        buffers.append((base.array.untyped_storage(), out.array.untyped_storage()))
        launch(base, update, out, *rest)

    monkeypatch.setattr(torch_maths, "launch", watched)
    memory = run().memory
    assert len(buffers) == 96
    assert len({id(storage) for pair in buffers for storage in pair}) <= 2 * len(pretend_gpu) <= 6
    assert memory.moved["cpu → host"] >= 6 * 2 * 1024**2


def test_cells_rounded_together_equal_those_rounded_alone():
    lane, cells = GpuLane(torch.device("cpu"), torch_maths, Ledger()), []
    torch.manual_seed(0)
    for size in (1e-4, 1.0, 3e-4):  # the small ones need calibrating
        base = torch.randn(64 * 512).bfloat16().view(torch.int16)
        factors = Factors(torch.randn(64, 4).half(), torch.randn(4, 512).half(), size)
        codes = (Codes(each, DType.BF16) for each in (base, torch.zeros_like(base)))
        product = Product(lane.stack([factors]), range(64))
        cells.append(Cell(next(codes), product, next(codes), "auto", 7))
    for cell, tally in zip(cells, lane.round_together(cells), strict=True):
        together = cell.out.array.clone()
        assert tally.kept == pytest.approx(1, abs=0.01)
        assert lane.round(*cell) == tally
        assert torch.equal(cell.out.array, together)


def test_neighbours_in_a_file_cross_as_one_and_gaps_stay_behind(tmp_path, monkeypatch):
    values = {f"{n:02}": torch.randn(n + 1, 3) for n in range(30)}
    save_file(values, tmp_path / "l.safetensors")
    stored = open_checkpoint(tmp_path / "l.safetensors").tensors
    wanted, reads, read = sorted(values.keys() - {"10", "20"}, reverse=True), [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *given: reads.append(given[3]) or read(*given))
    with closing(GpuLane(torch.device("cpu"), torch_maths, Ledger())) as lane:
        fetched = fetch_together(lane, [stored[key] for key in wanted])
    assert all(torch.equal(fetched[stored[key]], values[key]) for key in wanted)
    assert (len(reads), sum(reads)) == (3, sum(values[key].nbytes for key in wanted))


def test_a_full_device_shrinks_the_ring(run, pretend_gpu, monkeypatch):
    calls = itertools.count()
    fail_when(monkeypatch, lambda _: next(calls) in (5, 20, 21))
    report = run()
    assert report.device == "the card"
    assert "fewer tiles" in report.notes[0]


@pytest.mark.parametrize("device", ["cpu-as-gpu"], indirect=True)
def test_a_batch_whose_factors_do_not_fit_is_made_in_parts(device, monkeypatch):
    shapes = {f"blocks.{n}.weight": (8, 1024) for n in range(40)}
    base, lora = random_weights(shapes), random_lora(shapes, 64)
    seen, held = [], GpuLane._held
    expected = fuse_state_dict(base, [lora], progress=seen.append)
    room = seen[-1].memory.peak["cpu"] // 3

    def within_room(lane, tensor):
        if lane.ledger.use().held.get("cpu", 0) + tensor.nbytes > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return held(lane, tensor)

    monkeypatch.setattr(GpuLane, "_held", within_room)
    with collector_paused():  # as on a card, so what a failed try held must go by itself
        assert_same_tensors(fuse_state_dict(base, [lora]), expected)
        room = 0
        with pytest.raises(RefusalError, match="out of memory"):
            fuse_state_dict(base, [lora])


def test_a_device_with_no_room_hands_over_to_the_cpu(run, pretend_gpu, monkeypatch):
    calls = itertools.count()
    fail_when(monkeypatch, lambda _: next(calls) > 30)
    report = run()
    assert report.device == "cpu"
    assert "the CPU did the work" in report.notes[0]


@pytest.mark.cuda
def test_a_card_that_really_is_full_hands_over_to_the_cpu(run):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        assert run(device="cuda").device == "cpu"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_budgets_hold_with_a_tensor_and_loras_larger_than_them(tmp_path, device):
    shapes = {
        "blocks.0.weight": (8200, 8192),
        **{f"blocks.{n}.weight": (8, 8192) for n in range(1, 70)},
    }
    save_file(random_weights(shapes), tmp_path / "m.safetensors")
    save_file(random_lora(shapes, 64, dtype=torch.float32), tmp_path / "l.safetensors")
    budgets = {"memory": 128_000_000, "vram": 200_000_000}
    for name in "ml":
        assert (tmp_path / f"{name}.safetensors").stat().st_size > budgets["memory"]
    paths = tmp_path / "m.safetensors", [tmp_path / "l.safetensors"], tmp_path / "o.safetensors"
    memory = fuse(*paths, device=device, **budgets).memory
    assert 16e6 < memory.peak.get("host", 0) + memory.peak.get("pinned", 0) <= budgets["memory"]
    assert memory.peak.get("cuda:0", 0) + memory.peak.get("cpu", 0) <= budgets["vram"]
    assert not any(memory.held.values())


@pytest.mark.cuda
def test_lanes_that_grow_their_buffers_at_once_never_pin_a_page_twice():
    def grow(_):
        with (
            closing(GpuLane(torch.device("cuda:0"), torch_maths, Ledger())) as lane,
            lane.running(),
        ):
            buffers = (lane.buffer("out", megabytes << 20) for megabytes in range(1, 40, 3))
            return all(torch.from_numpy(buffer).is_pinned() for buffer in buffers)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(grow, range(12)))
