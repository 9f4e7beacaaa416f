"""Why an NVIDIA card that is present cannot be used, and what to do about it."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_QUERY = ("nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}
"""By CUDA's major version."""
_OTHER_TORCH = "in this environment, with the command from pytorch.org/get-started."


@dataclass(frozen=True, slots=True)
class Card:
    """`driver` is None when no driver answers. A `capability` of 86 is 8.6."""

    name: str
    driver: str | None = None
    capability: int | None = None


@dataclass(frozen=True, slots=True)
class TorchBuild:
    """`architectures` read like "sm_86", and are known only once CUDA starts."""

    cuda: str | None
    starts: bool = False
    architectures: Sequence[str] = ()


def gpu_advice() -> str | None:
    """None if there is no NVIDIA card, or one works. This imports torch if there is a card."""
    cards = find_cards()
    if not cards:
        return None
    import torch

    build = TorchBuild(torch.version.cuda, torch.cuda.is_available(), torch.cuda.get_arch_list())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    advice = [advise(card, build, visible, bundled=hasattr(sys, "frozen")) for card in cards]
    return advice[0] if all(advice) else None


def advise(card: Card, build: TorchBuild, visible: str | None, *, bundled: bool) -> str | None:
    """`visible` is the value of CUDA_VISIBLE_DEVICES."""
    fault = _fault(card, build, visible, bundled)
    return fault and f"The {card.name} cannot be used: {fault}"


def _fault(card: Card, build: TorchBuild, visible: str | None, bundled: bool) -> str | None:
    if build.starts:
        return _architecture_fault(card, build, bundled)
    if card.driver is None:
        return "NVIDIA's driver does not answer. Install or update it, then restart the computer."
    if build.cuda is None and bundled:
        return "this is Tensorweld's CPU build. Install its CUDA build."
    if build.cuda is None:
        return f"this torch was built without CUDA. Install a CUDA build {_OTHER_TORCH}"
    least = _LEAST_DRIVER.get(int(build.cuda.partition(".")[0]), 0)
    if int(card.driver.partition(".")[0]) < least:
        return (
            f"its driver is version {card.driver}, and CUDA {build.cuda} needs {least} or later. "
            "Update the driver."
        )
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which may hide it. Unset that variable."
    return f"CUDA {build.cuda} does not start. Restart the computer, or reinstall the driver."


def _architecture_fault(card: Card, build: TorchBuild, bundled: bool) -> str | None:
    if card.capability is None:
        return None
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(build.architectures))
    older = [(kind, int(number)) for kind, number in targets if int(number) <= card.capability]
    # Machine code serves one generation. The driver compiles "compute" code for any later one.
    generation = card.capability // 10
    if not targets or any(kind == "compute" or n // 10 == generation for kind, n in older):
        return None
    if bundled:
        remedy = "Install a newer Tensorweld." if older else "Use the CPU."
    else:
        remedy = f"Install a torch for {'a newer' if older else 'an older'} CUDA {_OTHER_TORCH}"
    return (
        f"its compute capability {card.capability / 10} is too {'new' if older else 'old'} "
        f"for this build of CUDA {build.cuda}. {remedy}"
    )


def find_cards() -> list[Card]:
    """Those that the driver lists, or else those that Linux sees on the bus."""
    with suppress(OSError, subprocess.SubprocessError):
        no_console = getattr(subprocess, "CREATE_NO_WINDOW", 0)
        answer = subprocess.run(_QUERY, capture_output=True, timeout=10, creationflags=no_console)
        lines = re.findall(r"(.+), (\d[\d.]*), (?:(\d+)\.(\d))?", answer.stdout.decode("latin-1"))
        if lines:
            return [Card(name, driver, int(a + b) if a else None) for name, driver, a, b in lines]
    return [
        Card("NVIDIA card")
        for vendor in _PCI_DEVICES.glob("*/vendor")
        if vendor.read_text().startswith(_NVIDIA)
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
    ]
