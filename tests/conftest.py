import os
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")


@pytest.fixture(autouse=True, scope="session")
def private_settings(tmp_path_factory):
    """Tests neither see nor change the user's families and settings."""
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("CONFIG", "DATA", "STATE"):
            patch.setenv(f"XDG_{kind}_HOME", str(tmp_path_factory.mktemp(kind.lower())))
        yield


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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not _cuda_is_usable():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
