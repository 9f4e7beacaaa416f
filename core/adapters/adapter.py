"""An adapter opened from its header: tensors grouped into layers, and what to say about them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

from ..errors import RefusalError
from ..storage import Checkpoint, open_checkpoint
from ..storage.checkpoint import ADAPTER_CONFIG, ADAPTER_STEM
from ..storage.small_values import read_small
from . import details, kinds
from .dialects import address_of, name_dialect
from .layer import Layer, Tensor
from .peft_config import PeftConfigs, has_peft_names, needs_config
from .slots import NUMBERS, PLAIN, settle, split_key

BUNDLE_PREFIX = "bundle_emb."
_DIALECT_SAMPLES = 64
# A model may have modules called "up", "down" or "b1", and parameters called "alpha".
_NO_PROOF = PLAIN | {None, "alpha", "magnitude", "rescale", "a2", "b1", "b2", "bm"}
_OTHER_KINDS = ("lora_", "lycoris_", "hada_", "lokr_", "oft_", "vera_lambda", "prompt_embeddings")


@dataclass(frozen=True, eq=False)
class Adapter:
    """`obstacle` is why none of it can be fused, with a remedy. `embeddings` are the names of
    prompt embeddings bundled in the file, which are not layers."""

    checkpoint: Checkpoint
    layers: tuple[Layer, ...]
    config: Mapping[str, Any]
    embeddings: tuple[str, ...]
    obstacle: tuple[str, str] | None

    @property
    def name(self) -> str:
        path = self.checkpoint.path
        if path is None:
            return self.checkpoint.name
        if path.name.startswith(f"{ADAPTER_STEM}."):
            return path.absolute().parent.name
        return path.absolute().name if path.is_dir() else path.stem

    @cached_property
    def dialect(self) -> str:
        keys = list(self.checkpoint.tensors)
        return name_dialect(keys[:: len(keys) // _DIALECT_SAMPLES + 1], self.checkpoint.metadata)

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        """Their titles, the commonest first."""
        return _commonest_first(title for layer in self.layers for title in kinds.titles(layer))

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """In rising order."""
        return tuple(sorted({rank for layer in self.layers if (rank := kinds.size(layer).rank)}))

    @cached_property
    def components(self) -> tuple[str, ...]:
        """The roles that the layers' names point to, the commonest first."""
        language = self.dialect == "peft" and "LM" in str(self.config.get("task_type"))
        unnamed = "language" if language else "other"
        return _commonest_first(layer.address.role or unnamed for layer in self.layers)

    @cached_property
    def trigger_words(self) -> tuple[str, ...]:
        return details.trigger_words(self.checkpoint.metadata)

    @cached_property
    def training(self) -> Mapping[str, str]:
        return details.training_details(self.checkpoint.metadata, self.config)


def open_adapter(source: str | PathLike[str] | Mapping[str, Any]) -> Adapter:
    """Open a file, a peft folder or a state dict."""
    if isinstance(source, Mapping):
        from ..storage.plain import check_plain  # which imports torch

        check_plain(source)
        return adapter_from(Checkpoint.from_state_dict(source))
    return adapter_from(open_checkpoint(source))


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether it holds changes to a model, of a known kind or not, and is not itself a model."""
    if checkpoint.sets[0].stem == ADAPTER_STEM:
        return True
    changes, others, half = 0, 0, len(checkpoint.tensors) // 2
    for key in checkpoint.tensors:
        if changes > half:
            break
        module, slot = split_key(key)
        if slot in ("lora_up", "lora_down"):
            changes += "lora" in key
        elif slot not in _NO_PROOF or (slot is None and any(s in key for s in _OTHER_KINDS)):
            changes += slot not in ("base_weight", "base_bias")
        elif slot == "weight" and not module.startswith(("lora_", "lycoris_", "base_model.")):
            others += f"{module}.on_input" not in checkpoint.tensors  # IA3's vector is a "weight"
    # Some models have low-rank layers of their own. Flux Control LoRAs replace 152 norms.
    return changes > others or (changes > 0 and has_peft_names(checkpoint))


def adapter_from(checkpoint: Checkpoint) -> Adapter:
    if not checkpoint.tensors or not is_adapter(checkpoint):
        raise RefusalError(
            f"this is not a LoRA: its {len(checkpoint.tensors):,} tensors are not named like an "
            "adapter's",
            file=checkpoint.path,
            remedy="If it is a checkpoint, use it as the model.",
        )
    configs = PeftConfigs(checkpoint)
    layers = _layers(checkpoint, configs)
    every = configs.by_folder.values()
    obstacle = next(filter(None, (config.obstacle() for config in every)), None)
    if not every and needs_config(checkpoint):
        obstacle = (
            f"its {ADAPTER_CONFIG} is missing, so its scale is unknown",
            "Put the two in a folder of their own.",
        )
    fields = next((config.fields for config in every), {})
    return Adapter(checkpoint, layers, fields, _embedding_names(checkpoint), obstacle)


def _embedding_names(checkpoint: Checkpoint) -> tuple[str, ...]:
    """From keys such as bundle_emb.NAME.clip_l and bundle_emb.NAME.string_to_param.*"""
    names = []
    for key in checkpoint.tensors:
        if key.startswith(BUNDLE_PREFIX):
            name, marker, _ = key.removeprefix(BUNDLE_PREFIX).partition(".string_to_")
            names.append(name if marker else name.rsplit(".", 1)[0])
    return tuple(dict.fromkeys(names))


def _grouped(checkpoint: Checkpoint) -> tuple[dict[str, dict[str, Tensor]], dict[str, list[str]]]:
    """Each module's tensors by slot, and its keys that have no slot of their own."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    strangers: dict[str, list[str]] = defaultdict(list)

    def place(module: str, slot: str, tensor: Tensor) -> None:
        if modules[module].setdefault(slot, tensor) is not tensor:
            strangers[module].append(tensor.key)

    unknown: list[tuple[str, str | None, Tensor]] = []
    for key, stored in checkpoint.tensors.items():
        if key.startswith(BUNDLE_PREFIX):
            continue
        module, slot = split_key(key)
        if slot is None or slot in PLAIN:
            unknown.append((module, slot, Tensor(key, stored)))
        else:
            place(module, slot, Tensor(key, stored))
    adapted = set(modules)
    for module, slot, tensor in unknown:
        # What lies under an adapted layer belongs to its kind, and may change what the rest means.
        owner = None if slot and module in adapted else _owner(module, adapted)
        if owner is None:
            place(module, slot or "parameter", tensor)
        else:
            strangers[owner].append(tensor.key)
    return modules, strangers


def _layers(checkpoint: Checkpoint, configs: PeftConfigs) -> tuple[Layer, ...]:
    modules, strangers = _grouped(checkpoint)
    numbered = {
        name: [slot for slot in NUMBERS.intersection(tensors) if tensors[slot].size == 1]
        for name, tensors in modules.items()
        if not NUMBERS.isdisjoint(tensors)
    }
    small = dict(modules[name][slot] for name, slots in numbered.items() for slot in slots)
    values = read_small(small)
    arguments = details.network_arguments(checkpoint.metadata)
    layers = []
    for name, tensors in modules.items():
        settle(tensors)
        numbers = {}
        for slot in numbered.get(name, ()):
            numbers[slot] = float(values[tensors.pop(slot).key][0])
        address = address_of(name)
        config = configs.for_layer(name, address) if configs.by_folder else {}
        extra = tuple(strangers.get(name, ()))
        layer = Layer(name, address, tensors, numbers, config, arguments, extra)
        if config.get("target_parameters") and "lora_up" in tensors:
            layer = layer._replace(parameters=tuple(_as_parameters(layer, configs)))
        layers.append(layer)
    return tuple(layers)


def _as_parameters(layer: Layer, configs: PeftConfigs) -> Iterator[Layer]:
    # A module's second adapted parameter wraps the first, which moves to "base_layer".
    name, module = (each.replace(".base_layer", "") for each in (layer.name, layer.address.module))
    targets = layer.config["target_parameters"]
    paths = [str(each).rpartition(".") for each in targets] if isinstance(targets, list) else []
    own = [parameter for owner, _, parameter in paths if name.endswith(owner)]
    for parameter in dict.fromkeys(own):
        address = layer.address._replace(module=f"{module}.{parameter}")
        config = configs.for_layer(f"{name}.{parameter}", address)
        yield layer._replace(address=address, config=config, is_parameter=True)


def _owner(name: str, adapted: set[str]) -> str | None:
    while name := name.rpartition(".")[0]:
        if name in adapted:
            return name
    return None


def _commonest_first(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(item for item, _ in Counter(items).most_common())
