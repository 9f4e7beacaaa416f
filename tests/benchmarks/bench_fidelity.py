"""How close a model fused in scaled fp8 stays to the exactly fused one, in its predictions.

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

RANK = 16
STRENGTHS = (0.3, 1.0)
ROUNDINGS = ("nearest", "stochastic", "auto", "best")
FP8 = CONVENTIONS["comfy-old"]


@dataclass
class Case:
    """`weights` are [out, in] views of the model's parameters, and `factors` their (up, down)."""

    title: str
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
    return Case("SmolLM2-135M", model, tokenise(name, MEASURED), [*weights.values()], factors)


def gpt2():
    """With a LoRA that peft trains on a ship's log. No method was tuned on this model."""
    name = "openai-community/gpt2"
    torch.manual_seed(0)
    layers = ["c_attn", "c_proj", "c_fc"]
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers, fan_in_fan_out=True)
    tuned, texts = get_peft_model(load(name), config), tokenise(name, TRAINED)
    optimiser = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], 1e-3)
    for tokens in texts * 10:
        tuned(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    adapted = [each for each in tuned.modules() if hasattr(each, "lora_A")]
    weights = [each.base_layer.weight.data.T for each in adapted]
    factors = [(e.lora_B.default.weight.data, e.lora_A.default.weight.data) for e in adapted]
    return Case("GPT-2", tuned.unload().eval(), tokenise(name, MEASURED), weights, factors)


def measure(case, seeds, folder):
    """KL by strength and rounding, for each seed."""
    modules = [f"blocks.{index}.linear" for index in range(len(case.weights))]
    weights = {f"{m}.weight": w.contiguous() for m, w in zip(modules, case.weights, strict=True)}
    stored, lora = FP8.quantise(weights), {}
    for module, (up, down) in zip(modules, case.factors, strict=True):
        lora |= {f"{module}.lora_B.weight": up, f"{module}.lora_A.weight": down}
    model, out = folder / "model.safetensors", folder / "out.safetensors"
    save_file(stored, model)

    def decoded(tensors):
        return (tensors[f"{m}.weight"].float() * tensors[f"{m}.scale_weight"] for m in modules)

    results = {}
    for strength in STRENGTHS:
        pairs = zip(decoded(stored), case.factors, strict=True)
        exact = case.predict(base + strength * up @ down for base, (up, down) in pairs)
        print(f"\n{case.title} at strength {strength}")
        print(f"  {'no LoRA':<12}{divergence(exact, case.predict(decoded(stored))):.5f}")
        for rounding in ROUNDINGS:
            found = results[strength, rounding] = []
            for seed in range(1 if rounding == "nearest" else seeds):
                options = {"rounding": rounding, "seed": seed, "force": True}
                fidelity = fuse(model, [(lora, strength)], out, **options).fidelity
                found.append(divergence(exact, case.predict(decoded(load_file(out)))))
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
        len(results), len(STRENGTHS), figsize=(8, 4), layout="constrained"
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
    for make in (smollm2, gpt2):
        with scratch_folder() as folder:
            case = make()
            results[case.title] = measure(case, arguments.seeds, folder)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
