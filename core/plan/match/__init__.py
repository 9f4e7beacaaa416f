"""Matching an adapter's layers to a model, from headers alone and at no particular strength."""

from .family import adapter_families, adapter_family, families_of
from .faults import Group, Unplaced
from .matching import Match, match_adapter
from .placement import Placement
from .places import role_of
from .vocabulary import Vocabulary

__all__ = [
    "Group",
    "Match",
    "Placement",
    "Unplaced",
    "Vocabulary",
    "adapter_families",
    "adapter_family",
    "families_of",
    "match_adapter",
    "role_of",
]
