"""How close a model fused in scaled fp8 or Q8_0 stays to the exactly fused one, in its predictions.

python -m tests.benchmarks.bench_fidelity [--seeds 5] [--plot docs/images/rounding.svg]
"""

import argparse
import statistics
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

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
    tokens: list[torch.Tensor]
    weights: list[torch.Tensor]
    factors: list[tuple[torch.Tensor, torch.Tensor]]

    @torch.no_grad()
    def predict(self, weights):
        for target, values in zip(self.weights, weights, strict=True):
            target.copy_(values)
        return torch.cat([self.model(each).logits[0] for each in self.tokens]).log_softmax(-1)


def divergence(exact, other):
    return torch.nn.functional.kl_div(other, exact, log_target=True, reduction="batchmean").item()


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def tokenise(name, texts):
    tokenizer = AutoTokenizer.from_pretrained(name)
    joined = (text if "def " in text else text.replace("\n", " ") for text in texts)
    return [tokenizer(text, return_tensors="pt").input_ids for text in joined]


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
    for tokens in texts * 10:
        tuned(tokens, labels=tokens).loss.backward()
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
    """Held out from the tuning for fp8."""
    layers = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    return trained("EleutherAI/pythia-160m", layers)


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
    "SmolLM2-135M, Q8_0": (smollm2, Q8()),
    "Pythia-160M, Q8_0": (pythia, Q8()),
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
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    results = {}
    for title in CASES:
        with scratch_folder() as folder:
            results[title] = measure(title, arguments.seeds, folder)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
