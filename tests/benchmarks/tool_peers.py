"""How other tools extract, resize and merge, as whole programs.

python -m tests.benchmarks.tool_peers METHOD OUTPUT SETTING INPUT...
"""

import json
import logging
import os
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file


def full_svd(matrix, rank):
    u, s, vt = torch.linalg.svd(matrix, full_matrices=False)
    return (u[:, :rank] * s[:rank]).half().contiguous(), vt[:rank].half().contiguous()


def randomised_svd(matrix, rank):
    """torch's, with its two power iterations and the oversampling that its docs suggest."""
    u, s, v = torch.svd_lowrank(matrix, q=min(rank + 10, *matrix.shape))
    return (u[:, :rank] * s[:rank]).half().contiguous(), v.T[:rank].half().contiguous()


def extract(decompose, output, rank, base, tuned):
    base, tuned, lora = safe_open(base, "pt"), safe_open(tuned, "pt"), {}
    for key in [key for key in base.keys() if len(base.get_slice(key).get_shape()) > 1]:  # noqa: SIM118
        change = tuned.get_tensor(key).float() - base.get_tensor(key).float()
        lora[f"{key}.up"], lora[f"{key}.down"] = decompose(change, int(rank))
    save_file(lora, output)


def resize(output, rank, path):
    lora = load_file(path)
    for up in [key for key in lora if "lora_B" in key]:
        down = up.replace("lora_B", "lora_A")
        lora[up], lora[down] = full_svd(lora[up].float() @ lora[down].float(), int(rank))
    save_file(lora, output)


def resize_by_qr(output, rank, path):
    """The quick way, which never forms the product."""
    lora = load_file(path)
    for up in [key for key in lora if "lora_B" in key]:
        down = up.replace("lora_B", "lora_A")
        left, right = torch.linalg.qr(lora[up].float()), torch.linalg.qr(lora[down].float().T)
        small_up, small_down = full_svd(left.R @ right.R.T, int(rank))
        lora[up], lora[down] = (
            (left.Q @ small_up.float()).half(),
            (small_down.float() @ right.Q.T).half(),
        )
    save_file(lora, output)


def merge_with_sd_mecha(output, method, *paths):
    import sd_mecha

    logging.disable(logging.WARNING)
    first, second, base = (sd_mecha.model(Path(path)) for path in paths)
    changes = [sd_mecha.subtract(model, base) for model in (first, second)]
    recipes = {
        "sum": lambda: sd_mecha.weighted_sum(first, second, 0.3),
        "add-difference": lambda: sd_mecha.add_difference(first, second, base, alpha=0.3),
        "slerp": lambda: sd_mecha.slerp(first, second, 0.3),
        "ties": lambda: base + sd_mecha.ties_sum(*changes, k=0.5, vote_sgn=True),
        "dare": lambda: sd_mecha.dropout(base, first, second, probability=0.5, seed=0),
    }
    sample = safe_open(paths[0], "pt")
    dtype = sample.get_slice(sample.keys()[0])[:1].dtype
    sd_mecha.merge(recipes[method](), output=Path(output), output_dtype=dtype)


def merge_with_mergekit(output, method, first, second, base):
    from mergekit.scripts.merge_raw_pytorch import main

    def weighted(*pairs):
        return [{"model": path, "parameters": {"weight": weight}} for path, weight in pairs]

    sparse = {"models": weighted((first, 1), (second, 1)), "base_model": base}
    sparse["parameters"] = {"density": 0.5}
    config = {
        "sum": {"merge_method": "linear", "models": weighted((first, 0.7), (second, 0.3))},
        "add-difference": {
            "merge_method": "task_arithmetic",
            "models": weighted((first, 1), (second, 0.3)),
            "base_model": base,
        },
        "slerp": {
            "merge_method": "slerp",
            "models": [{"model": first}, {"model": second}],
            "base_model": first,
            "parameters": {"t": 0.3},
        },
        "ties": {"merge_method": "ties", **sparse},
        "dare": {"merge_method": "dare_linear", **sparse},
    }[method]
    folder = Path(output).with_suffix(".parts")
    folder.mkdir(exist_ok=True)
    (folder / "merge.yaml").write_text(json.dumps(config))
    main(
        [str(folder / "merge.yaml"), str(folder), "--out-shard-size", "100B"], standalone_mode=False
    )
    next(folder.glob("*.safetensors")).rename(output)


if __name__ == "__main__":
    method, output, *arguments = sys.argv[1:]
    {
        "extract-full": lambda *rest: extract(full_svd, *rest),
        "extract-randomised": lambda *rest: extract(randomised_svd, *rest),
        "resize": resize,
        "resize-by-qr": resize_by_qr,
        "sd-mecha": merge_with_sd_mecha,
        "mergekit": merge_with_mergekit,
    }[method](output, *arguments)
    with open(output, "rb") as written:  # noqa: PTH123
        os.fsync(written.fileno())
