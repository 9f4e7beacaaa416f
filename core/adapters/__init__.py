"""Adapters: reading any trainer's files, and the maths of each kind."""

from .adapter import Adapter, adapter_from, is_adapter, open_adapter
from .dialects import COMPONENT_TITLES
from .layer import Layer

__all__ = ["COMPONENT_TITLES", "Adapter", "Layer", "adapter_from", "is_adapter", "open_adapter"]
