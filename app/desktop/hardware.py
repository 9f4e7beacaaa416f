"""The devices that jobs can use, in words."""

from __future__ import annotations


def describe_devices() -> str:
    """Slow, as it imports torch."""
    from ...core.engine.devices import available_devices
    from ...core.engine.gpu_advice import gpu_advice

    found = {name: title for name, title in available_devices() if name != "auto"}
    lines = [f"Devices: {', '.join(found.values())}."]
    if advice := gpu_advice():
        lines.append(advice)
    elif "cuda:0" in found:
        lines.append("Automatic uses the GPU only for jobs that it would finish sooner.")
    return "\n".join(lines)
