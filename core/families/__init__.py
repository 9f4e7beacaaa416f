"""Model families as data: what a checkpoint is, and its tensors under every other naming."""

from .catalog import all_families, family_named
from .component import Component
from .conversion import Converted, convert
from .family import DIFFUSERS, NATIVE, Family
from .guessing import guess_family, likely_families
from .model import Model, open_model

__all__ = [
    "DIFFUSERS",
    "NATIVE",
    "Component",
    "Converted",
    "Family",
    "Model",
    "all_families",
    "convert",
    "family_named",
    "guess_family",
    "likely_families",
    "open_model",
]
