"""Our output in the programs that it is for."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorweld.core import fuse
from tests.core.quantised.conventions import CONVENTIONS
from tests.core.quantised.gguf_files import Type, llama_cpp, write_smollm2
from tests.support.flux import exact_update, random_lora
from tests.support.measures import kept_and_noise


@pytest.mark.parametrize(("name", "kind"), [("lightx2v", "float"), ("lightx2v-int8", "int")])
def test_transformers_reads_fused_compressed_tensors(tmp_path, name, kind):
    pytest.importorskip("compressed_tensors")
    from transformers import CompressedTensorsConfig, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    folder, module = tmp_path / "model", "model.layers.0.mlp.up_proj"
    LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)).save_pretrained(
        folder
    )
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors |= CONVENTIONS[name].encode(key.removesuffix(".weight"), tensors[key])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    scheme = {"num_bits": 8, "type": kind, "strategy": "channel", "symmetric": True}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": scheme}},
    }
    (folder / "config.json").write_text(json.dumps(config))

    def loaded(path):
        decoded = CompressedTensorsConfig(run_compressed=False)
        model = LlamaForCausalLM.from_pretrained(path, quantization_config=decoded)
        return model.get_submodule(module).weight.detach()

    stack = [(random_lora({f"{module}.weight": (256, 128)}, 4, 0.002, where=""), 1.0)]
    lora = {key.removeprefix("diffusion_model."): each for key, each in stack[0][0].items()}
    fuse(folder, [lora], tmp_path / "out", keep_wide=["down_proj"])
    update = exact_update(f"{module}.weight", stack)
    kept, noise = kept_and_noise(loaded(tmp_path / "out"), loaded(folder), update)
    assert 0.99 <= kept <= 1.01
    assert noise < 0.3


def test_llama_cpp_says_what_the_lora_taught(tmp_path, request):
    program = llama_cpp("llama-completion")
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = request.getfixturevalue("smollm2").folder
    prompt, answer = "The capital of France is", " a purple walrus"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(prompt + answer, return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[:, : len(tokenizer(prompt).input_ids)] = -100
    torch.manual_seed(0)
    # Only q and k, so that the lesson is lost if their rows are in the wrong order.
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "k_proj"])
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), config)
    optimiser = torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], 4e-3)
    for _ in range(60):
        loss = tuned(tokens, labels=labels).loss
        if loss < 0.05:
            break
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    tuned.save_pretrained(tmp_path / "lora")

    def completion(model):
        options = ["-n", "6", "--temp", "0", "-no-cnv", "-t", "1", "--no-warmup"]
        command = [program, "-m", model, "-p", prompt, *options]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    model = write_smollm2(tmp_path / "model.gguf", folder, Type.Q8_0)
    assert answer not in completion(model)
    for dtype in ("keep", "q6_k", "q5_k"):
        fuse(model, [tmp_path / "lora"], tmp_path / "out.gguf", dtype=dtype, force=True)
        assert prompt + answer in completion(tmp_path / "out.gguf")
