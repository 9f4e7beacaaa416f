"""How close a model fused in scaled fp8 or Q8_0 stays to the exactly fused one, in its predictions.

python -m tests.benchmarks.bench_fidelity [--seeds 5] [--only fp8] [--plot docs/images/rounding.svg]
"""

import argparse
import statistics
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from tensorweld.core import fuse
from tests.benchmarks.fidelity_texts import MEASURED, TRAINED
from tests.benchmarks.harness import check_target, scratch_folder
from tests.core.quantised.conventions import CONVENTIONS
from tests.core.quantised.gguf_files import Type, read_gguf, values_of, write_gguf

RANK = 16
STRENGTHS = (0.3, 1.0)
ROUNDINGS = ("nearest", "stochastic", "auto", "best")
FP8 = CONVENTIONS["comfy-old"]


@dataclass
class Case:
    """`weights` are [out, in] views of the model's parameters, and `factors` their (up, down)."""

    model: torch.nn.Module
    prompts: list[dict]
    weights: list[torch.Tensor]
    factors: list[tuple[torch.Tensor, torch.Tensor]]

    @torch.no_grad()
    def predict(self, weights):
        for target, values in zip(self.weights, weights, strict=True):
            target.copy_(values)
        return torch.cat([self.model(**each).logits[0] for each in self.prompts]).log_softmax(-1)


def divergence(exact, other):
    return torch.nn.functional.kl_div(other, exact, log_target=True, reduction="batchmean").item()


def has_encoder(name):
    return AutoConfig.from_pretrained(name).is_encoder_decoder


def load(name):
    kind = AutoModelForSeq2SeqLM if has_encoder(name) else AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def tokenise(name, texts):
    """A model with an encoder reads the first quarter of a text, and predicts the rest."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    joined = (text if "def " in text else text.replace("\n", " ") for text in texts)
    tokens = [tokenizer(text, return_tensors="pt").input_ids for text in joined]
    parts = [(each, each) for each in tokens]
    if has_encoder(name):
        parts = [each.tensor_split([each.shape[1] // 4], 1) for each in tokens]
    return [{"input_ids": read, "labels": predicted} for read, predicted in parts]


def smollm2():
    """With a LoRA extracted from the difference to its Instruct version."""
    name = "HuggingFaceTB/SmolLM2-135M"
    model, tuned = load(name), load(f"{name}-Instruct").state_dict()
    weights = {key: w for key, w in model.state_dict().items() if key.endswith("_proj.weight")}
    torch.manual_seed(0)
    factors = []
    for key, weight in weights.items():
        left, sizes, right = torch.svd_lowrank(tuned[key] - weight, 2 * RANK, niter=4)
        factors.append(((left * sizes)[:, :RANK], right.T[:RANK]))
    return Case(model, tokenise(name, MEASURED), [*weights.values()], factors)


def trained(name, layers, is_transposed=False):
    """With a LoRA that peft trains on a ship's log."""
    torch.manual_seed(0)
    config = LoraConfig(
        r=RANK, lora_alpha=RANK, target_modules=layers, fan_in_fan_out=is_transposed
    )
    tuned, texts = get_peft_model(load(name), config), tokenise(name, TRAINED)
    optimiser = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], 1e-3)
    for prompt in texts * 10:
        tuned(**prompt).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    adapted = [each for each in tuned.modules() if hasattr(each, "lora_A")]
    weights = [each.base_layer.weight.data for each in adapted]
    weights = [each.T for each in weights] if is_transposed else weights
    factors = [(e.lora_B.default.weight.data, e.lora_A.default.weight.data) for e in adapted]
    return Case(tuned.unload().eval(), tokenise(name, MEASURED), weights, factors)


def gpt2():
    return trained("openai-community/gpt2", ["c_attn", "c_proj", "c_fc"], is_transposed=True)


def pythia():
    layers = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    return trained("EleutherAI/pythia-160m", layers)


def flan_t5():
    """Held out: nothing about the methods was chosen on this model."""
    return trained("google/flan-t5-small", ["q", "k", "v", "o", "wi_0", "wi_1", "wo"])


class ScaledFp8:
    suffix = ".safetensors"

    def write(self, path, weights):
        save_file(FP8.quantise(weights), path)

    def read(self, path, modules):
        tensors = load_file(path)
        return (tensors[f"{m}.weight"].float() * tensors[f"{m}.scale_weight"] for m in modules)


class Q8:
    suffix = ".gguf"

    def write(self, path, weights):
        write_gguf(path, "flux", {key: (weight, Type.Q8_0) for key, weight in weights.items()})

    def read(self, path, modules):
        tensors = read_gguf(path)
        return (values_of(tensors[f"{m}.weight"]) for m in modules)


CASES = {
    "SmolLM2-135M, fp8": (smollm2, ScaledFp8()),
    "GPT-2, fp8": (gpt2, ScaledFp8()),
    "Pythia-160M, fp8": (pythia, ScaledFp8()),
    "Flan-T5-small, fp8": (flan_t5, ScaledFp8()),
    "SmolLM2-135M, Q8_0": (smollm2, Q8()),
    "Pythia-160M, Q8_0": (pythia, Q8()),
    "Flan-T5-small, Q8_0": (flan_t5, Q8()),
}


def measure(title, seeds, folder):
    """KL by strength and rounding, for each seed."""
    make, storage = CASES[title]
    case = make()
    modules = [f"blocks.{index}.linear" for index in range(len(case.weights))]
    weights = {f"{m}.weight": w.contiguous() for m, w in zip(modules, case.weights, strict=True)}
    lora = {}
    for module, (up, down) in zip(modules, case.factors, strict=True):
        lora |= {f"{module}.lora_B.weight": up, f"{module}.lora_A.weight": down}
    model, out = folder / f"model{storage.suffix}", folder / f"out{storage.suffix}"
    storage.write(model, weights)

    def decoded(path):
        return storage.read(path, modules)

    results = {}
    for strength in STRENGTHS:
        pairs = zip(decoded(model), case.factors, strict=True)
        exact = case.predict(base + strength * up @ down for base, (up, down) in pairs)
        print(f"\n{title} at strength {strength}")
        print(f"  {'no LoRA':<12}{divergence(exact, case.predict(decoded(model))):.5f}")
        for rounding in ROUNDINGS:
            found = results[strength, rounding] = []
            for seed in range(1 if rounding == "nearest" else seeds):
                options = {"rounding": rounding, "seed": seed, "force": True}
                fidelity = fuse(model, [(lora, strength)], out, **options).fidelity
                found.append(divergence(exact, case.predict(decoded(out))))
            print(
                f"  {rounding:<12}{statistics.mean(found):.5f} ({min(found):.5f}-{max(found):.5f})"
                f"  kept {fidelity.kept:.3f}  noise {fidelity.noise:.2f}",
                flush=True,
            )
        means = {each: statistics.mean(results[strength, each]) for each in ROUNDINGS}
        peer = min(means["nearest"], means["stochastic"])
        check_target("auto ÷ the better of nearest and stochastic", means["auto"] / peer, at_most=1)
        check_target("best ÷ the same", means["best"] / peer, at_most=0.5)
    return results


def plot(results, path):
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure, axes = pyplot.subplots(
        len(results), len(STRENGTHS), figsize=(8, 1.8 * len(results)), layout="constrained"
    )
    for row, (title, found) in zip(axes, results.items(), strict=True):
        for panel, strength in zip(row, STRENGTHS, strict=True):
            each = [found[strength, rounding] for rounding in ROUNDINGS]
            colours = ["#b5b5b5", "#b5b5b5", "#7fb0e0", "#2a6fb5"]
            panel.barh(ROUNDINGS, [statistics.mean(seeds) for seeds in each], color=colours)
            for position, seeds in enumerate(each):
                panel.plot(seeds, [position] * len(seeds), "k.", markersize=3)
            panel.invert_yaxis()
            panel.set_title(f"{title}, strength {strength}", fontsize=10)
            panel.xaxis.set_major_locator(ticker.MaxNLocator(4))
            panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("KL to the exactly fused model, nats a token (dots are seeds)", fontsize=10)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="part of a title, such as fp8")
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    results = {}
    for title in (each for each in CASES if arguments.only in each):
        with scratch_folder() as folder:
            results[title] = measure(title, arguments.seeds, folder)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
