import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")


def _move_user_folders(patch, home):
    """These are the variables that platformdirs reads, so child processes follow too."""
    for kind in ("CACHE", "CONFIG", "DATA", "STATE"):
        patch.setenv(f"XDG_{kind}_HOME", str(home / kind.lower()))
    patch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(home))


@pytest.fixture(autouse=True, scope="session")
def private_settings(tmp_path_factory):
    """Tests neither see nor change the user's families and settings."""
    with pytest.MonkeyPatch.context() as patch:
        # Downloads are worth keeping, and would otherwise follow the cache folder.
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
        _move_user_folders(patch, tmp_path_factory.mktemp("home"))
        yield


@pytest.fixture
def own_home(tmp_path_factory, monkeypatch):
    """Settings, caches and a log that no other test shares."""
    _move_user_folders(monkeypatch, home := tmp_path_factory.mktemp("home"))
    return home


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    """The real SmolLM2-135M (`folder`) and two LoRAs that peft made and saved for it (`loras`)."""
    import torch
    from huggingface_hub import snapshot_download
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    try:
        patterns = ["*.json", "*.txt", "model.safetensors"]
        folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=patterns))
    except OSError as error:
        pytest.skip(f"SmolLM2-135M cannot be downloaded: {error}")
    model = AutoModelForCausalLM.from_pretrained(folder)
    configs = [
        LoraConfig(r=8, lora_alpha=24, target_modules=["q_proj", "v_proj", "down_proj"]),
        LoraConfig(r=4, lora_alpha=4, use_rslora=True, target_modules=["q_proj", "o_proj"]),
    ]
    torch.manual_seed(0)
    loras = []
    for name, config in zip(("style", "facts"), configs, strict=True):
        tuned = get_peft_model(model, config)
        for key, parameter in tuned.named_parameters():
            if "lora_B" in key:  # a new adapter changes nothing
                parameter.data.normal_(std=0.01)
        loras.append(tmp_path_factory.mktemp("peft") / name)
        tuned.save_pretrained(loras[-1])
        model = tuned.unload()
        vars(model).pop("peft_config", None)
    return SimpleNamespace(folder=folder, loras=loras)


def _cuda_is_usable():
    import torch

    return torch.cuda.is_available()


_ON_CUDA = [pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "cuda-without-triton")]


@pytest.fixture(params=["cpu", "cpu-as-gpu", *_ON_CUDA])
def device(request, monkeypatch):
    """Each way of computing. "cpu-as-gpu" runs the GPU's lane on torch's CPU tensors."""
    import torch

    from tensorweld.core.engine import devices, in_memory
    from tensorweld.core.engine.gpu import lane, torch_maths
    from tests.support.cards import cpu_as_card

    if request.param == "cpu-as-gpu":
        stand_in = partial(lane.GpuLane, torch.device("cpu"), torch_maths)
        monkeypatch.setattr(devices, "CpuLane", stand_in)
        monkeypatch.setattr(in_memory, "choose_device", cpu_as_card)
    elif request.param == "cuda-without-triton":
        monkeypatch.setattr(lane, "best_maths", lambda _: torch_maths)
    return request.param.split("-")[0]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not _cuda_is_usable():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")


@pytest.fixture
def job(tmp_path):
    """A small Flux model and a LoRA for it, on disk."""
    from tests.support.jobs import make_job

    return make_job(tmp_path)
