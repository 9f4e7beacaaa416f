import re
import sys

import pytest

from tensorweld.core.engine import gpu_advice
from tensorweld.core.engine.gpu_advice import Card, TorchBuild, advise, find_cards

WORKING = TorchBuild("13.0", True, ["sm_75", "sm_80", "sm_86", "sm_90"])


@pytest.mark.parametrize(
    ("card", "build", "visible", "in_bundle", "with_pip"),
    [
        (Card("X"), TorchBuild("13.0"), None, "driver does not answer", None),
        (Card("X", "580.1", 89), TorchBuild(None), None, "its CUDA build", "pytorch.org"),
        (Card("X", "551.23", 89), TorchBuild("13.0"), None, "551.23.*580 or later", None),
        (Card("X", "551.23", 89), TorchBuild("12.8"), "", "CUDA_VISIBLE_DEVICES", None),
        (Card("X", "580.1", 89), TorchBuild("13.0"), None, "Restart", None),
        (Card("X", "580.1", 61), WORKING, None, "6.1 is too old.*CPU", "older CUDA"),
        (Card("X", "580.1", 120), WORKING, None, "too new.*newer Tensorweld", "newer CUDA"),
    ],
)
def test_each_fault_has_its_remedy(card, build, visible, in_bundle, with_pip):
    assert re.search(in_bundle, advise(card, build, visible, bundled=True))
    assert re.search(with_pip or in_bundle, advise(card, build, visible, bundled=False))


@pytest.mark.parametrize(
    ("capability", "build"), [(89, WORKING), (120, TorchBuild("13.0", True, ["compute_90"]))]
)
def test_a_card_that_works_needs_no_advice(capability, build):
    assert advise(Card("X", "580.1", capability), build, "0", bundled=True) is None


@pytest.mark.parametrize(
    ("answer", "cards"),
    [
        (
            "NVIDIA GeForce RTX 5090, 580.65.06, 12.0\r\nTesla K80, 470.1, [N/A]\r\n",
            [Card("NVIDIA GeForce RTX 5090", "580.65.06", 120), Card("Tesla K80", "470.1")],
        ),
        ("Failed to initialize NVML: Driver/library version mismatch", [Card("NVIDIA card")]),
    ],
)
def test_cards_come_from_the_driver_or_else_the_bus(answer, cards, tmp_path, monkeypatch):
    bus = [("0x10de", "0x030000"), ("0x10de", "0x040300"), ("0x8086", "0x030000")]
    for slot, (vendor, kind) in enumerate(bus):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(f"{vendor}\n")
        (tmp_path / str(slot) / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(gpu_advice, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(gpu_advice, "_QUERY", [sys.executable, "-c", f"print({answer!r})"])
    assert find_cards() == cards
